"""The coordinates of a ball and its paddles, in games that have nothing else moving."""

from itertools import groupby
from typing import Any, NamedTuple

import torch as th
from torch import Tensor, nn

from sb3_sail.common.migration import upgrade_tracker_weights

TRACKED_FRAMES = 3
MAX_PADDLES = 2
N_OBJECTS = 1 + MAX_PADDLES  # The ball comes first.
# Lengths are in pixels of a frame of this side, whatever the real one's.
SIDE = 84
# A row or a column is a paddle's lane if half of its pixels are covered this often.
LANE_COVER = 0.015
# A band of rows is a display if less than this share of its changes is undone by the next frame.
DISPLAY_FLICKER = 0.02
# An object is seen if it has this share of its usual brightness.
MIN_SIZE = 0.1
# To be one object, its pixels must mostly lie within this root mean square distance of their centre.
MAX_RADIUS = 5.0
MOSTLY = 0.85
# The ball and each paddle must be seen in this share of the demonstrated frames.
MIN_PRESENCE = 0.25
# Per step. Anything faster has jumped, and anything slower will not reach a lane.
MAX_SPEED = 8.0
MIN_SPEED = 0.3
MAX_STEPS_AHEAD = 20
# Points on which the ball's place is given: on its way between the lanes, and along each axis of its map.
DEPTH_GRID = 16
MAP_GRID = 6
# Few of a grid's points are ever above zero, so these must be large to count beside the other features.
GRID_SCALE = 3.0


class Lane(NamedTuple):
    across: int  # The axis that it cuts: 0 for a band of rows, 1 for one of columns.
    lines: list[int]


class Sighting(NamedTuple):
    """By stack, frame and object."""

    size: Tensor
    seen: Tensor
    position: Tensor  # Its centre, which is 0 where it is not seen.

    @property
    def velocity(self) -> Tensor:
        return (self.position.diff(dim=1) * (self.seen[:, 1:] & self.seen[:, :-1])).clamp(-MAX_SPEED, MAX_SPEED)


class BallTracker(nn.Module):
    """Gives positions, velocities, and by how far the ball would miss each paddle if it flew straight on.

    They mean something only if ``fit`` has set ``has_ball``.
    """

    moments: Tensor  # For each object, the pixels' weights in its size, row and column.
    across: Tensor  # For each paddle, a unit vector across its lane. All zero without a ball.

    def __init__(self, height: int, width: int) -> None:
        super().__init__()
        self.has_ball = False  # Not a buffer, since `torch.export` cannot branch on a tensor.
        self.register_buffer("moments", th.zeros(N_OBJECTS, 3, height * width))
        self.register_buffer("across", th.zeros(MAX_PADDLES, 2))

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any) -> None:
        upgrade_tracker_weights(state_dict, prefix)
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)
        self.has_ball = bool(self.across.any())

    def fit(self, stacks: Tensor, background: Tensor, is_scenery: Tensor) -> None:
        """Find the lanes, and whether one paddle lies in each and one ball outside them."""
        self.has_ball = False
        self.across.zero_()
        lanes = _find_lanes((stacks[:, -1] != background).float().mean(0) * ~is_scenery)
        if not 1 <= len(lanes) <= MAX_PADDLES or stacks.shape[1] <= TRACKED_FRAMES:
            return
        regions = stacks.new_zeros(N_OBJECTS, *background.shape)
        for index, lane in enumerate(lanes):
            regions[1 + index].movedim(lane.across, 0)[lane.lines] = 1
            self.across[index, lane.across] = 1
        regions[0] = regions.sum(0) == 0
        # A slow paddle's changes last too, so its own rows are spared.
        crosses_displays = th.cat([self.across.new_ones(1), self.across[:, 1]]).bool()
        for rows in _find_displays(stacks):
            regions[crosses_displays, rows[0] : rows[-1] + 1] = 0

        y, x = th.meshgrid(*(_coordinates(n).to(stacks) for n in background.shape), indexing="ij")
        moments = (regions[:, None] * th.stack([th.ones_like(y), y, x, y**2 + x**2])).flatten(2)
        sums = _sum_over_objects(stacks[:, -2:], background, moments)[:, 0]
        usual_size = sums[..., 0].where(sums[..., 0] > 0, th.nan).nanmedian(0).values.nan_to_num(1.0)[:, None]
        self.moments.copy_(moments[:, :3] / usual_size[..., None])
        self.has_ball = bool(_is_one_object(sums / usual_size)[: 1 + len(lanes)].all())
        self.across *= self.has_ball

    def locate(self, stacks: Tensor, background: Tensor) -> Sighting:
        size, weighted = _sum_over_objects(stacks[:, -TRACKED_FRAMES - 1 :], background, self.moments).split([1, 2], -1)
        seen = size > MIN_SIZE
        return Sighting(size, seen, seen * weighted / size.clamp_min(MIN_SIZE))

    def flight(self, sighting: Sighting) -> Tensor:
        """Return how far the ball is on its way between the lanes, and its speed. They tell a catch from a miss.

        Where it is along the lanes is left out: a few games show too few of those places, and the rest would look bad.
        """
        seen, position, velocity = sighting.seen[:, :, 0], sighting.position[:, :, 0], sighting.velocity[:, :, 0]
        across = self.across.amax(0)
        depth = _on_grid((position * across).sum(-1), DEPTH_GRID)
        parts = [GRID_SCALE * depth * seen, (velocity * across).sum(-1) / 2, velocity.abs() / 2, seen.float()]
        return th.cat([part.flatten(1) for part in parts], 1)

    def describe(self, sighting: Sighting) -> Tensor:
        (size, seen, position), velocity = sighting, sighting.velocity
        now, seen_now = position[:, -1], seen[:, -1]
        offset = (now[:, :1] - now[:, 1:]) * (seen_now[:, :1] & seen_now[:, 1:])
        # The factors bring each to about unit size, and a tanh picks out the distances at which a catch is decided.
        alone = [now / 15, seen.float(), 2 * size[:, -1].clamp(max=2), velocity / 2]
        relative = [offset / 20, (offset / 4).tanh(), (offset / 10).tanh()]
        return th.cat([part.flatten(1) for part in alone + relative + self._approach(offset, velocity[:, -1, :1])], 1)

    def _approach(self, offset: Tensor, ball_velocity: Tensor) -> list[Tensor]:
        """Return, for each paddle, whether the ball is coming, how soon, and how far to the side."""
        gap, closing = ((vector * self.across).sum(-1) for vector in (offset, ball_velocity))
        aside, drift = ((vector * self.across.flip(-1)).sum(-1) for vector in (offset, ball_velocity))
        is_coming = ((gap * closing < 0) & (closing.abs() > MIN_SPEED)).float()
        steps = (gap.abs() / closing.abs().clamp_min(MIN_SPEED)).clamp(max=MAX_STEPS_AHEAD)
        miss, urgency = is_coming * (aside + drift * steps), 2 * is_coming * (-steps / 4).exp()
        urgent_miss = [urgency * (miss / 6).tanh(), urgency * (miss / 8).abs().tanh()]
        return [is_coming, urgency, (miss / 4).tanh(), 1.5 * (miss / 12).tanh(), *urgent_miss]


def ball_map(sighting: Sighting) -> Tensor:
    """Return a coarse map of the ball in the newest frame."""
    rows, columns = _on_grid(sighting.position[:, -1, 0], MAP_GRID).unbind(1)
    return GRID_SCALE * (rows[:, :, None] * columns[:, None]).flatten(1) * sighting.seen[:, -1, 0]


def tents(positions: Tensor, n_points: int) -> Tensor:
    """Share each position in [0, 1] between the two nearest points of an even grid, which makes the first axis."""
    points = th.arange(n_points, device=positions.device).view(-1, *[1] * positions.ndim)
    return (1 - (positions * (n_points - 1) - points).abs()).relu()


def _on_grid(coordinates: Tensor, n_points: int) -> Tensor:
    return tents(coordinates / SIDE + 0.5, n_points).movedim(0, -1)


def _sum_over_objects(stacks: Tensor, background: Tensor, moments: Tensor) -> Tensor:
    """Return each object's weighted brightness in all frames but the first, shape (n, frames, objects, moments)."""
    # A ball is what has just brightened: unlike a difference from the background, that leaves out broken bricks.
    ball = stacks.diff(dim=1).relu_().flatten(2) @ moments[0].T
    paddles = (stacks[:, 1:] - background).abs_().flatten(2) @ moments[1:].flatten(0, 1).T
    return th.cat([ball, paddles], -1).unflatten(-1, (N_OBJECTS, -1))


def _is_one_object(sums: Tensor) -> Tensor:
    """Return which regions mostly hold one compact thing, from the sums of 1, y, x and y ** 2 + x ** 2 in each."""
    seen, means = sums[..., 0] > MIN_SIZE, sums / sums[..., :1].clamp_min(MIN_SIZE)
    is_compact = means[..., 3] - means[..., 1:3].square().sum(-1) <= MAX_RADIUS**2
    return (seen.sum(0) >= MIN_PRESENCE * len(sums)) & ((seen & is_compact).sum(0) >= MOSTLY * seen.sum(0))


def _coordinates(n_pixels: int) -> Tensor:
    return ((th.arange(n_pixels) + 0.5) / n_pixels - 0.5) * SIDE


def _find_lanes(cover: Tensor) -> list[Lane]:
    return [Lane(axis, band) for axis in (0, 1) for band in _bands(cover.quantile(0.5, dim=1 - axis) > LANE_COVER)]


def _find_displays(stacks: Tensor) -> list[list[int]]:
    """Return the bands of rows whose changes last, as a score's do and a passing ball's do not."""
    before, during, after = stacks[:, -3:].unbind(1)
    changed = during != before
    changes, flickers = changed.sum((0, 2)), (changed & (after == before)).sum((0, 2))
    # The added flicker keeps a band with only a few changes from passing for a display.
    return [band for band in _bands(changes > 0) if flickers[band].sum() + 1 < DISPLAY_FLICKER * changes[band].sum()]


def _bands(marked: Tensor) -> list[list[int]]:
    """Return each run of marked indices."""
    runs = groupby(range(len(marked)), marked.tolist().__getitem__)
    return [list(indices) for is_marked, indices in runs if is_marked]
