"""A Gymnasium ``VectorEnv`` as an SB3 ``VecEnv``. Both algorithms apply this themselves."""

import time
from collections.abc import Mapping, Sequence
from numbers import Integral
from typing import Any

import gymnasium as gym
import numpy as np
import torch as th
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import VecEnv
from stable_baselines3.common.vec_env.base_vec_env import VecEnvIndices, VecEnvObs, VecEnvStepReturn

from sb3_sail.common.nested import map_arrays, take
from sb3_sail.common.observations import leaves


class VecFromGymnasium(VecEnv):
    """Follows SB3's convention in every autoreset mode, and reports episodes as ``Monitor`` does.

    Under next-step autoreset, only Gymnasium's own two classes are sure to reset some environments and not others.
    In any other, an episode rests in its last state, unpaid, for the step that the reset takes, and ends after it.
    An environment that gives tensors gets its actions as tensors.
    """

    def __init__(self, env: VectorEnv) -> None:
        if not getattr(env, "auto_reset", True):
            raise ValueError(f"{type(env).__name__} must reset its episodes itself: make it with `auto_reset=True`.")
        self.env = env
        # The attribute comes first, as `metadata` is often shared with every other instance.
        mode = getattr(env.unwrapped, "autoreset_mode", env.metadata.get("autoreset_mode", AutoresetMode.NEXT_STEP))
        self._mode = AutoresetMode(mode)
        # Without shared memory, a worker that was reset by hand resets again at its next step.
        obeys_masks = isinstance(env, SyncVectorEnv) or (isinstance(env, AsyncVectorEnv) and env.shared_memory)
        if self._mode is AutoresetMode.NEXT_STEP and obeys_masks:
            self._mode = AutoresetMode.DISABLED
        self._device: th.device | None = None
        self._resting: dict[int, dict[str, Any]] = {}
        self._returns, self._lengths = np.zeros(env.num_envs), np.zeros(env.num_envs, dtype=int)
        self._started = time.time()
        super().__init__(env.num_envs, env.single_observation_space, env.single_action_space)

    def reset(self) -> VecEnvObs:
        # `seed()` draws 32 bits, and ale-py takes only 31, also for the last environment's.
        seed = None if self._seeds[0] is None else int(self._seeds[0]) % (2**31 - self.num_envs)
        observations, info = self.env.reset(seed=seed, options=self._options[0] or None)
        self._reset_seeds()
        self._reset_options()
        self.reset_infos = _split(info, self.num_envs)
        self._device = next((part.device for part in leaves(observations) if isinstance(part, th.Tensor)), None)
        self._resting, self._returns[:], self._lengths[:] = {}, 0, 0
        return _copy(observations)

    def step_async(self, actions: np.ndarray) -> None:
        self._actions = actions if self._device is None else th.tensor(actions, device=self._device)

    def step_wait(self) -> VecEnvStepReturn:
        *batches, info = self.env.step(self._actions)
        observations, rewards, terminated, truncated = map(_copy, batches)
        rewards, infos = rewards.astype(np.float32), _split(info, self.num_envs)
        self._returns += rewards
        self._lengths += 1
        self._lengths[list(self._resting)] -= 1

        ended = {}
        for index, (info, is_over) in enumerate(zip(infos, np.logical_or(terminated, truncated), strict=True)):
            last, last_info = info.pop("final_obs", info.pop("final_observation", None)), info.pop("final_info", None)
            info.pop("episode", None)  # SB3 would take it for a Monitor's. ManiSkill gives one at every step.
            if not is_over:
                continue
            if last is not None:
                self._mode = AutoresetMode.SAME_STEP  # Not all that reset so declare it.
            elif self._mode is AutoresetMode.SAME_STEP:
                raise ValueError(
                    f"{type(self.env).__name__} resets in the step that ends an episode, so its info must hold the "
                    "episode's last observation, as `final_obs` or `final_observation`."
                )
            ended[index] = _to_numpy(last_info or info) | {
                "terminal_observation": _copy(take(observations, index) if last is None else last),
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
        if isinstance(whole, SyncVectorEnv | AsyncVectorEnv) and all(whole.call("has_wrapper_attr", attr_name)):
            values = list(whole.get_attr(attr_name))
        elif attr_name == "_max_episode_steps" and (limit := _time_limit(self.env)) > 0:  # `TimeLimit`'s name for it.
            values = [limit] * self.num_envs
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


def _to_numpy(values: Any) -> Any:
    """Copy arrays, tensors, and dicts of them. An environment may write its next values into the same memory."""
    if isinstance(values, Mapping):
        return {key: _to_numpy(part) for key, part in values.items()}
    if isinstance(values, th.Tensor):
        values = values.numpy(force=True)
    return np.array(values) if hasattr(values, "ndim") and not np.isscalar(values) else values


def _copy(observations: Any) -> Any:
    return map_arrays(np.asarray, _to_numpy(observations))


def _split(info: Any, n_envs: int) -> list[dict[str, Any]]:
    """Return each environment's info, from a list, or from a dict of batches in which ``_key`` masks ``key``."""
    if not isinstance(info, Mapping):
        return [_to_numpy(part) for part in info]
    parts: list[dict[str, Any]] = [{} for _ in range(n_envs)]
    for key, values in info.items():
        if str(key).startswith("_") and key[1:] in info:
            continue
        rows = _split(values, n_envs) if isinstance(values, Mapping) else _to_numpy(values)
        is_batch = (isinstance(rows, list | tuple) or getattr(rows, "ndim", 0) > 0) and len(rows) == n_envs
        for index in np.flatnonzero(_to_numpy(info[f"_{key}"])) if f"_{key}" in info else range(n_envs):
            parts[index][key] = rows[index] if is_batch else rows
    return parts


def _time_limit(env: Any) -> int:
    """Return the limit that a wrapper, the environment or its registration names, or else 0."""
    layer = env
    while layer is not None:
        for name in ("_max_episode_steps", "max_episode_steps"):
            if isinstance(limit := getattr(layer, name, None), Integral):
                return int(limit)
        layer = getattr(layer, "env", getattr(layer, "_env", None))  # ManiSkill wraps in `_env`.
    return (env.spec and env.spec.kwargs.get("max_episode_steps", env.spec.max_episode_steps)) or 0
