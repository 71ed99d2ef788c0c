"""Where a stack of frames changes: a view of a game without its scenery and its score."""

from gymnasium import spaces
from torch import Tensor
from torch.nn import functional as F

from sb3_sail.common.observations import is_frame_stack

GRID = 14
N_MOTION_FEATURES = GRID * GRID


def require_frame_stack(space: spaces.Space) -> None:
    if not is_frame_stack(space):
        raise ValueError(f'`ratio_input="motion"` needs grey frames stacked as channels (VecFrameStack), not {space}.')


def motion(stacks: Tensor) -> Tensor:
    """Return the share of pixels that change in each cell of a grid, for stacks of shape (n, frames, y, x)."""
    stacks = stacks.contiguous()  # Reducing over channels that lie last is ten times as slow.
    changed = stacks.amax(1, keepdim=True) > stacks.amin(1, keepdim=True)
    return F.adaptive_avg_pool2d(changed.float(), GRID).flatten(1)
