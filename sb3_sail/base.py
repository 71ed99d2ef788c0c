"""The contract with SB3 that ``SAIL`` and ``ReplaySAIL`` share: arguments, setting up, cloning and saving."""

import math
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, ClassVar

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.policies import ActorCriticPolicy, BasePolicy
from stable_baselines3.common.type_aliases import MaybeCallback, Schedule
from stable_baselines3.common.utils import FloatSchedule
from torch import Tensor, nn

from sb3_sail.common.arguments import require_count, require_range, require_spaces
from sb3_sail.common.averaging import WeightAverage
from sb3_sail.common.migration import FORMAT_VERSION, upgrade_parameters, upgrade_settings
from sb3_sail.common.soap import Soap
from sb3_sail.defaults import Row, completed
from sb3_sail.demonstrations import Demonstrations
from sb3_sail.imitation.action_term import ActionTerm
from sb3_sail.imitation.cloning import clone
from sb3_sail.imitation.policy_loss import PolicyLoss
from sb3_sail.imitation.ratio import EncodedStates
from sb3_sail.imitation.reference import Reference
from sb3_sail.policies import SailCnnPolicy, SailMultiInputPolicy, SailPolicy, actor_parameters, has_fixed_features


class History(nn.Module):
    """What has been done to the policy's weights. As a module, it goes wherever ``set_parameters`` takes them."""

    started: Tensor
    noise_scale: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("started", th.tensor(False))
        self.register_buffer("noise_scale", th.tensor(1.0))


class ImitationAlgorithm(BaseAlgorithm):
    """Goes before ``OnPolicyAlgorithm`` or ``OffPolicyAlgorithm`` among a class's bases."""

    policy_aliases: ClassVar[dict[str, type[BasePolicy]]] = {
        "MlpPolicy": SailPolicy,
        "CnnPolicy": SailCnnPolicy,
        "MultiInputPolicy": SailMultiInputPolicy,
    }
    action_space_types: ClassVar[tuple[type[spaces.Space], ...]]
    bounds_coef: ClassVar[float] = 1.0
    ratio_input = "features"

    policy: ActorCriticPolicy
    gamma: float
    batch_size: int
    max_grad_norm: float
    ent_coef: float
    action_coef: float
    state_coef: float
    weight_decay: float
    pretrain_steps: int
    noise_scale: float | Schedule
    average_last: float
    ratio_kwargs: dict[str, Any]

    def _take_arguments(self, defaults: Row, given: Row) -> None:
        """Keep each of the constructor's arguments that the table of defaults names, or else its default."""
        if self.policy_class not in self.policy_aliases.values():
            defaults = defaults | {"policy_kwargs": {}}
        self.__dict__.update(completed(defaults, given))
        self.format_version = FORMAT_VERSION
        self.demonstrations = given["demonstrations"]
        self._reward_by_default = self.demonstrations is None and given["reward_coef"] is None
        self.reward_coef = float(self._reward_by_default) if given["reward_coef"] is None else given["reward_coef"]
        self._needs_demonstrations = False

    def _check_arguments(self) -> None:
        for name in ("action_coef", "state_coef", "reward_coef", "weight_decay", "ent_coef"):
            require_range(name, getattr(self, name), 0)
        require_range("gamma", self.gamma, 0, 1, exclusive=True)
        require_range("average_last", self.average_last, 0, 1)
        require_count("pretrain_steps", self.pretrain_steps, 0)
        require_count("batch_size", self.batch_size)
        if self.max_grad_norm != np.inf:
            require_range("max_grad_norm", self.max_grad_norm, 0, exclusive=True)
        if not callable(self.learning_rate):
            require_range("learning_rate", self.learning_rate, 0)
        if not callable(self.noise_scale):
            require_range("noise_scale", self.noise_scale, 0, exclusive=True)
        if not issubclass(self.policy_class, ActorCriticPolicy):
            raise ValueError(f"`policy` must be a kind of ActorCriticPolicy, not {self.policy_class.__name__}.")
        if not hasattr(self, "observation_space"):
            raise ValueError("`env` is required: an id, an Env or a VecEnv.")
        require_spaces(self.observation_space, self.action_space, self.action_space_types)
        if self.demonstrations is None and not self._needs_demonstrations and self.reward_coef == 0:
            raise ValueError("There is nothing to learn from: pass `demonstrations`, or a `reward_coef` above 0.")

    def _setup_model(self) -> None:
        # `load` writes what was stored straight into `__dict__` and then comes here, so arguments are checked here.
        upgrade_settings(self.__dict__)
        self._check_arguments()
        if self._reward_by_default and self.demonstrations is None:
            warnings.warn("No `demonstrations` were given, so it learns from reward alone.", stacklevel=4)
        self._reward_by_default = False
        self._setup_policy()
        # Logits must grow large before a policy commits, and Adam gets them there sooner.
        has_own_optimizer = self.policy_kwargs.keys() & {"optimizer_class", "optimizer_kwargs"}
        if isinstance(self.action_space, spaces.Box) and not has_own_optimizer:
            self.policy.optimizer = Soap(self.policy.parameters(), self.lr_schedule(1))
        self._actor = actor_parameters(self.policy)
        self.reference = Reference(self.policy, self.ratio_input == "motion", self.ratio_kwargs, self.gamma < 1)
        self.history = History()
        self._show_demonstrations()

    def _setup_policy(self) -> None:
        """Build the policy and the buffer."""
        super()._setup_model()  # type: ignore[safe-super]

    def _show_demonstrations(self) -> None:
        if self.demonstrations is not None:
            self.demonstrations = Demonstrations.load(self.demonstrations)
            self._needs_demonstrations = True
        self.reference.show(self.demonstrations, self.env)

    def set_random_seed(self, seed: int | None = None) -> None:
        super().set_random_seed(seed)
        self._seeds = np.random.default_rng(int(th.randint(2**62, (), device="cpu")) if seed is None else seed)

    @contextmanager
    def _own_random_stream(self) -> Iterator[None]:
        """Keep this model's draws apart from the rest of the process, other models included."""
        with th.random.fork_rng(devices=[self.device] if self.device.type == "cuda" else []):
            th.manual_seed(self._seeds.integers(2**62))
            yield

    def _setup_learn(
        self,
        total_timesteps: int,
        callback: MaybeCallback = None,
        reset_num_timesteps: bool = True,
        tb_log_name: str = "run",
        progress_bar: bool = False,
    ) -> tuple[int, BaseCallback]:
        name = type(self).__name__
        if self.env is None:
            raise ValueError(f"Learning needs an environment: call `set_env`, or `{name}.load(path, env)`.")
        if self._needs_demonstrations and self.demonstrations is None:
            raise ValueError(
                "This model learns from demonstrations, which are not saved with it. "
                f"To go on learning, pass them again: `{name}.load(path, env, demonstrations=...)`."
            )
        self._show_demonstrations()
        shown = self.reference.demonstrations
        pretraining = not self.history.started and self.pretrain_steps > 0
        if pretraining and shown is not None:
            shown.fit_normalizers()  # Before the reset, whose observations a VecNormalize must already scale rightly.
            if isinstance(self.policy, SailPolicy):
                self.policy.fit_inputs(self.reference.observations()[0])
        setup = super()._setup_learn(total_timesteps, callback, reset_num_timesteps, tb_log_name, progress_bar)
        self._action_term = self._make_action_term(cached=has_fixed_features(self.policy))
        if pretraining and self._action_term is not None:
            self.logger.record("sail/action_loss", clone(self._policy_loss(), self.pretrain_steps, progress_bar))
            self.logger.dump(self.num_timesteps)
        self._action_term = self._make_action_term(self._caches_first_stage)
        self.history.started.fill_(True)
        self._average = WeightAverage(self._policy_loss().decayed)
        return setup

    @property
    def _caches_first_stage(self) -> bool:
        """Whether the policy learns from stored outputs of its extractor's first stage, in place of observations."""
        return False

    def _make_action_term(self, cached: bool) -> ActionTerm | None:
        shown = self.reference.demonstrations
        return None if shown is None or shown.actions is None else ActionTerm(self.policy, shown, cached)

    def _policy_loss(self) -> PolicyLoss:
        coefs = (self.action_coef, self.ent_coef, self.bounds_coef, self.weight_decay)
        return PolicyLoss(self.policy, self._actor, self._action_term, *coefs, self.max_grad_norm)

    @property
    def _return_coefs(self) -> dict[str, float]:
        """The weights of the terms that depend on where actions lead, without those that are switched off."""
        coefs = {"state": self.state_coef if self._needs_demonstrations else 0, "reward": self.reward_coef}
        return {name: coef for name, coef in coefs.items() if coef}

    def _scale_noise(self) -> None:
        """Follow ``noise_scale``, on top of what the noise has learned. A learning rate of 0 freezes the policy."""
        if not hasattr(self.policy, "log_std") or self.lr_schedule(self._current_progress_remaining) == 0:
            return
        scale = FloatSchedule(self.noise_scale)(max(self._current_progress_remaining, 0.0))
        require_range("noise_scale", scale, 0, exclusive=True)
        self.policy.log_std.data += math.log(scale / float(self.history.noise_scale))
        self.history.noise_scale.fill_(scale)

    def _average_weights(self) -> None:
        """Call after each update. After the last one, and so before ``on_training_end``, the mean takes over."""
        if self._current_progress_remaining <= self.average_last:
            self._average.add()
        if self._current_progress_remaining <= 0 < self.average_last:
            self._average.adopt()

    @th.no_grad()
    def log_ratio(self, observations: np.ndarray | dict[str, np.ndarray]) -> np.ndarray:
        """Estimate ``log(demonstrated density / visited density)``. It is high where the policy fails to go.

        After ``random_steps``, the visited density is mixed with that of random play.

        :param observations: One or many, as ``predict`` takes them.
        :return: One value an observation.
        """
        if not (self._needs_demonstrations and self.reference.encoder.fitted):
            raise ValueError("The ratio is not known until the model has learned from a rollout, with demonstrations.")
        encoded = self.reference.encoder(self.policy.obs_to_tensor(observations)[0])
        states = EncodedStates(encoded, encoded.new_zeros(len(encoded), dtype=th.bool))
        return self.reference.ratio_model(states).cpu().numpy()

    def set_parameters(self, load_path_or_dict: Any, exact_match: bool = True, device: Any = "auto") -> None:
        super().set_parameters(upgrade_parameters(load_path_or_dict, device), exact_match, device)

    def _excluded_save_params(self) -> list[str]:
        return [*super()._excluded_save_params(), "demonstrations", "_actor", "_action_term", "_average", "_seeds"]

    def _get_torch_save_params(self) -> tuple[list[str], list[str]]:
        return ["policy", "policy.optimizer", "history", *(f"reference.{name}" for name in Reference.saved)], []
