"""The shell that ``SAIL`` and ``ReplaySAIL`` share: it sets up, clones, acts, and hands the user a policy."""

import random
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
from stable_baselines3.common.type_aliases import GymEnv, MaybeCallback, Schedule
from stable_baselines3.common.utils import FloatSchedule, update_learning_rate
from stable_baselines3.common.vec_env import VecEnv

from sb3_sail.common.arguments import require_count, require_flag, require_range, require_spaces
from sb3_sail.common.clock import Clock
from sb3_sail.common.migration import FORMAT_VERSION, upgrade_settings
from sb3_sail.common.observations import require_finite
from sb3_sail.common.randomness import RandomStream
from sb3_sail.common.schedules import Decay
from sb3_sail.common.soap import Soap
from sb3_sail.common.steps import Step, true_outcome
from sb3_sail.defaults import Row, completed
from sb3_sail.demonstrations import Demonstrations
from sb3_sail.envs.vector import as_sb3_env
from sb3_sail.evidence import Evidence
from sb3_sail.imitation.action_term import ActionTerm, as_drawn
from sb3_sail.imitation.cloning import clone
from sb3_sail.imitation.comparison import MAP_ARGUMENTS, Comparison
from sb3_sail.imitation.distance import EpisodeMeasure
from sb3_sail.imitation.features import Features, features_for
from sb3_sail.imitation.guard import Guard
from sb3_sail.imitation.input_map import InputMap
from sb3_sail.imitation.policy_loss import PolicyLoss
from sb3_sail.imitation.ratio import EncodedStates
from sb3_sail.imitation.versions import Versions
from sb3_sail.policies import SailCnnPolicy, SailMultiInputPolicy, SailPolicy, is_small
from sb3_sail.storing import StoredAlgorithm

STILL_THE_CLONE = "The policy is still the one from before learning"
MIN_NOISE_SCALE = 1e-3  # A schedule may fall to 0, at which no action has a likelihood.


class ImitationAlgorithm(StoredAlgorithm):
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
    stores_features: ClassVar[bool] = True  # In place of observations, where the extractor allows that.
    ratio_input, freeze_convolutions = "features", False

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
    check_fit: bool
    ratio_kwargs: dict[str, Any]

    def _take_arguments(self, defaults: Row, given: Row) -> None:
        """Keep each of the constructor's arguments that the table of defaults names, or else its default."""
        # Weights that the user brings must find the network that they were trained in.
        if self.policy_class not in self.policy_aliases.values() or given["pretrain_steps"] == 0:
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
            if self.num_timesteps and name in MAP_ARGUMENTS and value != self.ratio_kwargs.get(name):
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
        require_flag("keep_best", self.keep_best)
        require_flag("check_fit", self.check_fit)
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
        if isinstance(self.action_space, spaces.Box) and "optimizer_class" not in self.policy_kwargs:
            settings = self.policy_kwargs.get("optimizer_kwargs") or {}
            self.policy.optimizer = Soap(self.policy.parameters(), self.lr_schedule(1), **settings)
        self.versions, self.clock = Versions(self.policy), Clock(self.n_envs)
        self._features = features_for(self.learner, self.freeze_convolutions)
        self.comparison = Comparison(self._features, self.ratio_input, self.ratio_kwargs, self.gamma < 1)
        self.evidence, self.guard = Evidence(self.comparison, self.clock), Guard(self.versions, self.clock)
        self._begins = np.zeros(self.n_envs, dtype=bool)  # Which environments are at an episode's start.
        self._fit_demonstrations()

    @staticmethod
    def _wrap_env(env: GymEnv, verbose: int = 0, monitor_wrapper: bool = True) -> VecEnv:
        return BaseAlgorithm._wrap_env(as_sb3_env(env), verbose, monitor_wrapper)

    def _setup_policy(self) -> None:
        """Build the policy and the buffer."""
        super()._setup_model()  # type: ignore[safe-super]

    def _fit_demonstrations(self) -> None:
        if self.demonstrations is not None:
            self.demonstrations = Demonstrations.load(self.demonstrations)
            self._needs_demonstrations = True
        self.comparison.use(self.demonstrations, self.env)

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
    def learner(self) -> ActorCriticPolicy:
        """The copy of the policy that explores and is updated."""
        return self.versions.learner

    @property
    def kept_at(self) -> int:
        """The steps that the model had taken in all when its present policy was made. It is 0 for the clone."""
        return self.versions.averaged_at if self.versions.gives_average else self.versions.cloned_at

    @property
    def input_map(self) -> InputMap:
        """How cloning and the ratio model see the inputs. Print it after ``learn``."""
        return self.comparison.encoder.input_map

    @property
    def inferred(self) -> tuple[str, ...]:
        """Sentences that say what was concluded about the demonstrations, and not marked in them."""
        demonstrations = self.comparison.demonstrations
        boundaries = () if demonstrations is None else demonstrations.source.inferred
        return (*boundaries, *self.evidence.describe(), *self.input_map.describe())

    @contextmanager
    def _learning(self) -> Iterator[None]:
        """Surrounds a call of ``learn``."""
        # A loaded model's age goes into the seed, or each round of loading and learning would draw the same noise.
        self._stream = self._stream or RandomStream(hash((self._stream_seed, self.clock.steps)) % 2**62, self.device)
        steps_before = self.clock.steps
        with self._stream.active(), self.versions.optimizing_learner():
            yield
        if self.clock.steps > steps_before and self.guard.is_on and not self.versions.gives_average:
            warnings.warn(
                f"{STILL_THE_CLONE}, since {self.guard.reason}. "
                "Learn for longer, or pass keep_best=False for the latest weights.",
                stacklevel=4,
            )

    def _setup_learn(
        self,
        total_timesteps: int,
        callback: MaybeCallback = None,
        reset_num_timesteps: bool = True,
        tb_log_name: str = "run",
        progress_bar: bool = False,
    ) -> tuple[int, BaseCallback]:
        self._require_ready()
        self._fit_demonstrations()
        self._features.shows_progress = progress_bar
        # Until something has learned from the encoder it is fitted afresh, as the demonstrations may have changed.
        if not (self.clock.steps or self.num_timesteps):
            self.comparison.encoder.fitted.fill_(False)
        clones = self._take_users_weights() and self.pretrain_steps > 0
        if clones:
            self._fit_scaling()  # Before the reset, whose observations a VecNormalize must already scale rightly.
        resets, was_stopped = reset_num_timesteps or self._last_obs is None, self.num_timesteps < self._total_timesteps
        setup = super()._setup_learn(total_timesteps, callback, reset_num_timesteps, tb_log_name, progress_bar)
        if clones:
            self._clone(progress_bar)
        self.versions.has_started = True
        features = self._features if self.stores_features else Features(self.learner, self.comparison.demonstrations)
        self._reader, self._action_term = features.reader(self.learner), _action_term_on(features)
        demonstrations = self.comparison.demonstrations
        is_wanted = total_timesteps > 0 or self.comparison.encoder.extractor is None
        # A VecNormalize that was not fitted to the demonstrations must see a rollout first.
        if is_wanted and demonstrations is not None and not demonstrations.is_scale_drifting:
            self.comparison.fit_encoder()
        if self.evidence.prepare(self.check_fit):
            self.guard.forget()
        if resets:
            self._begins = np.ones(self.n_envs, dtype=bool)
        if resets or was_stopped:  # A stopped call's last step went unseen.
            self.guard.interrupt(resets)
        is_guarded = self.keep_best and self.versions.has_clone and demonstrations is not None
        measure = EpisodeMeasure(self.comparison, self.clock, self.reward_coef > 0) if is_guarded else None
        self.guard.prepare(measure, features)
        return setup

    def _take_users_weights(self) -> bool:
        """Start from the policy's weights if the user has set them, and return whether it is yet to be cloned."""
        versions = self.versions
        is_handed = versions.was_handed_weights
        if versions.take_edits() or is_handed or not versions.has_started:
            versions.has_clone |= is_handed or versions.has_started
            versions.restart_from("policy")
            self.comparison.forget()
            self.guard.forget()
        versions.take_fixed_parameters()
        return not (versions.has_started or versions.has_clone)

    def set_env(self, env: GymEnv, force_reset: bool = True) -> None:
        super().set_env(env, force_reset)
        self.guard.forget()

    def _require_ready(self) -> None:
        name = type(self).__name__
        if self.env is None:
            raise ValueError(f"Learning needs an environment: call `set_env`, or `{name}.load(path, env)`.")
        if self._needs_demonstrations and self.demonstrations is None:
            raise ValueError(
                "This model learns from demonstrations, which are not saved with it. "
                f"To go on learning, pass them again: `{name}.load(path, env, demonstrations=...)`."
            )
        if not self.versions.belong_to(self.policy):
            raise ValueError(
                "The policy, or a layer of it, was replaced. Choose the network with `policy_kwargs`, and hand "
                "weights over with `model.policy.load_state_dict(other.state_dict())`."
            )

    def _fit_scaling(self) -> None:
        if (demonstrations := self.comparison.demonstrations) is None:
            return
        demonstrations.fit_normalizers()
        if isinstance(self.learner, SailPolicy):
            self.learner.fit_inputs(self.comparison.observations()[0])
            if demonstrations.actions is not None:
                self.learner.fit_actions(as_drawn(demonstrations.actions, self.learner))
        self.comparison.forget()

    def _clone(self, progress_bar: bool) -> None:
        features = Features(self.learner, self.comparison.demonstrations) if self._features.frozen else self._features
        if action_term := _action_term_on(features):
            self._reader, self._action_term = features.reader(self.learner), action_term
            if self.comparison.encoder.extractor is None:  # Features are fixed only once they have been cloned.
                self.comparison.fit_encoder()
            error = clone(self._policy_loss(), self.comparison, self.pretrain_steps, self.sparsity, progress_bar)
            self.logger.record("sail/action_loss", error)
            self.logger.dump(self.num_timesteps)
        self.versions.restart_from("learner")
        self.versions.has_clone = action_term is not None

    def _policy_loss(self) -> PolicyLoss:
        return PolicyLoss(
            self._reader,
            self.versions.actor,
            self._action_term,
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
        time = self.clock.age if isinstance(schedule, Decay) else max(self._current_progress_remaining, 0.0)
        return FloatSchedule(schedule)(time)

    def _update_learning_rate(self, optimizers: Any) -> None:
        self.logger.record("train/learning_rate", learning_rate := self._scheduled(self.lr_schedule))
        update_learning_rate(optimizers, learning_rate)

    def _scale_noise(self) -> None:
        """Follow ``noise_scale``, on top of what the noise has learned. A learning rate of 0 freezes the policy."""
        if hasattr(self.learner, "log_std") and self._scheduled(self.lr_schedule) != 0:
            require_range("noise_scale", scale := self._scheduled(self.noise_scale), 0)
            self.versions.scale_noise(max(scale, MIN_NOISE_SCALE))

    def _observe(self, actions: np.ndarray, new_obs: Any, rewards: np.ndarray, dones: np.ndarray, infos: Any) -> Step:
        """Call after each step of the environments, while ``_last_obs`` still holds where it began."""
        after, terminal = true_outcome(new_obs, dones, infos)
        require_finite(after, "observation", self.num_timesteps)
        if not self.reward_coef:
            rewards = np.zeros(self.n_envs)
        elif self._vec_normalize_env is not None:  # Its scale of rewards drifts, and episodes must be comparable.
            rewards = self._vec_normalize_env.get_original_reward()
        require_finite(rewards, "reward", self.num_timesteps)
        step = Step(self._last_obs, actions, after, rewards, self._begins, dones, terminal)
        self._begins = dones.copy()
        self.clock.tick()
        self.guard.observe(step)
        self.evidence.observe(step)
        return step

    @contextmanager
    def _updating(self) -> Iterator[None]:
        """Surrounds an update of the learner, after which the user's policy follows."""
        self.versions.take_edits()
        yield
        self.versions.update_average(self.clock.steps, self.average_last)
        self.versions.give(average=self.guard.verdict(self.logger, rescaled=self._vec_normalize_env is not None))
        self.logger.record("sail/kept_at", self.kept_at)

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
        if not (self.comparison.encoder.fitted and self.comparison.ratio_model.optimizer.state):
            raise ValueError("The ratio is not known until the model has learned from a rollout, with demonstrations.")
        encoded = self.comparison.encoder(self.policy.obs_to_tensor(observations)[0])
        states = EncodedStates(encoded, encoded.new_zeros(len(encoded), dtype=th.bool))
        return self.comparison.ratio_model(states).cpu().numpy()

    def set_parameters(self, load_path_or_dict: Any, exact_match: bool = True, device: Any = "auto") -> None:
        super().set_parameters(load_path_or_dict, exact_match, device)
        self.comparison.forget()

    def _excluded_save_params(self) -> list[str]:
        rebuilt = ["_action_term", "_features", "_reader", "_begins", "_stream", "_stream_seed", "_chooses_device"]
        return [*super()._excluded_save_params(), "demonstrations", *rebuilt]

    def _get_torch_save_params(self) -> tuple[list[str], list[str]]:
        comparison = [f"comparison.{name}" for name in Comparison.saved]
        return ["policy", "policy.optimizer", "versions", "clock", "guard", "evidence", *comparison], []


def _action_term_on(features: Features) -> ActionTerm | None:
    has_actions = features.demonstrations is not None and features.demonstrations.actions is not None
    return ActionTerm(features) if has_actions else None
