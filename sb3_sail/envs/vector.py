"""A Gymnasium ``VectorEnv`` as an SB3 ``VecEnv``. Both algorithms apply this themselves."""

import time
from collections.abc import Sequence
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import VecEnv
from stable_baselines3.common.vec_env.base_vec_env import VecEnvIndices, VecEnvObs, VecEnvStepReturn

from sb3_sail.common.observations import map_observations, take

FINAL_KEYS = ("final_obs", "final_info")


class VecFromGymnasium(VecEnv):
    """Follows SB3's convention in every autoreset mode, and reports episodes as ``Monitor`` does.

    Under next-step autoreset, only Gymnasium's own two classes are sure to reset some environments and not others.
    In any other, an episode rests in its last state, unpaid, for the step that the reset takes, and ends after it.
    """

    def __init__(self, env: VectorEnv) -> None:
        self.env = env
        # The attribute comes first, as `metadata` is often shared with every other instance.
        mode = getattr(env.unwrapped, "autoreset_mode", env.metadata.get("autoreset_mode", AutoresetMode.NEXT_STEP))
        self._mode = AutoresetMode(mode)
        if self._mode is AutoresetMode.NEXT_STEP and isinstance(env, SyncVectorEnv | AsyncVectorEnv):
            self._mode = AutoresetMode.DISABLED
        self._resting: dict[int, dict[str, Any]] = {}
        self._returns, self._lengths = np.zeros(env.num_envs), np.zeros(env.num_envs, dtype=int)
        self._started = time.time()
        super().__init__(env.num_envs, env.single_observation_space, env.single_action_space)

    def reset(self) -> VecEnvObs:
        observations, info = self.env.reset(seed=self._seeds[0], options=self._options[0] or None)
        self._reset_seeds()
        self._reset_options()
        self.reset_infos = [_info_of(info, index) for index in range(self.num_envs)]
        self._resting, self._returns[:], self._lengths[:] = {}, 0, 0
        return _copy(observations)

    def step_async(self, actions: np.ndarray) -> None:
        self._actions = actions

    def step_wait(self) -> VecEnvStepReturn:
        observations, rewards, terminated, truncated, info = self.env.step(self._actions)
        observations, rewards = _copy(observations), np.array(rewards, dtype=np.float32)
        infos = [_info_of(info, index) for index in range(self.num_envs)]
        self._returns += rewards
        self._lengths += 1
        self._lengths[list(self._resting)] -= 1

        ended = {}
        for index in np.flatnonzero(np.logical_or(terminated, truncated)).tolist():
            is_replaced = self._mode is AutoresetMode.SAME_STEP
            ended[index] = (_info_of(info["final_info"], index) if "final_info" in info else infos[index]) | {
                "terminal_observation": _copy(info["final_obs"][index] if is_replaced else take(observations, index)),
                "TimeLimit.truncated": not terminated[index],
                "episode": self._end_episode(index),
            }
        if self._mode is AutoresetMode.NEXT_STEP:
            ended, self._resting = self._resting, ended
        dones = np.zeros(self.num_envs, dtype=bool)
        for index, final_info in ended.items():
            dones[index], infos[index] = True, final_info
        if ended and self._mode is AutoresetMode.DISABLED:
            observations = _copy(self.env.reset(options={"reset_mask": dones.copy()})[0])
        return observations, rewards, dones, infos

    def _end_episode(self, index: int) -> dict[str, float]:
        episode = {"r": float(self._returns[index]), "l": int(self._lengths[index]), "t": time.time() - self._started}
        self._returns[index] = self._lengths[index] = 0
        return episode

    def get_attr(self, attr_name: str, indices: VecEnvIndices = None) -> list[Any]:
        whole: Any = self.env.unwrapped
        # Asking a worker for what it lacks would shut it down.
        if hasattr(whole, "call") and all(whole.call("has_wrapper_attr", attr_name)):
            values = whole.get_attr(attr_name)
        else:
            values = [getattr(whole, attr_name)] * self.num_envs
        return [values[index] for index in self._get_indices(indices)]

    def set_attr(self, attr_name: str, value: Any, indices: VecEnvIndices = None) -> None:
        self._require_all(indices, "set_attr").set_attr(attr_name, [value] * self.num_envs)

    def env_method(self, method_name: str, *args: Any, indices: VecEnvIndices = None, **kwargs: Any) -> list[Any]:
        return list(self._require_all(indices, "call").call(method_name, *args, **kwargs))

    def _require_all(self, indices: VecEnvIndices, method: str) -> Any:
        if list(self._get_indices(indices)) != list(range(self.num_envs)) or not hasattr(self.env.unwrapped, method):
            raise NotImplementedError(f"{self.env} cannot reach these environments one by one.")
        return self.env.unwrapped

    def env_is_wrapped(self, wrapper_class: type[gym.Wrapper], indices: VecEnvIndices = None) -> list[bool]:
        return [wrapper_class is Monitor for _ in self._get_indices(indices)]

    def get_images(self) -> Sequence[np.ndarray | None]:
        return self.env.render() or ()  # type: ignore[return-value]

    def close(self) -> None:
        self.env.close()


def as_sb3_env(env: Any) -> Any:
    """Adapt a Gymnasium ``VectorEnv``, and return anything else as it is."""
    return VecFromGymnasium(env) if isinstance(env, VectorEnv) else env


def _copy(observations: Any) -> Any:
    """An environment may write its next observations into the same arrays."""
    return map_observations(np.array, observations)


def _info_of(info: dict[str, Any], index: int) -> dict[str, Any]:
    """Return one environment's part of a dict of arrays, in which ``_key`` says which environments have ``key``."""
    part = {}
    for key, values in info.items():
        is_mask = key.startswith("_") and key[1:] in info
        if is_mask or key in FINAL_KEYS or (f"_{key}" in info and not info[f"_{key}"][index]):
            continue
        part[key] = (
            _info_of(values, index) if isinstance(values, dict) else values[index] if _has_rows(values) else values
        )
    return part


def _has_rows(values: Any) -> bool:
    return isinstance(values, list | tuple) or getattr(values, "ndim", 0) > 0
