"""Making environments from what a command line or a run folder says about them."""

import os
import sys
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import gymnasium as gym
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecEnv, VecFrameStack

from sb3_sail.envs.atari import is_atari, make_atari
from sb3_sail.experiments.errors import UsageError, require

ATARI_FRAME_STACK = 4
FALLBACK_TIME_LIMIT = 10_000

Normalizer = Callable[[VecEnv], VecEnv]


@dataclass(frozen=True)
class Task:
    """
    A recipe for an environment. Creating it imports the modules and checks the id.

    :param env_id: A Gymnasium id.
    :param env_kwargs: Passed to ``gymnasium.make``.
    :param imports: Modules that register the environment. The current folder is searched too.
    :param frame_stack: Observations that the policy sees at once. By default 4 for Atari games, else 1.
    """

    env_id: str
    env_kwargs: dict[str, Any] = field(default_factory=dict)
    imports: tuple[str, ...] = ()
    frame_stack: int | None = None

    def __post_init__(self) -> None:
        # Gymnasium's own way to name a module is "module:Env-v0".
        for module in [*self.imports, *self.env_id.split(":")[:-1]]:
            import_user_module(module)
        _check_registered(self._registered_id)

    @property
    def _registered_id(self) -> str:
        return self.env_id.split(":")[-1]

    @property
    def is_atari(self) -> bool:
        return is_atari(self._registered_id)

    @property
    def n_stacked(self) -> int:
        return self.frame_stack or (ATARI_FRAME_STACK if self.is_atari else 1)

    def with_time_limit(self) -> "Task":
        """The same task, with a time limit if it has none, so that playing whole episodes comes to an end."""
        if self.is_atari or self.env_kwargs.get("max_episode_steps") or gym.spec(self._registered_id).max_episode_steps:
            return self
        warnings.warn(
            f"{self.env_id} has no time limit, so evaluated and recorded episodes are cut at "
            f"{FALLBACK_TIME_LIMIT:,} steps; set another with --env-arg max_episode_steps=N",
            stacklevel=1,
        )
        return replace(self, env_kwargs={**self.env_kwargs, "max_episode_steps": FALLBACK_TIME_LIMIT})

    def make_env(self, render_mode: str | None = None) -> gym.Env:
        """One environment, showing observations as demonstrations store them."""
        kwargs = self.env_kwargs | ({"render_mode": render_mode} if render_mode else {})
        if self.is_atari:
            require("cv2", "opencv-python-headless", "An Atari game")
        make: Callable[..., gym.Env] = make_atari if self.is_atari else gym.make
        try:
            return make(self._registered_id, **kwargs)
        except (gym.error.Error, ImportError, TypeError, ValueError, AssertionError) as error:
            raise UsageError(f"cannot make {self.env_id}: {error}") from error

    def make_vec_env(
        self, n_envs: int, seed: int, normalizer: Normalizer | None = None, render_mode: str | None = None
    ) -> VecEnv:
        """Environments side by side, showing observations as the policy takes them."""
        env = make_vec_env(lambda: self.make_env(render_mode), n_envs, seed)
        if normalizer is not None:
            env = normalizer(env)
        if self.n_stacked == 1:
            return env
        try:
            return VecFrameStack(env, self.n_stacked)
        except (AssertionError, TypeError) as error:
            raise UsageError(f"cannot stack the observations of {self.env_id}: {error}") from error


def import_user_module(module: str) -> None:
    """Import a module that is installed or lies in the current folder."""
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    try:
        import_module(module)
    except (ImportError, TypeError, ValueError) as error:
        raise UsageError(f"cannot import {module!r} ({error}); give a module's name, such as my_envs") from error


def _check_registered(env_id: str) -> None:
    has_ale = find_spec("ale_py") is not None
    if env_id not in gym.registry and has_ale:
        import_module("ale_py")
    try:
        gym.spec(env_id)
    except gym.error.Error as error:
        atari_hint = "" if has_ale else " Atari games need: pip install ale-py opencv-python-headless"
        raise UsageError(
            f"unknown environment {env_id}: {error} For one of your own, pass --import MODULE.{atari_hint}"
        ) from error
