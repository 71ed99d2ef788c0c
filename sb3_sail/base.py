"""The contract with SB3 that ``SAIL`` and ``ReplaySAIL`` share: arguments, setting up, cloning and saving."""

import inspect
import math
import random
import warnings
from typing import Any, ClassVar, TypeVar

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.policies import ActorCriticPolicy, BasePolicy
from stable_baselines3.common.type_aliases import GymEnv, MaybeCallback, Schedule
from stable_baselines3.common.utils import FloatSchedule, update_learning_rate
from stable_baselines3.common.vec_env import VecEnv
from torch import Tensor, nn

from sb3_sail.common.arguments import require_count, require_range, require_spaces
from sb3_sail.common.migration import (
    FORMAT_VERSION,
    NUMPY_SCALARS,
    upgrade_parameters,
    upgrade_settings,
    without_numpy_scalars,
)
from sb3_sail.common.observations import require_finite
from sb3_sail.common.randomness import RandomStream
from sb3_sail.common.schedules import Decay
from sb3_sail.common.soap import Soap
from sb3_sail.defaults import Row, completed
from sb3_sail.demonstrations import Demonstrations
from sb3_sail.envs.vector import as_sb3_env
from sb3_sail.imitation.action_term import ActionTerm, as_drawn
from sb3_sail.imitation.cloning import clone
from sb3_sail.imitation.keeper import Keeper
from sb3_sail.imitation.policy_loss import PolicyLoss
from sb3_sail.imitation.ratio import EncodedStates
from sb3_sail.imitation.reference import VIEW_ARGUMENTS, Reference
from sb3_sail.imitation.trials import Trials
from sb3_sail.policies import (
    SailCnnPolicy,
    SailMultiInputPolicy,
    SailPolicy,
    actor_parameters,
    has_fixed_features,
    is_small,
)

SelfAlgorithm = TypeVar("SelfAlgorithm", bound="ImitationAlgorithm")

# The arguments that can change the shapes of the stored networks.
SHAPING_ARGUMENTS = ("head_kwargs", "ratio_kwargs", "ratio_input", "freeze_convolutions", "use_sde")
# More environments than this add data to draw from, but no updates, and do not hasten the default schedules.
MAX_COUNTED_ENVS = 512


class History(nn.Module):
    """What has been done to the policy's weights. As a module, it goes wherever ``set_parameters`` takes them."""

    started: Tensor
    noise_scale: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("started", th.tensor(False))
        self.register_buffer("noise_scale", th.tensor(1.0))


class ImitationAlgorithm(BaseAlgorithm):
    """Goes before ``OnPolicyAlgorithm`` or ``OffPolicyAlgorithm`` among a class's bases.

    A constructor calls ``_take_arguments``, which makes an attribute of each argument in the table of defaults.
    SB3's ``load`` restores the attributes instead. Both go on to ``_setup_model``, which checks them and builds.
    """

    policy_aliases: ClassVar[dict[str, type[BasePolicy]]] = {
        "MlpPolicy": SailPolicy,
        "CnnPolicy": SailCnnPolicy,
        "MultiInputPolicy": SailMultiInputPolicy,
    }
    action_space_types: ClassVar[tuple[type[spaces.Space], ...]]
    bounds_coef: ClassVar[float] = 1.0
    judged_share: ClassVar[float] = 0.15
    ratio_input = "features"

    policy: ActorCriticPolicy
    gamma: float
    batch_size: int
    max_grad_norm: float
    ent_coef: float
    action_coef: float
    state_coef: float
    weight_decay: float
    sparsity: float
    pretrain_steps: int
    noise_scale: float | Schedule
    average_last: float
    keep_best: bool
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
        self._chooses_device = given["device"] == "auto"

    def _change_arguments(self, changes: Row) -> None:
        """Apply the arguments that were given to ``load``."""
        for name, value in (changes.get("ratio_kwargs") or {}).items():
            if self.num_timesteps and name in VIEW_ARGUMENTS and value != self.ratio_kwargs.get(name):
                raise ValueError(f"`ratio_kwargs` cannot change {name!r} on loading: the model has learned with it.")
        # The stored ones include defaults.
        if any(self.policy_kwargs.get(key) != value for key, value in (changes.pop("policy_kwargs", {}) or {}).items()):
            raise ValueError(f"`policy_kwargs` cannot change on loading: the stored ones are {self.policy_kwargs}.")
        if "stats_window_size" in changes:
            self._stats_window_size, self.ep_info_buffer = changes.pop("stats_window_size"), None
        for name, value in changes.items():
            is_merged = name in ("head_kwargs", "ratio_kwargs") and isinstance(value, dict | None)
            setattr(self, name, getattr(self, name) | (value or {}) if is_merged else value)

    def _check_arguments(self) -> None:
        for name in ("action_coef", "state_coef", "reward_coef", "weight_decay", "sparsity", "ent_coef"):
            require_range(name, getattr(self, name), 0)
        require_range("gamma", self.gamma, 0, 1, exclusive=True)
        require_range("average_last", self.average_last, 0, 1)
        require_count("pretrain_steps", self.pretrain_steps, 0)
        require_count("batch_size", self.batch_size)
        if self.keep_best not in (True, False):
            raise ValueError(f"`keep_best` must be True or False, not {self.keep_best!r}.")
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
        self._change_arguments(self.__dict__.pop("_changes", {}))
        self._check_arguments()
        if self._reward_by_default and self.demonstrations is None:
            warnings.warn("No `demonstrations` were given, so it learns from reward alone.", stacklevel=4)
        self._reward_by_default = False
        if self._chooses_device and is_small(self.observation_space, self.policy_kwargs):
            self.device = th.device("cpu")
        self._setup_policy()
        # Logits must grow large before a policy commits, and Adam gets them there sooner.
        has_own_optimizer = self.policy_kwargs.keys() & {"optimizer_class", "optimizer_kwargs"}
        if isinstance(self.action_space, spaces.Box) and not has_own_optimizer:
            self.policy.optimizer = Soap(self.policy.parameters(), self.lr_schedule(1))
        self._actor = actor_parameters(self.policy)
        self.reference = Reference(self.policy, self.ratio_input, self.ratio_kwargs, self.gamma < 1)
        self.history = History()
        self.keeper = Keeper([*self._actor.values(), *self.policy.buffers()])
        self._trials = Trials(self.keeper, self.reference, self.n_envs, self._pace, self.judged_share, self._end_round)
        self._show_demonstrations()

    @staticmethod
    def _wrap_env(env: GymEnv, verbose: int = 0, monitor_wrapper: bool = True) -> VecEnv:
        return BaseAlgorithm._wrap_env(as_sb3_env(env), verbose, monitor_wrapper)

    def _setup_policy(self) -> None:
        """Build the policy and the buffer."""
        super()._setup_model()  # type: ignore[safe-super]

    def _show_demonstrations(self) -> None:
        if self.demonstrations is not None:
            self.demonstrations = Demonstrations.load(self.demonstrations)
            self._needs_demonstrations = True
        self.reference.show(self.demonstrations, self.env)

    def set_random_seed(self, seed: int | None = None) -> None:
        if seed is not None and self.device.type == "cpu":
            # As SB3 does, except that `torch.manual_seed` would reseed every GPU too.
            for set_seed in (random.seed, np.random.seed, th.default_generator.manual_seed, self.action_space.seed):
                set_seed(int(seed))
            if self.env is not None:
                self.env.seed(seed)
        else:
            super().set_random_seed(seed)
        self._stream_seed = int(th.randint(2**62, (), device="cpu")) if seed is None else int(seed)
        self._stream: RandomStream | None = None

    @property
    def _random_stream(self) -> RandomStream:
        # A loaded model's age goes into the seed, or each round of loading and learning would draw the same noise.
        self._stream = self._stream or RandomStream(hash((self._stream_seed, self.keeper.steps)) % 2**62, self.device)
        return self._stream

    @property
    def _pace(self) -> float:
        """What each environment step counts for."""
        return min(1.0, MAX_COUNTED_ENVS / self.n_envs)

    @property
    def kept_at(self) -> int:
        """The steps that the model had taken in all when its present policy was made. It is 0 for the clone."""
        return self.keeper.kept_at

    def _setup_learn(
        self,
        total_timesteps: int,
        callback: MaybeCallback = None,
        reset_num_timesteps: bool = True,
        tb_log_name: str = "run",
        progress_bar: bool = False,
    ) -> tuple[int, BaseCallback]:
        env = self._require_ready()
        self._show_demonstrations()
        self.reference.shows_progress = progress_bar
        clones = not self.history.started and self.pretrain_steps > 0
        has_new_weights = clones or not self.keeper.kept.are_installed()  # A user may set them between calls.
        if has_new_weights:
            self.reference.forget()
        if clones:
            self._fit_scaling()  # Before the reset, whose observations a VecNormalize must already scale rightly.
        resets, was_stopped = reset_num_timesteps or self._last_obs is None, self.num_timesteps < self._total_timesteps
        setup = super()._setup_learn(total_timesteps, callback, reset_num_timesteps, tb_log_name, progress_bar)
        if clones:
            self._clone(progress_bar)
        self._action_term = self._make_action_term(self._caches_first_stage)
        self.history.started.fill_(True)
        if has_new_weights:
            self._start_from_policy()
        # A VecNormalize that was not fitted to the demonstrations must see a rollout first.
        if total_timesteps > 0 and (self.pretrain_steps or self._vec_normalize_env is None):
            self.reference.fit_encoder(self.policy)
        self._trials.prepare(env, total_timesteps, resets, is_on=self.keep_best, with_reward=self.reward_coef > 0)
        if was_stopped:  # Its last step went unseen.
            self._trials.abandon()
        return setup

    def _require_ready(self) -> VecEnv:
        name = type(self).__name__
        if self.env is None:
            raise ValueError(f"Learning needs an environment: call `set_env`, or `{name}.load(path, env)`.")
        if self._needs_demonstrations and self.demonstrations is None:
            raise ValueError(
                "This model learns from demonstrations, which are not saved with it. "
                f"To go on learning, pass them again: `{name}.load(path, env, demonstrations=...)`."
            )
        if not set(self._actor.values()) <= set(self.policy.parameters()):
            raise ValueError(
                "The policy, or a layer of it, was replaced. Choose the network with `policy_kwargs`, and hand "
                "weights over with `model.policy.load_state_dict(other.state_dict())`."
            )
        return self.env

    def _clone(self, progress_bar: bool) -> None:
        if action_term := self._make_action_term(cached=has_fixed_features(self.policy)):
            loss = self._policy_loss(action_term)
            error = clone(loss, self.reference, self.pretrain_steps, self.sparsity, progress_bar)
            self.logger.record("sail/action_loss", error)
            self.logger.dump(self.num_timesteps)

    def _start_from_policy(self) -> None:
        if self.keeper.steps and not self.kept_at:
            self.history.noise_scale.fill_(1.0)  # Only the learner's noise was ever scaled.
        self.keeper.follow_policy()

    def _fit_scaling(self) -> None:
        if (shown := self.reference.demonstrations) is None:
            return
        shown.fit_normalizers()
        policy = getattr(self.policy, "_orig_mod", self.policy)  # Under `torch.compile`.
        if isinstance(policy, SailPolicy):
            policy.fit_inputs(self.reference.observations()[0])
            if shown.actions is not None:
                policy.fit_actions(as_drawn(shown.actions, policy))

    @property
    def _caches_first_stage(self) -> bool:
        """Whether the policy learns from stored outputs of its extractor's first stage, in place of observations."""
        return False

    def _make_action_term(self, cached: bool) -> ActionTerm | None:
        shown = self.reference.demonstrations
        if shown is None or shown.actions is None:
            return None
        return ActionTerm(self.policy, shown, self.reference.first_stages if cached else None)

    def _policy_loss(self, action_term: ActionTerm | None = None) -> PolicyLoss:
        return PolicyLoss(
            self.policy,
            self._actor,
            action_term or self._action_term,
            action_coef=self.action_coef,
            ent_coef=self.ent_coef,
            bounds_coef=self.bounds_coef,
            weight_decay=self.weight_decay,
            max_grad_norm=self.max_grad_norm,
        )

    @property
    def _return_coefs(self) -> dict[str, float]:
        """The weights of the terms that depend on where actions lead, without those that are switched off."""
        coefs = {"state": self.state_coef if self._needs_demonstrations else 0, "reward": self.reward_coef}
        return {name: coef for name, coef in coefs.items() if coef}

    def _scheduled(self, schedule: float | Schedule) -> float:
        """Return a schedule's present value. SB3's follow this call's progress, and the defaults the model's age."""
        while isinstance(schedule, FloatSchedule):
            schedule = schedule.value_schedule
        time = self.keeper.age if isinstance(schedule, Decay) else max(self._current_progress_remaining, 0.0)
        return FloatSchedule(schedule)(time)

    def _update_learning_rate(self, optimizers: Any) -> None:
        self.logger.record("train/learning_rate", learning_rate := self._scheduled(self.lr_schedule))
        update_learning_rate(optimizers, learning_rate)

    def _scale_noise(self) -> None:
        """Follow ``noise_scale``, on top of what the noise has learned. A learning rate of 0 freezes the policy."""
        if not hasattr(self.policy, "log_std") or self._scheduled(self.lr_schedule) == 0:
            return
        scale = self._scheduled(self.noise_scale)
        require_range("noise_scale", scale, 0, exclusive=True)
        self.policy.log_std.data += math.log(scale / float(self.history.noise_scale))
        self.history.noise_scale.fill_(scale)

    def _reset_noise(self, n_envs: int) -> None:
        with self.keeper.learner.worn():
            self.policy.reset_noise(n_envs)

    def _observe(self, new_obs: Any, rewards: np.ndarray, dones: np.ndarray, infos: list[dict[str, Any]]) -> None:
        """Call after each step of the environments."""
        if self.reward_coef:
            require_finite(rewards, "reward", self.num_timesteps)
        self.keeper.steps += self.n_envs
        self.keeper.age += self.n_envs * self._pace
        normalizer = self._vec_normalize_env  # Its scale of rewards drifts, and rounds must be comparable.
        rewards = rewards if normalizer is None else normalizer.get_original_reward()
        self._trials.observe(new_obs, rewards if self.reward_coef else np.zeros(self.n_envs), dones, infos)

    def _end_round(self) -> None:
        self.keeper.decide(self.state_coef if self.reward_coef else 1.0, self.reward_coef, self.logger)
        if self._vec_normalize_env is not None:
            self._trials.distance.refresh()

    def _average_weights(self) -> None:
        """Call after each update of the learner."""
        self.keeper.update_average(self.average_last)
        if not self.keep_best:
            self.keeper.keep(self.keeper.average, self.keeper.steps)

    def _update_info_buffer(self, infos: list[dict[str, Any]], dones: np.ndarray | None = None) -> None:
        # SB3 knows only the first of the two usual names.
        named = [{"is_success": info["success"]} | info if "success" in info else info for info in infos]
        super()._update_info_buffer(named, dones)

    @th.no_grad()
    def log_ratio(self, observations: np.ndarray | dict[str, np.ndarray]) -> np.ndarray:
        """Estimate ``log(demonstrated density / visited density)``. It is high where the policy fails to go.

        After ``random_steps``, the visited density is mixed with that of random play.

        :param observations: One or many, as ``predict`` takes them.
        :return: One value an observation.
        """
        if not (self.reference.encoder.fitted and self.reference.ratio_model.optimizer.state):
            raise ValueError("The ratio is not known until the model has learned from a rollout, with demonstrations.")
        encoded = self.reference.encoder(self.policy.obs_to_tensor(observations)[0])
        states = EncodedStates(encoded, encoded.new_zeros(len(encoded), dtype=th.bool))
        return self.reference.ratio_model(states).cpu().numpy()

    @classmethod
    def load(
        cls: type[SelfAlgorithm],
        path: Any,
        env: GymEnv | None = None,
        device: th.device | str = "auto",
        custom_objects: dict[str, Any] | None = None,
        print_system_info: bool = False,
        force_reset: bool = True,
        **kwargs: Any,
    ) -> SelfAlgorithm:
        """Load a model, as in SB3. Each further argument is one of the constructor's, and is applied or refused."""
        if unknown := kwargs.keys() - (inspect.signature(cls).parameters.keys() - {"policy", "_init_setup_model"}):
            raise ValueError(
                f"`{cls.__name__}.load` cannot apply {', '.join(f'`{name}`' for name in sorted(unknown))}."
            )
        arguments = (path, env, device, custom_objects, print_system_info, force_reset)
        try:
            with th.serialization.safe_globals(NUMPY_SCALARS):
                return super().load(*arguments, _changes=dict(kwargs))
        except RuntimeError as error:
            if "state_dict" in str(error) and (names := [f"`{name}`" for name in kwargs if name in SHAPING_ARGUMENTS]):
                raise ValueError(f"The stored weights do not fit the new {' or '.join(names)}.") from error
            raise

    def get_parameters(self) -> dict[str, dict]:
        return without_numpy_scalars(super().get_parameters())

    def set_parameters(self, load_path_or_dict: Any, exact_match: bool = True, device: Any = "auto") -> None:
        parameters = upgrade_parameters(load_path_or_dict, device, self.get_parameters())
        if "policy" in parameters and not exact_match and self.history.started:
            # Else its whole weights without their scaling would pass for those of one of SB3's policies.
            parameters["policy"] = self.get_parameters()["policy"] | parameters["policy"]
        if "policy" in parameters and hasattr(self.policy, "_orig_mod"):
            parameters["policy"] = {f"_orig_mod.{name}": value for name, value in parameters["policy"].items()}
        super().set_parameters(parameters, exact_match, device)
        self.reference.forget()
        self._trials.abandon()

    def _excluded_save_params(self) -> list[str]:
        rebuilt = ["_actor", "_action_term", "_stream", "_stream_seed", "_trials", "_chooses_device"]
        return [*super()._excluded_save_params(), "demonstrations", *rebuilt]

    def _get_torch_save_params(self) -> tuple[list[str], list[str]]:
        reference = [f"reference.{name}" for name in Reference.saved]
        return ["policy", "policy.optimizer", "history", "keeper", *reference], []
