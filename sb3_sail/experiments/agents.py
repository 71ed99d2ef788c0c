"""Whatever acts, together with the environment that it expects."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.vec_env import VecEnv, VecNormalize

from sb3_sail.experiments.errors import Untrusted, UsageError, reading
from sb3_sail.experiments.model_files import load_policy
from sb3_sail.experiments.normalization import Normalization
from sb3_sail.experiments.run_folder import Checkpoint
from sb3_sail.experiments.tasks import Task
from sb3_sail.experiments.trust import Trust


@dataclass(frozen=True)
class Agent:
    """A model or a bare policy, its task, and the observation statistics that it was trained with."""

    model: Any
    task: Task
    normalization: Normalization | None

    @classmethod
    def from_run(cls, checkpoint: Checkpoint, env_kwargs: dict[str, Any], device: str = "auto") -> "Agent":
        """Load a run's model. ``env_kwargs`` are added to the task's own."""
        task = checkpoint.run.settings.task
        task = replace(task, env_kwargs=task.env_kwargs | env_kwargs)
        agent = cls(checkpoint.load_model(device=device), task, checkpoint.load_normalization())
        if env_kwargs:
            agent.make_env(seed=0).close()
        return agent

    @classmethod
    def from_sb3(cls, path: Path, task: Task, statistics: Path | None, trust: Trust) -> "Agent":
        """Load any SB3 model's policy. ``statistics`` is a pickled ``VecNormalize`` or a ``normalization.npz``."""
        normalization = None if statistics is None else _load_statistics(statistics, trust)
        return cls(load_policy(path, trust), task, normalization)

    def make_env(self, seed: int) -> VecEnv:
        """One environment, wrapped as the policy expects."""
        before = after = None
        if self.normalization is not None:
            # A user may have normalised before stacking frames or after. The shapes tell which.
            with self.task.make_env() as single:
                fits = self.normalization.fits(single.observation_space)
            before, after = (self.normalization, None) if fits else (None, self.normalization)
        env = self.task.make_vec_env(1, seed, before)
        env = env if after is None else after(env)
        shown = BaseAlgorithm._wrap_env(env, verbose=0)
        for name in ("observation", "action"):
            expected, found = _shape(getattr(self.model, f"{name}_space")), _shape(getattr(shown, f"{name}_space"))
            if expected != found:
                env.close()
                raise UsageError(
                    f"the model's {name}s are {expected}, but those of {self.task.env_id} are {found}; "
                    "check --env, --env-arg, --wrapper and --frame-stack"
                )
        return env


def scripted(function: Any, name: str, action_space: spaces.Space) -> Callable[[Any], Any]:
    """A user's function from one observation to one action, with what it returns checked."""
    if not callable(function):
        raise UsageError(f"{name} is not a function")

    def act(observation: Any) -> Any:
        action = function(observation)
        if action is None or np.size(action) != np.prod(action_space.shape or ()):
            raise UsageError(f"{name} returned {action!r}, which is not an action of {action_space}")
        return action

    return act


def _shape(space: spaces.Space) -> Any:
    """What must agree for a policy to run. Bounds need not: they change between versions of a task."""
    if isinstance(space, spaces.Dict):
        return {key: _shape(part) for key, part in space.items()}
    return f"Box{space.shape}" if isinstance(space, spaces.Box) else str(space)


def _load_statistics(path: Path, trust: Trust) -> Normalization | None:
    if path.suffix == ".npz":
        return Normalization.load(path)
    if not trust.everything:
        raise Untrusted(f"{path} is a pickle, and reading one can run any code")
    with reading(path, "a saved VecNormalize"):
        wrapper = trust.unpickle(path, path.read_bytes())
    if not isinstance(wrapper, VecNormalize):
        raise UsageError(f"{path} holds a {type(wrapper).__name__}, not a VecNormalize")
    return Normalization.of(wrapper)
