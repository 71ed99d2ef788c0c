"""Everything that decides a training run, and the presets that fill in what was left unsaid."""

import math
import warnings
from contextlib import closing
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.preprocessing import is_image_space

from sb3_sail.common.migration import upgrade_source
from sb3_sail.common.nested import merge
from sb3_sail.common.observations import is_frame_stack
from sb3_sail.defaults import PRESETS, SPRITE_FEATURES
from sb3_sail.demonstrations import Demonstrations
from sb3_sail.demonstrations.fitting import FittedDemonstrations
from sb3_sail.experiments.algorithms import algorithm_class
from sb3_sail.experiments.errors import UsageError
from sb3_sail.experiments.evaluation import EVALUATION_SEED
from sb3_sail.experiments.sources import DemonstrationSource
from sb3_sail.experiments.tasks import Task
from sb3_sail.imitation.comparison import MAX_STATES
from sb3_sail.sprites import shows_ball

# Constructor arguments that the run supplies itself, and the flags that set them.
RESERVED_ARGUMENTS = {
    "policy": "--policy",
    "env": "--env",
    "demonstrations": "--demos",
    "seed": "--seed",
    "device": "--device",
    "tensorboard_log": "--out",
}


@dataclass(frozen=True)
class TrainSettings:
    """A training run, as the flags of ``sb3-sail train`` give it. Where a field is None, the preset decides."""

    task: Task
    demonstrations: DemonstrationSource | None
    algo: str = "sail"
    policy: str | None = None
    steps: int | None = None
    n_envs: int | None = None
    seed: int = 0
    algo_kwargs: dict[str, Any] = field(default_factory=dict)  # Plain data, for `build_arguments`.
    normalize: bool = False
    eval_episodes: int = 10
    checkpoint_seconds: float = 60.0
    threads: int | None = None
    device: str = "auto"
    may_end_early: bool = False  # Once the policy has stopped improving. It may if the preset chose `steps`.

    def __post_init__(self) -> None:
        algorithm_class(self.algo)
        lowest = {"steps": 0, "n_envs": 1, "seed": 0, "eval_episodes": 1, "checkpoint_seconds": 0, "threads": 1}
        for name, minimum in lowest.items():
            value = getattr(self, name)
            if value is not None and value < minimum:
                raise UsageError(f"{name} must be at least {minimum}, not {value}")
        if self.seed + (self.n_envs or 1) > EVALUATION_SEED:
            raise UsageError(f"seeds from {EVALUATION_SEED:,} up are kept for evaluation; choose a smaller --seed")
        for name in self.algo_kwargs.keys() & RESERVED_ARGUMENTS.keys():
            raise UsageError(f"{name} is set by {RESERVED_ARGUMENTS[name]}, not by --set")

    def with_preset(self, demonstrations: Demonstrations | None = None) -> "TrainSettings":
        """These settings, completed from the table of presets."""
        preset: dict[str, Any] = {}
        has_actions = demonstrations is not None and demonstrations.has_actions
        atari = "atari-ball" if self.task.is_atari and has_actions and self._suits_sprites(demonstrations) else "atari"
        for name in ["default", *([atari] if self.task.is_atari else [])]:
            preset = merge(preset, PRESETS[name].get(self.algo, {}))
        preset = self._that_suits(preset, has_actions)
        given = {name: getattr(self, name) for name in preset if getattr(self, name) is not None}
        return replace(self, may_end_early=self.may_end_early or self.steps is None, **merge(preset, given))

    def _suits_sprites(self, demonstrations: Any) -> bool:
        """Whether there is a ball to track, or the user asks for the sprites, and nothing asks for a learned CNN."""
        given = self.algo_kwargs
        network = given.get("policy_kwargs") or {}
        extractor = network.get("features_extractor_class")
        clones = given.get("pretrain_steps") != 0 and not given.get("reward_coef")
        has_own_extractor = extractor is not None or bool(network.get("features_extractor_kwargs"))
        wants_cnn = has_own_extractor or bool(given.keys() & {"ratio_input", "freeze_convolutions"})
        is_default = self.algo == "sail" and self.policy in (None, "CnnPolicy")
        if not (is_default and clones and self.task.n_stacked > 1):
            return False
        return extractor == SPRITE_FEATURES or (not wants_cnn and self._shows_ball(demonstrations))

    def _shows_ball(self, demonstrations: Demonstrations) -> bool:
        with closing(BaseAlgorithm._wrap_env(self.task.make_vec_env(1, self.seed))) as env, warnings.catch_warnings():
            warnings.simplefilter("ignore")  # The model gives the same ones.
            steps = FittedDemonstrations(demonstrations, env)
            rows = np.arange(0, steps.n_steps, math.ceil(steps.n_steps / MAX_STATES))
            return is_frame_stack(env.observation_space) and shows_ball(np.asarray(steps.observations(rows)))

    def _that_suits(self, preset: dict[str, Any], has_actions: bool) -> dict[str, Any]:
        """The preset, less the arguments that need cloning, or a network or frame stack that these settings replace."""
        arguments = dict(preset.get("algo_kwargs", {}))
        chosen = merge(arguments, self.algo_kwargs)
        extractors = {str((x.get("policy_kwargs") or {}).get("features_extractor_class")) for x in (arguments, chosen)}
        same_network = len(extractors) == 1 and self.policy in (None, preset.get("policy"))
        if not (same_network and has_actions and chosen.get("pretrain_steps") != 0):
            arguments.pop("freeze_convolutions", None)
            arguments.pop("learning_rate", None)
        if self.task.n_stacked == 1:
            arguments.pop("ratio_input", None)
        return preset | {"algo_kwargs": arguments}

    @classmethod
    def from_dict(cls, data: dict[str, Any]) -> "TrainSettings":
        """Undo ``asdict``."""
        task = Task(**data["task"] | {name: tuple(data["task"].get(name, ())) for name in ("imports", "wrappers")})
        source = data["demonstrations"]
        if source is not None:
            source = upgrade_source(source | {"locations": tuple(source["locations"])})
            source = DemonstrationSource(**source)
        data = data | {"task": task, "demonstrations": source}
        return cls(**data)


def default_policy(observation_space: spaces.Space) -> str:
    """SB3's policy for these observations."""
    if isinstance(observation_space, spaces.Dict):
        return "MultiInputPolicy"
    return "CnnPolicy" if is_image_space(observation_space) else "MlpPolicy"
