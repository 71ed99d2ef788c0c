"""Making environments from what a command line or a run folder says about them."""

import json
import shlex
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import gymnasium as gym
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.preprocessing import is_image_space
from stable_baselines3.common.vec_env import VecEnv, VecFrameStack

from sb3_sail.common.arguments import OBSERVATION_SPACES
from sb3_sail.common.observations import leaves
from sb3_sail.demonstrations.recording import FALLBACK_TIME_LIMIT
from sb3_sail.envs.atari import VECTOR_ARGUMENTS, LivesAsEpisodes, is_atari, make_atari, make_atari_vec
from sb3_sail.envs.parallel import ParallelVecEnv
from sb3_sail.experiments.arguments import import_object, import_user_module, parse_value
from sb3_sail.experiments.errors import UsageError, require

ATARI_FRAME_STACK = 4
MIN_ENVS_EACH = 4  # With fewer, a process's messages cost more than it saves.
MIN_IMAGE_SIDE = 36  # That SB3's CNN can take.
FLATTEN = "--wrapper gymnasium.wrappers.FlattenObservation"
MAKING_ERRORS = (ImportError, TypeError, ValueError, AssertionError, AttributeError, KeyError, NotImplementedError)

Normalizer = Callable[[VecEnv], VecEnv]


@dataclass(frozen=True)
class Task:
    """A recipe for an environment. Creating it imports what it names, and checks the id."""

    env_id: str
    env_kwargs: dict[str, Any] = field(default_factory=dict)
    imports: tuple[str, ...] = ()  # Modules that register the environment.
    frame_stack: int | None = None  # By default 4 for Atari games, else 1.
    wrappers: tuple[str, ...] = ()  # Innermost first, each as "module.Class" or "module.Class={argument: value}".

    def __post_init__(self) -> None:
        # Gymnasium's own way to name a module is "module:Env-v0".
        for module in [*self.imports, *self.env_id.split(":")[:-1]]:
            import_user_module(module)
        for wrapper in self.wrappers:
            import_object(wrapper.partition("=")[0])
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
        """The same task, with a time limit if it has none, so that an evaluation comes to an end."""
        if self.is_atari or self.env_kwargs.get("max_episode_steps") or gym.spec(self._registered_id).max_episode_steps:
            return self
        warnings.warn(
            f"{self.env_id} has no time limit, so evaluated episodes are cut at "
            f"{FALLBACK_TIME_LIMIT:,} steps; set another with --env-arg max_episode_steps=N",
            stacklevel=1,
        )
        return replace(self, env_kwargs={**self.env_kwargs, "max_episode_steps": FALLBACK_TIME_LIMIT})

    def make_env(self, render_mode: str | None = None) -> gym.Env:
        """One environment, showing observations as demonstrations store them."""
        self.__post_init__()  # A new process has imported nothing.
        kwargs = self.env_kwargs | ({"render_mode": render_mode} if render_mode else {})
        if self.is_atari:
            require("cv2", "opencv-python-headless", "An Atari game")
        make: Callable[..., gym.Env] = make_atari if self.is_atari else gym.make
        making = self.env_id
        try:
            env = make(self._registered_id, **kwargs)
            for wrapper in self.wrappers:
                name, _, arguments = wrapper.partition("=")
                making = f"{self.env_id} under {name}"
                env = import_object(name)(env, **parse_value(arguments or "{}"))
                if not isinstance(env, gym.Env):
                    raise TypeError(f"a wrapper must return an environment, not {type(env).__name__}")
                if isinstance(env, gym.wrappers.NormalizeObservation):
                    raise ValueError("its statistics would not be stored with the run; use --normalize")
        except (gym.error.Error, *MAKING_ERRORS) as error:
            raise UsageError(f"cannot make {making}: {error}") from error
        return env

    def make_training_env(self, n_envs: int, seed: int, normalizer: Normalizer | None, n_cores: int) -> VecEnv:
        """As ``make_vec_env``, but stepped on several cores. In an Atari game, a lost life ends an episode."""
        if self.is_atari and not (self.wrappers or normalizer) and self.env_kwargs.keys() <= VECTOR_ARGUMENTS:
            self.make_env().close()  # It names a bad argument.
            games = make_atari_vec(self._registered_id, n_envs, self.n_stacked, n_cores, **self.env_kwargs)
            games.seed(seed)
            return games
        env = self.make_vec_env(n_envs, seed, normalizer, n_processes=min(n_cores, n_envs // MIN_ENVS_EACH))
        return LivesAsEpisodes(env) if self.is_atari else env

    def make_vec_env(
        self,
        n_envs: int,
        seed: int,
        normalizer: Normalizer | None = None,
        render_mode: str | None = None,
        n_processes: int = 1,
    ) -> VecEnv:
        """Environments side by side, showing observations as the policy takes them: normalised, then stacked."""
        cls: Any = partial(ParallelVecEnv, n_processes=n_processes) if n_processes > 1 else None
        env = make_vec_env(lambda: _checked(self.make_env(render_mode), self.env_id), n_envs, seed, vec_env_cls=cls)
        if normalizer is not None:
            env = normalizer(env)
        if self.n_stacked == 1:
            return env
        try:
            return VecFrameStack(env, self.n_stacked)
        except (AssertionError, TypeError) as error:
            raise UsageError(f"cannot stack the observations of {self.env_id}: {error}") from error


def has_tiny_image(space: gym.Space) -> bool:
    """Whether SB3 would take a grid of symbols, such as MiniGrid's, for an image, and fail to convolve it."""
    return any(is_image_space(part) and sorted(part.shape)[1] < MIN_IMAGE_SIDE for part in leaves(space))


def _checked(env: gym.Env, env_id: str) -> gym.Env:
    """Name the part of an observation that SB3 cannot take. Its own error names nothing."""
    space = env.observation_space
    parts = dict(space) if isinstance(space, gym.spaces.Dict) else {None: space}
    usable = [key for key, part in parts.items() if isinstance(part, OBSERVATION_SPACES)]
    for key, part in parts.items():
        if key in usable:
            continue
        if isinstance(part, gym.spaces.Dict | gym.spaces.Tuple):
            remedy = f"flatten it with {FLATTEN}"
        elif usable:
            wrapper = f"gymnasium.wrappers.FilterObservation={json.dumps({'filter_keys': usable})}"
            remedy = f"leave it out with --wrapper {shlex.quote(wrapper)}"
            remedy += f" {FLATTEN}" if has_tiny_image(space) else ""
        else:
            remedy = "turn it into numbers with a --wrapper"
        name = "the observation" if key is None else f"the observation {key!r}"
        raise UsageError(f"{name} of {env_id} is a {type(part).__name__}, which SB3 cannot take; {remedy}")
    return env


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
