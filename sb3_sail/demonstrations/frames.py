"""One key's observations of all episodes, stored once and served through the wrappers."""

from collections.abc import Sequence
from functools import cached_property
from zlib import crc32

import numpy as np
from numpy.typing import DTypeLike

from sb3_sail.demonstrations.wrappers import Normalize, Stack, Transpose

# Smaller rows are copied into one array, which samples faster. Larger ones, such as images, stay where they are.
_LARGE_ROW_BYTES = 1024
_VALUES_PER_CHUNK = 2**21
# So large that the observations of training no longer move the statistics.
_FITTED_COUNT = 1e9


class Frames:
    """Each episode's raw observations, numbered through all of them. ``stages`` run from the inside out."""

    def __init__(self, episodes: list[np.ndarray], dtype: DTypeLike, stages: Sequence[Transpose | Normalize | Stack]):
        self._dtype = dtype
        self._stages = stages
        #: So many of an episode's first observations hold zeros in the place of earlier frames.
        self.n_padded = sum(stage.depth - 1 for stage in stages if isinstance(stage, Stack))
        lengths = [len(episode) for episode in episodes]
        self._n_frames = sum(lengths)
        self._starts = np.cumsum([0, *lengths[:-1]])
        self._blocks = (
            episodes if episodes[0][0].nbytes >= _LARGE_ROW_BYTES else [np.concatenate(episodes, dtype=dtype)]
        )

    def sample(self, frames: np.ndarray) -> np.ndarray:
        """A new array of those frames as the outermost wrapper shows them."""
        return np.ascontiguousarray(self._after(len(self._stages), frames))

    def fingerprints(self, frames: np.ndarray) -> np.ndarray:
        """A number for each of those frames, with its history under a stack. Equal ones look the same to the policy."""
        own = self._checksums
        since_start = frames - self._starts[self._episode_of(frames)]
        return (
            sum(
                (2 * lag + 1) * own.take(frames - lag, mode="clip") * (lag <= since_start)
                for lag in range(1, self.n_padded + 1)
            )
            + own[frames]
        )

    @cached_property
    def _checksums(self) -> np.ndarray:
        return np.array([crc32(row.tobytes()) for block in self._blocks for row in block])

    @property
    def is_scale_drifting(self) -> bool:
        """Whether a VecNormalize is still moving its statistics."""
        normalizers = (stage for stage in self._stages if isinstance(stage, Normalize))
        return any(stage.wrapper.training and stage.statistics.count < _FITTED_COUNT for stage in normalizers)

    def fit_normalizers(self) -> None:
        """Set each VecNormalize that is training to the statistics of what reaches it, innermost first."""
        for n_before, stage in enumerate(self._stages):
            if isinstance(stage, Normalize) and stage.wrapper.training and stage.wrapper.norm_obs:
                mean, variance = self._moments(n_before)
                stage.statistics.mean = mean
                # The wrapper adds its epsilon again, which would otherwise drown observations in small units.
                stage.statistics.var = (_without_constants(mean, variance) - stage.wrapper.epsilon).clip(0)
                stage.statistics.count = _FITTED_COUNT

    def _moments(self, n_stages: int) -> tuple[np.ndarray, np.ndarray]:
        # Measured from the first frame, so that a constant column has a variance of exactly zero.
        origin = self._after(n_stages, np.arange(1))[0].astype(np.float64)
        total, squares = np.zeros_like(origin), np.zeros_like(origin)
        chunk = max(1, _VALUES_PER_CHUNK // origin.size)
        for start in range(0, self._n_frames, chunk):
            offsets = self._after(n_stages, np.arange(start, min(start + chunk, self._n_frames))) - origin
            total += offsets.sum(axis=0)
            squares += np.square(offsets).sum(axis=0)
        mean_offset = total / self._n_frames
        return origin + mean_offset, squares / self._n_frames - mean_offset**2

    def _after(self, n_stages: int, frames: np.ndarray) -> np.ndarray:
        if n_stages == 0:
            return self._gather(frames)
        stage = self._stages[n_stages - 1]
        if not isinstance(stage, Stack):
            return stage.apply(self._after(n_stages - 1, frames))
        wanted = frames[:, None] + np.arange(1 - stage.depth, 1)
        first = self._starts[self._episode_of(frames), None]
        history = self._after(n_stages - 1, np.maximum(wanted, first).ravel())
        history[(wanted < first).ravel()] = 0
        return stage.join(history.reshape(*wanted.shape, *history.shape[1:]))

    def _episode_of(self, frames: np.ndarray) -> np.ndarray:
        return np.searchsorted(self._starts, frames, side="right") - 1

    def _gather(self, frames: np.ndarray) -> np.ndarray:
        if len(self._blocks) == 1:
            return self._blocks[0][frames].astype(self._dtype, copy=False)
        batch = np.empty((len(frames), *self._blocks[0].shape[1:]), dtype=self._dtype)
        episodes = self._episode_of(frames)
        order = np.argsort(episodes, kind="stable")
        touched, firsts = np.unique(episodes[order], return_index=True)
        for episode, places in zip(touched, np.split(order, firsts)[1:], strict=True):
            batch[places] = self._blocks[episode][frames[places] - self._starts[episode]]
        return batch


def _without_constants(mean: np.ndarray, variance: np.ndarray) -> np.ndarray:
    """A column that varies only by rounding has no scale of its own, and takes the median of the others."""
    varies = variance > np.square(1e-7 * np.abs(mean) + 1e-11)
    return np.where(varies, variance, np.median(variance[varies]) if varies.any() else 1.0)
