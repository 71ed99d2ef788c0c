"""Recording a policy's episodes, with the observations and rewards that the bare environment gave."""

import inspect
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import gymnasium as gym
import numpy as np
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv, VecEnvWrapper, VecNormalize
from stable_baselines3.common.vec_env.base_vec_env import VecEnvObs, VecEnvStepReturn

from sb3_sail.common.arguments import OBSERVATION_SPACES
from sb3_sail.common.nested import map_arrays, take
from sb3_sail.common.observations import leaves
from sb3_sail.demonstrations.episode import Episode, stack_rows
from sb3_sail.demonstrations.fitting import time_limit_of
from sb3_sail.demonstrations.wrappers import peel

# Recorded and evaluated episodes are cut here, if the environment has no time limit.
FALLBACK_TIME_LIMIT = 10_000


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
        _require_arrays(peel(single)[0] if isinstance(single, VecEnv) else single)
        vectorised = single if isinstance(single, VecEnv) else DummyVecEnv([lambda: single])
        shown, recorder = stack.enter_context(_recording(vectorised, n_episodes))
        if seed is not None:
            shown.seed(seed)
        is_masked = _uses_masks(policy, shown)
        while recorder.remaining.any():
            observations: Any = shown.reset()
            state, starts = None, np.ones(shown.num_envs, dtype=bool)
            while recorder.active.any():
                if hasattr(policy, "predict"):
                    masks = {"action_masks": np.stack(shown.env_method("action_masks"))} if is_masked else {}
                    actions, state = policy.predict(
                        observations, state=state, episode_start=starts, deterministic=deterministic, **masks
                    )
                else:
                    actions = [policy(take(observations, index)) for index in range(shown.num_envs)]
                observations, _, starts, _ = shown.step(_as_batch(actions, shown))
        return recorder.episodes


def _require_arrays(env: gym.Env | VecEnv) -> None:
    for kind, parts, remedy in (
        ("observation", leaves(env.observation_space), "gymnasium.wrappers.FlattenObservation"),
        ("action", [env.action_space], "a gymnasium.ActionWrapper"),
    ):
        for part in parts:
            if not isinstance(part, OBSERVATION_SPACES):
                raise ValueError(
                    f"cannot record the {kind} space {part}, since Stable-Baselines3 cannot learn with it. "
                    f"Turn it into an array with a wrapper, such as {remedy}."
                )


def _has_attr(env: VecEnv, name: str) -> bool:
    with suppress(NotImplementedError):  # Environments that are vectorised natively often have no attributes to give.
        return env.has_attr(name)
    return False


def _uses_masks(policy: Any, env: VecEnv) -> bool:
    """Whether the policy takes masks of the valid actions, as ``MaskablePPO`` does, and the environment has them."""
    if not (hasattr(policy, "predict") and "action_masks" in inspect.signature(policy.predict).parameters):
        return False
    if not (has_masks := _has_attr(env, "action_masks")):
        warnings.warn(
            "The policy takes action masks, but the environment has no `action_masks` method, so invalid actions "
            "may be recorded. Add the wrapper that gave the masks in training.",
            stacklevel=4,
        )
    return has_masks


def _as_batch(actions: Any, env: VecEnv) -> np.ndarray:
    space, batch = env.action_space, np.asarray(actions)
    if batch.dtype.kind == "f" and np.issubdtype(space.dtype, np.integer):
        batch = batch.round()  # SB3's policies give fractions for an integer Box.
    return batch.astype(space.dtype).reshape(env.num_envs, *(space.shape or ()))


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
        # An Atari game has a limit of its own, and a good player outlasts the fallback.
        self._limit = None if time_limit_of(venv) or _has_attr(venv, "ale") else FALLBACK_TIME_LIMIT
        self._steps: list[list[tuple[Any, np.ndarray, float]]] = [[] for _ in range(self.num_envs)]

    def reset(self) -> VecEnvObs:
        observations = self.venv.reset()
        # A VecEnv can only reset all of its environments, so one whose episode was cut waits for the others.
        self.active = self.remaining > 0
        self._observations = map_arrays(np.array, observations)
        return observations

    def step_async(self, actions: np.ndarray) -> None:
        self._actions = np.array(actions)
        self.venv.step_async(actions)

    def step_wait(self) -> VecEnvStepReturn:
        observations, rewards, dones, infos = self.venv.step_wait()
        for index in np.flatnonzero(self.active).tolist():
            observation = map_arrays(np.array, take(self._observations, index))
            self._steps[index].append((observation, self._actions[index], rewards[index]))
            if dones[index]:
                self._finish(index, infos[index])
            elif len(self._steps[index]) == self._limit:
                warnings.warn(
                    f"The environment has no time limit, so an episode was cut at {self._limit:,} steps. "
                    "To choose another length, give it `max_episode_steps` or a TimeLimit wrapper.",
                    stacklevel=1,
                )
                cut = {"terminal_observation": take(observations, index), "TimeLimit.truncated": True}
                self._finish(index, cut)
                self.active[index] = False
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
        self.active[index] = self.remaining[index] > 0
