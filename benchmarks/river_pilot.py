"""A scripted demonstrator for River Raid, the benchmark's scrolling game. It sees only the screen."""

import numpy as np
from scipy.ndimage import binary_opening, minimum_filter1d

FIRE, RIGHT_AND_FIRE, LEFT_AND_FIRE = 1, 11, 12
WATER, PLANE = 64, 190
PLANE_ROWS, NEAR_ROWS, FAR_ROWS = slice(59, 62), slice(44, 60), slice(14, 50)
# Anything but water that is this wide is land, and the plane keeps this far from it.
LAND_WIDTH, CLEARANCE = 12, 4


def pilot(stack: np.ndarray) -> int:
    """Keep firing, and line up with the nearest target that can be reached without touching land."""
    before, now = stack[..., -2], stack[..., -1]
    x = _plane_column(now)
    land = binary_opening(now != WATER, np.ones((1, LAND_WIDTH)), border_value=1)
    safe = np.flatnonzero(minimum_filter1d(land[NEAR_ROWS].mean(0) < 0.2, 2 * CLEARANCE + 1))
    rows, columns = np.nonzero(((now != WATER) & ~land & (np.abs(np.arange(now.shape[1]) - x) > 1))[FAR_ROWS])
    reachable = np.isin(columns, safe)
    wanted = np.median(columns[reachable & (rows >= rows[reachable].max() - 2)]) if reachable.any() else x
    if len(safe):
        wanted = safe[np.abs(safe - wanted).argmin()]
    gap = wanted - x - 1.5 * np.clip(x - _plane_column(before), -3, 3)
    return FIRE if abs(gap) < 1.5 else RIGHT_AND_FIRE if gap > 0 else LEFT_AND_FIRE


def _plane_column(frame: np.ndarray) -> int:
    return int((frame[PLANE_ROWS] * (frame[PLANE_ROWS] > PLANE)).sum(0).argmax())
