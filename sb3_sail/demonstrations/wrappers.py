"""SB3's observation wrappers, redone on stored frames, one key of the observations at a time."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from stable_baselines3.common.running_mean_std import RunningMeanStd
from stable_baselines3.common.vec_env import VecEnv, VecEnvWrapper, VecFrameStack, VecNormalize, VecTransposeImage

from sb3_sail.demonstrations.conforming import reshaped


def peel(env: VecEnv) -> tuple[VecEnv, list[VecEnvWrapper]]:
    """
    The environment whose observations count as raw, and the wrappers around it from the inside out.

    An unknown wrapper that changes the observation space cannot be redone, so its output is the raw one.
    """
    wrappers = []
    while isinstance(env, VecEnvWrapper) and (
        isinstance(env, VecNormalize | VecFrameStack | VecTransposeImage)
        or env.observation_space == env.venv.observation_space
    ):
        wrappers.append(env)
        env = env.venv
    return env, wrappers[::-1]


class Stage:
    """What one wrapper does to a batch. This base does nothing."""

    def output_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        return shape

    def undo(self, rows: np.ndarray) -> np.ndarray:
        """A view of rows in this stage's output layout, in its input layout."""
        return rows


class Transpose(Stage):
    def output_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        return (shape[-1], *shape[:-1])

    def undo(self, rows: np.ndarray) -> np.ndarray:
        return np.moveaxis(rows, 1, -1)

    def apply(self, batch: np.ndarray) -> np.ndarray:
        return VecTransposeImage.transpose_image(batch)


class Normalize(Stage):
    def __init__(self, wrapper: VecNormalize, key: str | None):
        self.wrapper = wrapper
        self.key = key

    @property
    def statistics(self) -> RunningMeanStd:
        # Looked up each time: `sync_envs_normalization` replaces the object.
        statistics = self.wrapper.obs_rms
        return statistics[str(self.key)] if isinstance(statistics, dict) else statistics

    def apply(self, batch: np.ndarray) -> np.ndarray:
        if not self.wrapper.norm_obs:
            return batch
        return self.wrapper._normalize_obs(batch, self.statistics).astype(np.float32)


@dataclass
class Stack(Stage):
    depth: int
    channels_first: bool
    dtype: np.dtype

    def output_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        return (shape[0] * self.depth, *shape[1:]) if self.channels_first else (*shape[:-1], shape[-1] * self.depth)

    def undo(self, rows: np.ndarray) -> np.ndarray:
        return np.split(rows, self.depth, axis=1 if self.channels_first else -1)[-1]

    def join(self, history: np.ndarray) -> np.ndarray:
        """Stacks, from frames of shape (batch, depth, *frame), oldest first."""
        shape = self.output_shape(history.shape[2:])
        history = history if self.channels_first else np.moveaxis(history, 1, -2)
        return history.reshape(len(history), *shape).astype(self.dtype, copy=False)


def stages_of(wrappers: Sequence[VecEnvWrapper], key: str | None) -> list[Transpose | Normalize | Stack]:
    """What the wrappers do to one key of a Dict observation, or with None to a plain one."""
    stages: list[Transpose | Normalize | Stack] = []
    for wrapper in wrappers:
        if isinstance(wrapper, VecFrameStack):
            stacker = wrapper.stacked_obs if key is None else wrapper.stacked_obs.sub_stacked_observations[key]
            stages.append(Stack(stacker.n_stack, stacker.channels_first, stacker.stacked_obs.dtype))
        elif isinstance(wrapper, VecTransposeImage):
            if not wrapper.skip and (key is None or key in wrapper.image_space_keys):
                stages.append(Transpose())
        elif isinstance(wrapper, VecNormalize) and _normalizes(wrapper, key):
            stages.append(Normalize(wrapper, key))
    return stages


def _normalizes(wrapper: VecNormalize, key: str | None) -> bool:
    return wrapper.norm_obs and (key is None or key in (wrapper.norm_obs_keys or ()))


def to_raw_layout(rows: np.ndarray, raw_shape: tuple[int, ...], stages: Sequence[Stage]) -> np.ndarray | None:
    """A view of the rows as single raw frames, whether they come stacked or not, with channels first or last."""
    shapes = [raw_shape]
    for stage in stages:
        shapes.append(stage.output_shape(shapes[-1]))
    layouts = [rows]
    if rows.ndim == 4 and len(raw_shape) == 3:
        layouts += [np.moveaxis(rows, 1, -1), np.moveaxis(rows, -1, 1)]
    # Gymnasium's FrameStackObservation stacks along a new first axis.
    if rows.ndim > 2 and any(isinstance(stage, Stack) and stage.depth == rows.shape[1] for stage in stages):
        layouts.append(rows[:, -1])

    for layout in layouts:
        for n_applied, shape in enumerate(shapes):
            if (found := reshaped(layout, shape)) is not None:
                for stage in reversed(stages[:n_applied]):
                    found = stage.undo(found)
                return found
    return None
