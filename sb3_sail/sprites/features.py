"""Features of a game's moving objects: roughly where they are, and precisely how they lie to each other."""

from typing import ClassVar

import numpy as np
import torch as th
from gymnasium import spaces
from torch import Tensor
from torch.nn import functional as F

from sb3_sail.common.extractors import Extractor
from sb3_sail.common.observations import CHUNK_SIZE, is_frame_stack
from sb3_sail.sprites.tracking import BallTracker, ball_map, tents

# Points along each axis: of the grid on which frames are correlated, and of those on which the results are given.
FINE_GRID = 21
PLACE_GRID = 6
OFFSET_GRID = 11
# The offsets' grid is spaced as this power, since the last few pixels between two objects matter most.
OFFSET_SPACING = 1.5
# A pixel is scenery if it stays away from the background for this many frames, on average, for each change.
SCENERY_FRAMES = 20
# Pixels that are covered more often than this count for less. A paddle keeps to its line, and would drown the ball.
RARELY_COVERED = 0.01
SALIENCE_POWER = 0.75
# A stack that changes this many times as much as a busy one holds a cut.
CUT_SIZE = 10
# Keeps the square root from magnifying the rounding of the Fourier transform.
ROOT_FLOOR = 1e-3
MIN_SPREAD = 1e-2
MAX_DEVIATIONS = 8.0


class SpriteFeatures(Extractor):
    """Fixed filters for a stack of grey frames with a still background. It has no weights to learn.

    It removes the background, and scenery such as bricks and the score. What is left it gives as a coarse map of each
    frame, and as the cross-correlations of the newest frame with itself, the one before and the oldest. Those peak at
    the offsets between objects wherever they are, so one demonstrated catch teaches all others like it.

    The first ``n_roaming`` features all but leave out what keeps to one place: they show a ball, and not the paddles.

    Where ``fit`` finds only a ball and one or two paddles, their coordinates and velocities replace the maps and the
    correlations, and the features left over are zero.

    ``SAIL`` calls ``fit`` on the demonstrations before cloning. Until then it sees only what changes within a stack.

    :param observation_space: Frames stacked as channels, oldest first.
    """

    net_arch: ClassVar[list[int]] = [256, 128]

    background: Tensor
    is_scenery: Tensor
    salience: Tensor
    mean: Tensor
    spread: Tensor
    to_fine_rows: Tensor
    to_fine_columns: Tensor
    to_places: Tensor
    to_offsets: Tensor

    def __init__(self, observation_space: spaces.Box) -> None:
        if not is_frame_stack(observation_space):
            raise ValueError(
                f"SpriteFeatures takes grey frames stacked as channels (VecFrameStack), not {observation_space}."
            )
        n_frames, height, width = observation_space.shape
        correlated = sorted({0, n_frames - 2, n_frames - 1})
        n_places = n_frames * PLACE_GRID**2
        super().__init__(observation_space, 2 * n_places + len(correlated) * OFFSET_GRID**2)
        self._correlated, self.n_roaming = correlated, n_places
        self.register_buffer("background", th.zeros(height, width))
        self.register_buffer("is_scenery", th.ones(height, width, dtype=th.bool))
        self.register_buffer("salience", th.ones(height, width))
        self.register_buffer("mean", th.zeros(self.features_dim))
        self.register_buffer("spread", th.ones(self.features_dim))
        self.register_buffer("to_fine_rows", tents(th.linspace(0, 1, height), FINE_GRID))
        self.register_buffer("to_fine_columns", tents(th.linspace(0, 1, width), FINE_GRID))
        self.register_buffer("to_places", tents(th.linspace(0, 1, FINE_GRID), PLACE_GRID))
        offsets = th.fft.fftfreq(2 * FINE_GRID) * 2 * FINE_GRID / (FINE_GRID - 1)
        spaced = offsets.sign() * offsets.abs() ** (1 / OFFSET_SPACING)
        self.register_buffer("to_offsets", tents((spaced + 1) / 2, OFFSET_GRID))
        self.tracker = BallTracker(height, width)

    @property
    def n_ratio_features(self) -> int:
        # A policy can raise a ratio that sees its paddle at once, and then never learns what takes longer.
        return self.n_roaming

    @th.no_grad()
    def fit(self, stacks: Tensor) -> None:  # type: ignore[override]
        """Find the background, the scenery and the features' scales, from a sample of stacks as ``forward`` takes."""
        stacks = _without_cuts(stacks)
        parts = stacks.split(CHUNK_SIZE)
        self.background.copy_(stacks[:, -1].median(0).values)
        away = _blur((stacks[:, -1] != self.background).float().mean(0))
        changes = _blur(th.cat([(part.diff(dim=1) != 0).float().mean(1) for part in parts]).mean(0))
        # So is a pixel that never changed: it may be the digit of a score that the demonstrator did not reach.
        self.is_scenery.copy_(away >= SCENERY_FRAMES * changes)

        self.salience.copy_((RARELY_COVERED / away.clamp_min(RARELY_COVERED)) ** SALIENCE_POWER)

        features = th.cat([self._unscaled(part) for part in parts])
        self.mean.copy_(features.mean(0))
        *maps, offsets = features.std(0, correction=0).tensor_split([self.n_roaming, 2 * self.n_roaming])
        # Scaled one by one, the cells that are nearly always empty would make up most of the input.
        shared = [cells.square().mean().sqrt().expand_as(cells) for cells in maps]
        self.spread.copy_(th.cat([*shared, offsets.clamp_min(offsets.median())]).clamp_min(MIN_SPREAD))
        self.tracker.fit(stacks, self.background, self.is_scenery)

    def forward(self, observations: Tensor) -> Tensor:
        stacks = observations.contiguous()  # Reducing over channels that lie last is ten times as slow.
        if not self.tracker.has_ball:
            return ((self._unscaled(stacks) - self.mean) / self.spread).clamp(-MAX_DEVIATIONS, MAX_DEVIATIONS)
        sighting = self.tracker.locate(stacks, self.background)
        flight = _padded(self.tracker.flight(sighting), self.n_roaming)
        return _padded(th.cat([flight, ball_map(sighting), self.tracker.describe(sighting)], 1), self.features_dim)

    def _salient(self, stacks: Tensor) -> Tensor:
        foreground = stacks - th.where(self.is_scenery, stacks.amin(1, keepdim=True), self.background)
        return foreground.abs_().mul_(self.salience)  # In place, as fresh pages cost more than the sums.

    def _roaming(self, salient: Tensor) -> Tensor:
        to_rows, to_columns = self.to_places @ self.to_fine_rows, self.to_places @ self.to_fine_columns
        return _resample(salient * self.salience, to_rows, to_columns).flatten(1)

    def _unscaled(self, stacks: Tensor) -> Tensor:
        salient = self._salient(stacks.contiguous())
        fine = _resample(salient, self.to_fine_rows, self.to_fine_columns)
        places = _resample(fine, self.to_places, self.to_places)
        spectra = th.fft.rfft2(fine, (2 * FINE_GRID, 2 * FINE_GRID))  # Padded, so that offsets do not wrap around.
        correlations = th.fft.irfft2(spectra[:, self._correlated] * spectra[:, -1:].conj())
        offsets = _resample(correlations, self.to_offsets, self.to_offsets)
        # Without the root, a large object's correlation with itself is all that a network notices.
        return th.cat([self._roaming(salient), places.flatten(1), (offsets.flatten(1).relu() + ROOT_FLOOR).sqrt()], 1)


def shows_ball(stacks: np.ndarray) -> bool:
    """Whether ``SpriteFeatures`` would track a ball and its paddles in these stacks of bytes."""
    features = SpriteFeatures(spaces.Box(0, 255, stacks.shape[1:], np.uint8))
    features.fit(th.as_tensor(stacks) / 255)
    return features.tracker.has_ball


def _without_cuts(stacks: Tensor) -> Tensor:
    """Leave out stacks in which the whole picture changes, as after a reset. A few would set every scale."""
    change = th.cat([part.diff(dim=1).abs().sum((1, 2, 3)) for part in stacks.split(CHUNK_SIZE)])
    return stacks[change <= CUT_SIZE * change.quantile(0.9)]


def _padded(features: Tensor, n_features: int) -> Tensor:
    return F.pad(features, (0, n_features - features.shape[1]))


def _resample(images: Tensor, to_rows: Tensor, to_columns: Tensor) -> Tensor:
    return to_rows @ (images @ to_columns.T)


def _blur(image: Tensor) -> Tensor:
    return F.avg_pool2d(image[None], 3, stride=1, padding=1)[0]
