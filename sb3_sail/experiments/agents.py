"""A trained policy together with the environment that it expects: from a run folder or from any SB3 model."""

import inspect
import pickle
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from gymnasium import spaces
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.save_util import load_from_zip_file
from stable_baselines3.common.utils import ConstantSchedule
from stable_baselines3.common.vec_env import VecEnv, VecNormalize
from stable_baselines3.common.vec_env.patch_gym import _convert_space

from sb3_sail.experiments.errors import UsageError
from sb3_sail.experiments.normalization import Normalization
from sb3_sail.experiments.run_folder import RunFolder
from sb3_sail.experiments.runtime import check_device
from sb3_sail.experiments.tasks import Task


@dataclass(frozen=True)
class Agent:
    """What it takes to act."""

    model: Any
    task: Task
    normalization: Normalization | None

    @classmethod
    def from_run(cls, run: RunFolder, checkpoint_steps: int | None = None, device: str = "auto") -> "Agent":
        """Load a run's policy."""
        check_device(device)
        task = run.settings.task
        checkpoint = run.checkpoint(checkpoint_steps)
        return cls(checkpoint.load_model(device=device), task, checkpoint.load_normalization())

    @classmethod
    def from_sb3(cls, path: Path, task: Task, statistics: Path | None = None, trusted: bool = False) -> "Agent":
        """Load the policy of a model that any SB3 algorithm saved."""
        normalization = None if statistics is None else _load_statistics(statistics, trusted)
        return cls(_load_policy(path), task, normalization)

    def make_env(self, seed: int) -> VecEnv:
        """One environment with a time limit, wrapped as the policy expects."""
        env = self.task.with_time_limit().make_vec_env(1, seed, self._normalizer_before_stacking())
        if self.normalization is not None and self._normalizer_before_stacking() is None:
            env = self.normalization(env)
        self._check_spaces(env)
        return env

    def with_env_kwargs(self, env_kwargs: dict[str, Any]) -> "Agent":
        """The same policy in a changed environment."""
        agent = replace(self, task=replace(self.task, env_kwargs=self.task.env_kwargs | env_kwargs))
        if env_kwargs:
            agent.make_env(seed=0).close()
        return agent

    def _normalizer_before_stacking(self) -> Normalization | None:
        """A user may have normalised before stacking frames or after. The shapes tell which."""
        if self.normalization is None or self.task.n_stacked == 1:
            return self.normalization
        with self.task.make_env() as env:
            single_frame = env.observation_space
        return self.normalization if self.normalization.fits(single_frame) else None

    def _check_spaces(self, env: VecEnv) -> None:
        shown = BaseAlgorithm._wrap_env(env, verbose=0)
        for name in ("observation", "action"):
            expected, found = _shape(getattr(self.model, f"{name}_space")), _shape(getattr(shown, f"{name}_space"))
            if expected != found:
                env.close()
                raise UsageError(
                    f"the model's {name}s are {expected}, but those of {self.task.env_id} are {found}; "
                    "check --env, --env-arg and --frame-stack"
                )


def _shape(space: spaces.Space) -> Any:
    """What must agree for a policy to run. Bounds need not: they change between versions of a task."""
    if isinstance(space, spaces.Dict):
        return {key: _shape(part) for key, part in space.items()}
    return f"Box{space.shape}" if isinstance(space, spaces.Box) else str(space)


def _load_policy(path: Path) -> BasePolicy:
    """The zip names its policy's class, so the user need not say which algorithm wrote it."""
    if not path.exists() and not Path(f"{path}.zip").exists():
        raise UsageError(f"there is no model at {path}")
    # Schedules are pickled code, which may not load under another Python, and acting needs none.
    unused = dict.fromkeys(["learning_rate", "lr_schedule", "clip_range", "clip_range_vf", "exploration_schedule"])
    try:
        data, parameters, _ = load_from_zip_file(path, custom_objects=unused, device="cpu")
    except (ValueError, ImportError) as error:
        raise UsageError(f"cannot read {path} as a Stable-Baselines3 model: {error}") from error
    if not data or "policy_class" not in data:
        raise UsageError(f"{path} is not a Stable-Baselines3 model: it names no policy that can be imported")
    accepted = inspect.signature(data["policy_class"]).parameters
    offered = {"lr_schedule": ConstantSchedule(0.0), "use_sde": data.get("use_sde", False)}
    arguments = {name: value for name, value in offered.items() if name in accepted} | data["policy_kwargs"]
    policy = data["policy_class"](
        _convert_space(data["observation_space"]), _convert_space(data["action_space"]), **arguments
    )
    policy.load_state_dict(parameters["policy"])
    return policy


def _load_statistics(path: Path, trusted: bool) -> Normalization | None:
    if path.suffix == ".npz":
        return Normalization.load(path)
    if not trusted:
        raise UsageError(f"{path} is a pickle, and reading one can run any code; pass --trusted if you trust it")
    try:
        with path.open("rb") as file:
            wrapper = pickle.load(file)
    except (pickle.UnpicklingError, EOFError, ImportError) as error:
        raise UsageError(f"cannot read {path} as a saved VecNormalize: {error}") from error
    if not isinstance(wrapper, VecNormalize):
        raise UsageError(f"{path} holds a {type(wrapper).__name__}, not a VecNormalize")
    return Normalization.of(wrapper)
