"""``VecNormalize``'s observation statistics, stored as plain arrays, since SB3 stores them as a pickle."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.running_mean_std import RunningMeanStd
from stable_baselines3.common.vec_env import VecEnv, VecNormalize

from sb3_sail.experiments.errors import UsageError, reading

FORMAT_VERSION = 1
# Stands for the whole observation where that is not a Dict.
WHOLE = ""


@dataclass(frozen=True)
class Normalization:
    """A snapshot of what a ``VecNormalize`` does to observations. Rewards are left as they are."""

    statistics: dict[str, RunningMeanStd]  # By Dict key.
    clip_obs: float
    epsilon: float

    @classmethod
    def of(cls, env: VecNormalize | None) -> "Normalization | None":
        """Copy the statistics of a wrapper, if it normalises observations."""
        if env is None or not env.norm_obs:
            return None
        statistics = env.obs_rms if isinstance(env.obs_rms, dict) else {WHOLE: env.obs_rms}
        return cls({key: rms.copy() for key, rms in statistics.items()}, env.clip_obs, env.epsilon)

    def fits(self, space: spaces.Space) -> bool:
        """Whether the statistics have the shapes of these observations."""
        parts = _parts(space)
        return all(key in parts and parts[key].shape == rms.mean.shape for key, rms in self.statistics.items())

    def __call__(self, env: VecEnv, training: bool = False) -> VecNormalize:
        """Wrap environments so that they normalise with a copy of these statistics."""
        if not self.fits(env.observation_space):
            shapes = ", ".join(f"{key} {rms.mean.shape}".strip() for key, rms in self.statistics.items())
            raise UsageError(f"the normalisation statistics, of shape {shapes}, do not fit {env.observation_space}")
        statistics = {key: rms.copy() for key, rms in self.statistics.items()}
        keys = None if WHOLE in statistics else list(statistics)
        wrapped = VecNormalize(
            env, training, norm_reward=False, clip_obs=self.clip_obs, epsilon=self.epsilon, norm_obs_keys=keys
        )
        wrapped.obs_rms = statistics.get(WHOLE, statistics)  # type: ignore[assignment]
        return wrapped

    def save(self, path: Path) -> None:
        arrays: dict = {"format_version": FORMAT_VERSION, "clip_obs": self.clip_obs, "epsilon": self.epsilon}
        for key, rms in self.statistics.items():
            arrays |= {f"mean:{key}": rms.mean, f"var:{key}": rms.var, f"count:{key}": rms.count}
        np.savez(path, **arrays)

    @classmethod
    def load(cls, path: Path) -> "Normalization":
        with reading(path, "normalisation statistics"), np.load(path) as arrays:
            if arrays["format_version"] > FORMAT_VERSION:
                raise UsageError(f"{path} was written by a newer sb3-sail; upgrade to read it")
            statistics = {}
            for key in (name.removeprefix("mean:") for name in arrays.files if name.startswith("mean:")):
                rms = statistics[key] = RunningMeanStd()
                rms.mean, rms.var, rms.count = (arrays[f"{name}:{key}"] for name in ("mean", "var", "count"))
            return cls(statistics, float(arrays["clip_obs"]), float(arrays["epsilon"]))


def start_normalizing(env: VecEnv) -> VecNormalize:
    """Wrap environments in a fresh ``VecNormalize`` for their real-valued observations."""
    parts = _parts(env.observation_space)
    keys = [key for key, part in parts.items() if isinstance(part, spaces.Box) and part.dtype.kind == "f"]
    if not keys:
        raise UsageError(f"--normalize needs real-valued observations, and these are {env.observation_space}")
    return VecNormalize(env, norm_reward=False, norm_obs_keys=None if WHOLE in parts else keys)


def _parts(space: spaces.Space) -> dict[str, Any]:
    return space.spaces if isinstance(space, spaces.Dict) else {WHOLE: space}
