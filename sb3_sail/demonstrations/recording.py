"""Recording a policy's episodes, with the observations and rewards that the bare environment gave."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import gymnasium as gym
import numpy as np
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv, VecEnvWrapper, VecNormalize
from stable_baselines3.common.vec_env.base_vec_env import VecEnvObs, VecEnvStepReturn

from sb3_sail.demonstrations.episode import Episode, map_arrays, stack_rows, take_rows
from sb3_sail.demonstrations.wrappers import peel


def record_episodes(
    policy: Any, env: str | gym.Env | VecEnv, n_episodes: int, deterministic: bool, seed: int | None
) -> list[Episode]:
    """The arguments are those of ``Demonstrations.record``."""
    if n_episodes < 1:
        raise ValueError(f"n_episodes must be at least 1, not {n_episodes}")
    if not (hasattr(policy, "predict") or callable(policy)):
        raise TypeError(f"policy must have a predict method or be callable, and {type(policy).__name__} is neither")
    with ExitStack() as stack:
        single = stack.enter_context(gym.make(env)) if isinstance(env, str) else env
        vectorised = single if isinstance(single, VecEnv) else DummyVecEnv([lambda: single])
        shown, recorder = stack.enter_context(_recording(vectorised, n_episodes))
        if seed is not None:
            shown.seed(seed)
        observations: Any = shown.reset()
        state, starts = None, np.ones(shown.num_envs, dtype=bool)
        while recorder.remaining.any():
            if hasattr(policy, "predict"):
                actions, state = policy.predict(
                    observations, state=state, episode_start=starts, deterministic=deterministic
                )
            else:
                actions = [policy(take_rows(observations, index)) for index in range(shown.num_envs)]
            space = shown.action_space
            actions = np.asarray(actions, dtype=space.dtype).reshape(shown.num_envs, *(space.shape or ()))
            observations, _, starts, _ = shown.step(actions)
        return recorder.episodes


@contextmanager
def _recording(env: VecEnv, n_episodes: int) -> Iterator[tuple[VecEnv, "_Recorder"]]:
    """Slip a recorder under the wrappers and freeze the normalisers, then put everything back."""
    raw_env, wrappers = peel(env)
    recorder = _Recorder(raw_env, n_episodes)
    if not wrappers:
        yield recorder, recorder
        return
    training = [wrapper for wrapper in wrappers if isinstance(wrapper, VecNormalize) and wrapper.training]
    try:
        wrappers[0].venv = recorder
        for normalizer in training:
            normalizer.training = False
        yield env, recorder
    finally:
        wrappers[0].venv = raw_env
        for normalizer in training:
            normalizer.training = True


class _Recorder(VecEnvWrapper):
    def __init__(self, venv: VecEnv, n_episodes: int):
        super().__init__(venv)
        self.episodes: list[Episode] = []
        # A fixed share for each environment, since taking the first to finish would favour short episodes.
        self.remaining = (n_episodes + np.arange(self.num_envs)[::-1]) // self.num_envs
        self._steps: list[list[tuple[Any, np.ndarray, float]]] = [[] for _ in range(self.num_envs)]

    def reset(self) -> VecEnvObs:
        observations = self.venv.reset()
        self._observations = map_arrays(np.array, observations)
        return observations

    def step_async(self, actions: np.ndarray) -> None:
        self._actions = np.array(actions)
        self.venv.step_async(actions)

    def step_wait(self) -> VecEnvStepReturn:
        observations, rewards, dones, infos = self.venv.step_wait()
        for index in np.flatnonzero(self.remaining).tolist():
            observation = map_arrays(np.array, take_rows(self._observations, index))
            self._steps[index].append((observation, self._actions[index], rewards[index]))
            if dones[index]:
                self._finish(index, infos[index])
        self._observations = map_arrays(np.array, observations)
        return observations, rewards, dones, infos

    def _finish(self, index: int, info: dict[str, Any]) -> None:
        seen, actions, rewards = zip(*self._steps[index], strict=True)
        if "terminal_observation" in info:
            seen = (*seen, info["terminal_observation"])
        observations = map_arrays(stack_rows, *seen)
        terminated = not info.get("TimeLimit.truncated", False)
        self.episodes.append(Episode(observations, np.array(actions), np.array(rewards), terminated))
        self._steps[index] = []
        self.remaining[index] -= 1
