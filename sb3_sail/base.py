"""What ``SAIL`` and ``ReplaySAIL`` share: demonstrations, cloning, the ratio model, saving and logging."""

import math
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, ClassVar

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.distributions import Distribution
from stable_baselines3.common.policies import ActorCriticPolicy, BasePolicy
from stable_baselines3.common.type_aliases import MaybeCallback, PyTorchObs, Schedule
from stable_baselines3.common.utils import FloatSchedule
from torch import Tensor, nn
from tqdm.auto import trange

from sb3_sail.common.arguments import require_count, require_range, require_spaces
from sb3_sail.common.averaging import WeightAverage
from sb3_sail.common.observations import has_images, random_rows, to_tensors
from sb3_sail.common.soap import Soap
from sb3_sail.demonstrations import Demonstrations
from sb3_sail.demonstrations.fitting import FittedDemonstrations
from sb3_sail.heads.scores import actor_parameters
from sb3_sail.imitation.cloning import ActionTerm, ActionUnits
from sb3_sail.imitation.encoder import StateEncoder
from sb3_sail.imitation.frozen import ConvolvedActionTerm
from sb3_sail.imitation.ratio import EncodedStates, RatioModel, demonstration_distance
from sb3_sail.policies import SailCnnPolicy, SailMultiInputPolicy, SailPolicy, sees_sprites

FORMAT_VERSION = 6
ACTION_COEF = 0.06
WEIGHT_DECAY = 0.0
AVERAGE_LAST = 0.25
PRETRAIN_STEPS = 2000
PRETRAIN_LEARNING_RATE = 1e-3
# A CNN's last weights play far worse than their mean over this last share of cloning.
PRETRAIN_AVERAGE_LAST = 0.5
# Longer demonstrations are sampled, so that an iteration's cost does not grow with them.
MAX_DEMONSTRATED_STATES = 2048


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
    ratio_settings: Mapping[str, float]
    ratio_input = "features"
    bounds_coef: ClassVar[float] = 1.0

    policy: ActorCriticPolicy
    gamma: float
    batch_size: int
    max_grad_norm: float
    ent_coef: float

    def _set_objective(
        self,
        demonstrations: Any,
        action_coef: float,
        state_coef: float,
        reward_coef: float | None,
        weight_decay: float,
        pretrain_steps: int,
        noise_scale: float | Schedule,
        average_last: float,
    ) -> None:
        self.format_version = FORMAT_VERSION
        self.demonstrations = demonstrations
        self.action_coef = action_coef
        self.state_coef = state_coef
        self.reward_coef = float(demonstrations is None) if reward_coef is None else reward_coef
        self.weight_decay = weight_decay
        self.pretrain_steps = pretrain_steps
        self.noise_scale = noise_scale
        self.average_last = average_last
        self._needs_demonstrations = False
        self._reward_by_default = demonstrations is None and reward_coef is None

    def _check_arguments(self) -> None:
        if self.format_version > FORMAT_VERSION:
            raise ValueError(
                f"The model has format version {self.format_version}, and this release reads up to {FORMAT_VERSION}. "
                "Upgrade sb3-sail."
            )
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
        # `load` writes its arguments straight into `__dict__` and then comes here, so they are checked here.
        self._check_arguments()
        if self._reward_by_default and self.demonstrations is None:
            warnings.warn("No `demonstrations` were given, so it learns from reward alone.", stacklevel=4)
        self._reward_by_default = False
        self.format_version = FORMAT_VERSION  # Older models need no other change, and are saved in today's format.
        self._setup_policy()
        has_box_actions = isinstance(self.action_space, spaces.Box)
        # Logits must grow large before a policy commits, and Adam gets them there sooner.
        if has_box_actions and not self.policy_kwargs.keys() & {"optimizer_class", "optimizer_kwargs"}:
            self.policy.optimizer = Soap(self.policy.parameters(), self.lr_schedule(1))
        self._actor = actor_parameters(self.policy)
        self._action_units = ActionUnits(self.policy) if has_box_actions else None
        self.encoder = StateEncoder(self.policy, self.ratio_input == "motion").to(self.device)
        self.ratio_model = RatioModel(self.encoder.n_ratio_inputs, **self.ratio_settings).to(self.device)
        self.history = History()
        self._fitted_to: tuple[Any, Any] = (None, None)
        self._fit_demonstrations()

    def _setup_policy(self) -> None:
        """Build the policy and the buffer."""
        super()._setup_model()  # type: ignore[safe-super]

    def _fit_demonstrations(self) -> None:
        if self._fitted_to[0] is self.demonstrations is not None and self._fitted_to[1] is self.env:
            return
        self._fitted: FittedDemonstrations | None = None
        self._action_term: ActionTerm | None = None
        if self.demonstrations is not None:
            self.demonstrations = Demonstrations.load(self.demonstrations)
            self._needs_demonstrations = True
            if self.env is not None:
                self._fitted = FittedDemonstrations(self.demonstrations, self.env)
                if self._fitted.actions is not None:
                    self._action_term = ActionTerm(self.policy, self._fitted)
        self._fitted_to = (self.demonstrations, self.env)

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
        self._fit_demonstrations()
        pretraining = not self.history.started and self.pretrain_steps > 0
        if pretraining:
            self._fit_inputs()  # Before the reset, whose observations a VecNormalize must already scale rightly.
        setup = super()._setup_learn(total_timesteps, callback, reset_num_timesteps, tb_log_name, progress_bar)
        if pretraining:
            self._clone(progress_bar)
        self.history.started.fill_(True)
        self._average = WeightAverage(self._decayed_parameters())
        return setup

    def _fit_inputs(self) -> None:
        if self._fitted is None:
            return
        self._fitted.fit_normalizers()
        if isinstance(self.policy, SailPolicy):
            self.policy.fit_inputs(self._demonstrated_states()[0])

    def _action_term_for(self, convolved: bool) -> ActionTerm | None:
        if convolved and self._action_term is not None:
            return ConvolvedActionTerm(self.policy, self._fitted)  # type: ignore[arg-type]
        return self._action_term

    def _clone(self, progress_bar: bool) -> None:
        action_term = self._action_term_for(convolved=sees_sprites(self.policy))
        if action_term is None:
            return
        self.policy.set_training_mode(True)
        optimizer = th.optim.Adam(self._actor.values(), PRETRAIN_LEARNING_RATE, fused=True)
        average = WeightAverage(list(self._actor.values())) if has_images(self.observation_space) else None
        for step in trange(1, 1 + self.pretrain_steps, desc="Cloning", disable=not progress_bar):
            loss = action_term.loss(self.policy)
            # The weight sets the balance with the prior, as it will later. Zero would leave nothing to clone with.
            self._step(optimizer, (self.action_coef or ACTION_COEF) * loss)
            if average is not None and step > (1 - PRETRAIN_AVERAGE_LAST) * self.pretrain_steps:
                average.add()
        if average is not None:
            average.adopt()
        self.policy.set_training_mode(False)
        self.logger.record("sail/action_loss", loss.item())
        self.logger.dump(self.num_timesteps)

    def _for_environment(self, drawn: Tensor) -> np.ndarray:
        """Return actions drawn from the policy's distribution as the environment takes them."""
        actions = drawn.cpu().numpy().reshape(-1, *self.action_space.shape)  # type: ignore[misc]
        if isinstance(self.action_space, spaces.Box):
            actions = self.policy.unscale_action(actions) if self.policy.squash_output else actions
            actions = actions.clip(self.action_space.low, self.action_space.high)
        return actions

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

    @property
    def _return_coefs(self) -> dict[str, float]:
        """The weights of the terms that depend on where actions lead, without those that are switched off."""
        coefs = {"state": self.state_coef if self._fitted is not None else 0, "reward": self.reward_coef}
        return {name: coef for name, coef in coefs.items() if coef}

    def _regularizers(self, distribution: Distribution, n: int) -> dict[str, Tensor]:
        """Return the entropy term and the penalty on leaving the bounds, for a distribution's first ``n`` rows."""
        losses = {}
        if self.ent_coef:
            entropy = distribution.entropy()
            if entropy is None:  # Squashed gSDE has no closed form, so the entropy before squashing stands in.
                entropy = distribution.distribution.entropy().sum(1)  # type: ignore[union-attr]
            losses["entropy"] = -self.ent_coef * entropy[:n].mean()
        if self._action_units is not None:
            losses["bounds"] = self.bounds_coef * self._action_units.overshoot(distribution)[:n].mean()
        return losses

    def _step(self, optimizer: th.optim.Optimizer, loss: Tensor) -> None:
        optimizer.zero_grad()
        loss.backward()
        self._descend(optimizer)

    def _descend(self, optimizer: th.optim.Optimizer) -> None:
        """Follow the parameters' gradients, plus that of the prior on the weights."""
        if self.weight_decay and (decayed := [p for p in self._decayed_parameters() if p.grad is not None]):
            th._foreach_add_([p.grad for p in decayed], [p.detach() for p in decayed], alpha=self.weight_decay)  # type: ignore[misc]
        # `clip_grad_norm_` takes seven times as long on a small network.
        gradients = [parameter.grad for parameter in self._actor.values() if parameter.grad is not None]
        size = float(th.stack(th._foreach_norm(gradients)).norm()) if gradients else 0.0
        if not math.isfinite(size):
            raise FloatingPointError("The policy's gradient holds NaN or infinity. The policy was left as it was.")
        if size > self.max_grad_norm:
            th._foreach_mul_(gradients, self.max_grad_norm / size)
        optimizer.step()

    def _decayed_parameters(self) -> list[Tensor]:
        # Decay would pull the log of the noise to 0, which means more noise, not a simpler policy.
        return [parameter for name, parameter in self._actor.items() if name != "log_std"]

    def _demonstrated_rows(self) -> np.ndarray:
        assert self._fitted is not None
        n_steps = self._fitted.n_steps
        return (
            random_rows(n_steps, MAX_DEMONSTRATED_STATES) if n_steps > MAX_DEMONSTRATED_STATES else np.arange(n_steps)
        )

    def _demonstrated_states(self, rows: np.ndarray | None = None) -> tuple[PyTorchObs, Tensor]:
        """Return the states that these demonstrated steps reached, or a sample of all, and which are terminal."""
        assert self._fitted is not None
        rows = self._demonstrated_rows() if rows is None else rows
        # At gamma = 1 an episode's end leads to the next start, so start states take the place of last ones.
        absorbing = self.gamma < 1
        observations = self._fitted.next_observations(rows) if absorbing else self._fitted.observations(rows)
        terminal = th.as_tensor(self._fitted.terminals[rows] & absorbing, device=self.device)
        return to_tensors(observations, self.observation_space, self.device), terminal

    def _fit_encoder(self, visited: PyTorchObs) -> None:
        if not self.encoder.fitted:
            self.encoder.fit(self.policy, visited if self._fitted is None else self._demonstrated_states()[0])

    def _log_closeness(self, visited: EncodedStates, shown: EncodedStates) -> None:
        self.logger.record("sail/ratio_accuracy", self.ratio_model.accuracy(visited, shown))
        self.logger.record("sail/demonstration_distance", demonstration_distance(visited.encoded, shown.encoded))

    def _log_terms(self, losses: dict[str, Tensor]) -> None:
        """Log the prior, the size of each weighted term's gradient, and how far the state and action terms agree."""
        parameters = list(self._actor.values())
        gradients = {}
        for name, loss in losses.items():
            parts = th.autograd.grad(loss, parameters, retain_graph=True, materialize_grads=True)
            gradients[name] = th.cat([part.flatten() for part in parts])
            self.logger.record(f"sail/{name}_gradient_norm", gradients[name].norm().item())
        if gradients.keys() >= {"state", "action"}:
            cosine = th.cosine_similarity(gradients["state"], gradients["action"], dim=0)
            self.logger.record("sail/gradient_cosine", cosine.item())
        size = th.cat([parameter.detach().flatten() for parameter in self._decayed_parameters()]).norm().item()
        self.logger.record("sail/prior_loss", self.weight_decay * size**2 / 2)
        self.logger.record("sail/prior_gradient_norm", self.weight_decay * size)
        if hasattr(self.policy, "log_std"):
            self.logger.record("train/std", self.policy.log_std.exp().mean().item())

    @th.no_grad()
    def log_ratio(self, observations: np.ndarray | dict[str, np.ndarray]) -> np.ndarray:
        """Estimate ``log(demonstrated density / visited density)``. It is high where the policy fails to go.

        After ``random_steps``, the visited density is mixed with that of random play.

        :param observations: One or many, as ``predict`` takes them.
        :return: One value an observation.
        """
        if not (self._needs_demonstrations and self.encoder.fitted):
            raise ValueError("The ratio is not known until the model has learned from a rollout, with demonstrations.")
        encoded = self.encoder(self.policy.obs_to_tensor(observations)[0])
        return self.ratio_model(EncodedStates(encoded, encoded.new_zeros(len(encoded), dtype=th.bool))).cpu().numpy()

    def _excluded_save_params(self) -> list[str]:
        rebuilt = ["_actor", "_action_units", "_action_term", "_average", "_fitted", "_fitted_to", "_seeds"]
        return [*super()._excluded_save_params(), "demonstrations", *rebuilt]

    def _get_torch_save_params(self) -> tuple[list[str], list[str]]:
        return ["policy", "policy.optimizer", "history", "encoder", "ratio_model", "ratio_model.optimizer"], []
