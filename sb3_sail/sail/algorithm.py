"""State Aware Imitation Learning, on-policy."""

import inspect
import math
import warnings
from typing import Any, TypeVar

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.buffers import RolloutBuffer
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.type_aliases import GymEnv, MaybeCallback, PyTorchObs, Schedule
from stable_baselines3.common.utils import FloatSchedule
from torch import Tensor

from sb3_sail.base import AVERAGE_LAST, PRETRAIN_STEPS, WEIGHT_DECAY
from sb3_sail.common.anchor import WeightAnchor
from sb3_sail.common.arguments import require_choice, require_count, require_range
from sb3_sail.common.observations import CHUNK_SIZE, concatenate, has_images, require_finite, tabulate, take
from sb3_sail.defaults import TRANSITIONS_PER_HEAD_UPDATE, defaults_for
from sb3_sail.demonstrations import Demonstrations
from sb3_sail.heads import HEADS, Head, HeadContext, NeuralHead
from sb3_sail.heads.scores import Scores
from sb3_sail.heads.solvers import Gradient
from sb3_sail.heads.transitions import WINDOW_BATCHES, States, Transitions, Window
from sb3_sail.imitation.cloning import actions_to_tensor
from sb3_sail.imitation.frozen import convolution_parameters
from sb3_sail.imitation.motion import require_frame_stack
from sb3_sail.imitation.random_play import RandomStates
from sb3_sail.imitation.ratio import EncodedStates
from sb3_sail.policies import CONVOLVED, sees_sprites
from sb3_sail.sail.gaussian_loss import GaussianLoss
from sb3_sail.sail.on_policy import OnPolicyImitation
from sb3_sail.sail.policy_loss import PolicyLoss
from sb3_sail.sail.steps import RecentSteps, Steps
from sb3_sail.sail.surrogate import SURROGATES, Surrogate

SelfSAIL = TypeVar("SelfSAIL", bound="SAIL")

TRANSITIONS_PER_RATIO_UPDATE = 128


class SAIL(OnPolicyImitation):
    """State Aware Imitation Learning (Schroecker and Isbell, NeurIPS 2017), in the place of PPO.

    It clones the demonstrations, then makes both their actions and their states likely under the policy.

    :param policy: ``"MlpPolicy"``, ``"CnnPolicy"``, ``"MultiInputPolicy"`` or an ``ActorCriticPolicy`` class
    :param env: An environment id, an ``Env`` or a ``VecEnv``
    :param learning_rate: The policy's, or a function of the progress remaining (from 1 to 0).
        By default it falls from 0.001, or from 0.0005 after cloning discrete actions if there is no reward
    :param n_steps: Steps for each environment in a batch. By default, about 2,048 transitions in all,
        or 1,024 if the demonstrations hold no actions
    :param batch_size: Minibatch size
    :param n_epochs: Passes after each batch, over as many steps as it has
    :param gamma: Discount of the backward recursion. Below 1, terminal states are absorbing.
        By default 0.99 if Box actions are demonstrated or after cloning on ``SpriteFeatures``, and otherwise 0.98
    :param gae_lambda: Trace decay of backward TD
    :param clip_range: How far one batch may move the policy, or a function of the progress remaining. It is PPO's
        clipping of the likelihood ratio, or under least squares a multiplier of the step
    :param clip_range_vf: Has no effect: there is no value function
    :param normalize_advantage: Whether to scale the state and reward terms to unit size
    :param ent_coef: Weight of the policy's entropy. By default 0, or 0.05 after cloning discrete actions
        if there is no reward, or then 0.02 on ``SpriteFeatures``
    :param vf_coef: Has no effect: there is no value function
    :param max_grad_norm: The policy's gradient is clipped to this norm
    :param use_sde: Whether to explore with gSDE
    :param sde_sample_freq: Steps between gSDE's noise matrices. At -1, one a rollout
    :param rollout_buffer_class: By default, SB3's for the observation space
    :param rollout_buffer_kwargs: Arguments for the rollout buffer
    :param target_kl: Ends a batch's epochs once the policy has moved 1.5 times this far
    :param stats_window_size: Episodes over which returns and lengths are averaged in the log
    :param tensorboard_log: Folder for TensorBoard's events
    :param policy_kwargs: Arguments for the policy. After cloning discrete actions with no reward,
        ``activation_fn`` is by default ``Tanh``, or then ``ReLU`` on ``SpriteFeatures``
    :param verbose: 0 for no output, 1 for information, 2 for debugging
    :param seed: Seed of the random generators
    :param device: ``"cpu"``, ``"cuda"``, or ``"auto"`` for a GPU where there is one
    :param _init_setup_model: Whether to build the networks now
    :param demonstrations: A ``Demonstrations``, or anything that ``Demonstrations.load`` takes
    :param head: ``"mlp"``, ``"linear"`` or a ``Head`` class
    :param head_kwargs: Arguments for the head
    :param action_coef: Weight of the demonstrated actions' log-likelihood
    :param state_coef: Weight of the demonstrated states' log-likelihood
    :param reward_coef: Weight of the environment's reward. By default 0 with demonstrations, and 1 without
    :param weight_decay: Weight of the prior, half the squared norm of the policy's weights
    :param pretrain_steps: Cloning updates before the first rollout. At 0 the policy and its inputs stay as given
    :param noise_scale: Multiplies the noise of Box actions, or a function of the progress remaining that does.
        By default 1, or 3 if the demonstrations hold no actions
    :param average_last: ``learn`` ends on the mean of the weights over this last share of it. At 0, on the last ones
    :param surrogate: ``"least-squares"``, a natural-gradient step on the last eight batches, or PPO's ``"clipped"``
        loss on the newest. By default the first if Box actions are demonstrated or after cloning on ``SpriteFeatures``,
        and otherwise the second
    :param anchor_decay: As AdamW's weight decay, but towards the weights with which ``learn`` began, after any cloning.
        By default 0, or 15 after cloning discrete actions if there is no reward, except on ``SpriteFeatures``
    :param ratio_input: What demonstrated and visited states are told apart by: their ``"features"``, or for a stack of
        grey frames its ``"motion"``, which leaves out what stands still, such as a score
    :param freeze_convolutions: Whether only cloning trains ``SmallCNN``'s convolutions. Epochs then cost far less
    :param random_steps: Steps of random actions to begin with, in whole batches and at most a tenth of the run.
        The policy then avoids the states that they reach more often than the demonstrator does, and can outdo it.
        By default 0, or 16,384 after cloning on ``SpriteFeatures``
    """

    action_space_types = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)

    def __init__(
        self,
        policy: str | type[ActorCriticPolicy],
        env: GymEnv | str,
        learning_rate: float | Schedule | None = None,
        n_steps: int | None = None,
        batch_size: int = 256,
        n_epochs: int = 8,
        gamma: float | None = None,
        gae_lambda: float = 0.7,
        clip_range: float | Schedule = 0.2,
        clip_range_vf: float | Schedule | None = None,
        normalize_advantage: bool = True,
        ent_coef: float | None = None,
        vf_coef: float | None = None,
        max_grad_norm: float = 10.0,
        use_sde: bool = False,
        sde_sample_freq: int = -1,
        rollout_buffer_class: type[RolloutBuffer] | None = None,
        rollout_buffer_kwargs: dict[str, Any] | None = None,
        target_kl: float | None = None,
        stats_window_size: int = 100,
        tensorboard_log: str | None = None,
        policy_kwargs: dict[str, Any] | None = None,
        verbose: int = 0,
        seed: int | None = None,
        device: th.device | str = "auto",
        _init_setup_model: bool = True,
        *,
        demonstrations: Any = None,
        head: str | type[Head] = "mlp",
        head_kwargs: dict[str, Any] | None = None,
        action_coef: float = 0.15,
        state_coef: float = 1.0,
        reward_coef: float | None = None,
        weight_decay: float = WEIGHT_DECAY,
        pretrain_steps: int = PRETRAIN_STEPS,
        noise_scale: float | Schedule | None = None,
        average_last: float = AVERAGE_LAST,
        surrogate: str | None = None,
        anchor_decay: float | None = None,
        ratio_input: str = "features",
        freeze_convolutions: bool = False,
        random_steps: int | None = None,
    ) -> None:
        demonstrations = None if demonstrations is None else Demonstrations.load(demonstrations)
        OnPolicyAlgorithm.__init__(
            self,
            policy,
            env,
            learning_rate=learning_rate,  # type: ignore[arg-type]
            n_steps=n_steps,  # type: ignore[arg-type]
            gamma=gamma,  # type: ignore[arg-type]
            gae_lambda=gae_lambda,
            ent_coef=ent_coef,  # type: ignore[arg-type]
            vf_coef=0.0,
            max_grad_norm=max_grad_norm,
            use_sde=use_sde,
            sde_sample_freq=sde_sample_freq,
            rollout_buffer_class=rollout_buffer_class,
            rollout_buffer_kwargs=rollout_buffer_kwargs,
            stats_window_size=stats_window_size,
            tensorboard_log=tensorboard_log,
            policy_kwargs=policy_kwargs,
            verbose=verbose,
            seed=seed,
            device=device,
            _init_setup_model=False,
        )
        if unused := [name for name, v in (("vf_coef", vf_coef), ("clip_range_vf", clip_range_vf)) if v is not None]:
            warnings.warn(f"SAIL has no value function, so setting {' or '.join(unused)} has no effect.", stacklevel=2)
        action_space = getattr(self, "action_space", None)
        extractor = self.policy_kwargs.get("features_extractor_class")
        defaults = defaults_for(demonstrations, action_space, pretrain_steps, bool(reward_coef), extractor)
        self.learning_rate = defaults.learning_rate if learning_rate is None else learning_rate
        self.gamma = defaults.gamma if gamma is None else gamma
        self.ent_coef = defaults.ent_coef if ent_coef is None else ent_coef
        if defaults.activation_fn is not None and self.policy_class in self.policy_aliases.values():
            self.policy_kwargs = {"activation_fn": defaults.activation_fn} | self.policy_kwargs
        self._set_objective(
            demonstrations,
            action_coef,
            state_coef,
            reward_coef,
            weight_decay,
            pretrain_steps,
            defaults.noise_scale if noise_scale is None else noise_scale,
            average_last,
        )
        self.batch_size = batch_size
        self.n_epochs = n_epochs
        self.clip_range = clip_range
        self.normalize_advantage = normalize_advantage
        self.target_kl = target_kl
        self.surrogate = defaults.surrogate if surrogate is None else surrogate
        self.anchor_decay = defaults.anchor_decay if anchor_decay is None else anchor_decay
        self.ratio_settings = dict(defaults.ratio_settings)
        self.ratio_input = ratio_input
        self.freeze_convolutions = freeze_convolutions
        self.random_steps = defaults.random_steps if random_steps is None else random_steps
        self.head_type = head
        self.head_kwargs = head_kwargs or {}
        self._neural_head_kwargs: dict[str, Any] = dict(defaults.neural_head_kwargs)
        self._transitions_per_batch = defaults.transitions_per_batch
        self._transitions_per_head_update = defaults.transitions_per_head_update
        self._default_n_steps: int | None = None
        if _init_setup_model:
            self._setup_model()

    def _check_arguments(self) -> None:
        super()._check_arguments()
        if self.n_steps is not None:
            require_count("n_steps", self.n_steps)
        require_count("n_epochs", self.n_epochs)
        require_count("random_steps", self.random_steps, 0)
        require_range("gae_lambda", self.gae_lambda, 0, 1)
        if not callable(self.clip_range):
            require_range("clip_range", self.clip_range, 0)
        if self.target_kl is not None:
            require_range("target_kl", self.target_kl, 0, exclusive=True)
        require_range("anchor_decay", self.anchor_decay, 0)
        require_choice("surrogate", self.surrogate, SURROGATES)
        require_choice("ratio_input", self.ratio_input, ("features", "motion"))
        if self.ratio_input == "motion":
            require_frame_stack(self.observation_space)
        if not (isinstance(self.head_type, type) and issubclass(self.head_type, Head)):
            require_choice("head", self.head_type, HEADS)
        try:
            inspect.signature(self._head_class).bind(None, **self.head_kwargs)
        except TypeError as error:
            raise ValueError(f"`head_kwargs` do not suit {self._head_class.__name__}: {error}.") from None

    @property
    def _head_class(self) -> type[Head]:
        return HEADS[self.head_type] if isinstance(self.head_type, str) else self.head_type

    def _setup_model(self) -> None:
        # Also after `load`, which may bring another number of environments.
        if self.env is not None and self.n_steps == self._default_n_steps:
            self.n_steps = self._default_n_steps = math.ceil(self._transitions_per_batch / self.n_envs)
        super()._setup_model()
        self.clip_range = FloatSchedule(self.clip_range)
        frozen = convolution_parameters(self.policy) if self.freeze_convolutions else set()
        self._learning = {name: parameter for name, parameter in self._actor.items() if parameter not in frozen}
        n_parameters = sum(parameter.numel() for parameter in self._learning.values())
        context = HeadContext(self.observation_space, self.encoder.n_features, n_parameters, self.device)
        default_kwargs = self._neural_head_kwargs if self._head_class is NeuralHead else {}
        self.head = self._head_class(context, **default_kwargs | self.head_kwargs).to(self.device)
        self._window = Window()
        self._random_states = RandomStates(self.encoder.n_ratio_inputs, self.device)
        # Old images would take much memory, and a pass through the CNN each.
        keeps_images = has_images(self.observation_space) and not sees_sprites(self.policy)
        reuses_batches = SURROGATES[self.surrogate].reuses_batches and not keeps_images
        self._recent_steps = RecentSteps(WINDOW_BATCHES if reuses_batches else 1)
        self._is_solved = False

    def learn(
        self: SelfSAIL,
        total_timesteps: int,
        callback: MaybeCallback = None,
        log_interval: int = 1,
        tb_log_name: str = "SAIL",
        reset_num_timesteps: bool = True,
        progress_bar: bool = False,
    ) -> SelfSAIL:
        """Clone, on the first call only, then learn from the environment. ``learn(0)`` clones and stops."""
        with self._own_random_stream():
            return super().learn(
                total_timesteps, callback, log_interval, tb_log_name, reset_num_timesteps, progress_bar
            )

    def _setup_learn(self, *args: Any, **kwargs: Any) -> tuple[int, BaseCallback]:
        setup = super()._setup_learn(*args, **kwargs)
        self._anchor = WeightAnchor(self._decayed_parameters())
        self._encoded_images: States | None = None
        self._epoch_action_term = self._action_term_for(self._convolves_once)
        return setup

    def train(self) -> None:
        """One iteration on the rollout just collected."""
        if self._is_random_batch:
            self._keep_random_states()
        else:
            self._improve()
        self._scale_noise()
        self._average_weights()

    def _keep_random_states(self) -> None:
        rollout = self._episode_ends.read(self.rollout_buffer, self._last_obs)
        self._fit_encoder(rollout.observations)
        reached = rollout.after.flatten()
        self._random_states.add(EncodedStates(self.encoder(rollout.observations)[reached], rollout.terminal[reached]))

    def _improve(self) -> None:
        scores, batch = self._read_rollout()
        window = self._window.add(batch)
        shown = self._update_ratio(window, batch)
        self._update_head(window, scores)
        steps = self._recent_steps.add(scores)
        self._ascend(steps, self._read_out(shown, steps))

    def _read_rollout(self) -> tuple[Scores, Transitions]:
        buffer = self.rollout_buffer
        rollout = self._episode_ends.read(buffer, self._last_obs)
        observations = take(rollout.observations, slice(rollout.before.numel()))
        scores = Scores(
            self.policy,
            list(self._learning.values()),
            concatenate(*self._convolved) if self._convolves_once else observations,
            actions_to_tensor(buffer.actions, self.policy),
            buffer.to_torch(buffer.log_probs).flatten(),
        )
        rewards = buffer.rewards if self.reward_coef else np.zeros_like(buffer.rewards)
        require_finite(rewards, "reward", self.num_timesteps)
        self._fit_encoder(rollout.observations)
        encoded = None
        if self.encoder.is_policys_own:  # Then the steps' features are known already.
            rest = self.policy.convolve(take(rollout.observations, slice(len(scores), None)))  # type: ignore[operator]
            encoded = concatenate(scores.observations, rest)[CONVOLVED]  # type: ignore[index]
        states = self._states(rollout.observations, rollout.terminal, encoded)
        projected = scores.projections().unflatten(0, rollout.before.shape)
        return scores, Transitions(states, *rollout[2:], buffer.to_torch(rewards), projected)

    def _states(
        self, observations: PyTorchObs, terminal: Tensor | None = None, encoded: Tensor | None = None
    ) -> States:
        encoded = self.encoder(observations) if encoded is None else encoded
        if terminal is None:
            terminal = encoded.new_zeros(len(encoded), dtype=th.bool)
        return States(encoded, self.head.embed(observations, encoded), terminal, encoded.new_ones(len(encoded)))

    def _with_ratio(self, states: States) -> States:
        if self._needs_demonstrations:
            states.ratio.copy_(self.ratio_model.ratio(states.for_ratio()))
        return states

    def _update_ratio(self, window: Transitions, batch: Transitions) -> States | None:
        """Teach the ratio model, put its estimates in the window, and return the demonstrated states."""
        if self._fitted is None:
            return None
        shown = self._shown_states(self._fitted.n_steps)
        visited, random = window.visited, self._random_states.read() if self.random_steps else None
        for _ in range(math.ceil(batch.after.numel() / TRANSITIONS_PER_RATIO_UPDATE)):
            self.ratio_model.update(visited, shown.for_ratio(), random)
        self._log_closeness(batch.visited, shown.for_ratio())
        self._with_ratio(window.states)
        return self._with_ratio(shown)

    def _shown_states(self, n_steps: int) -> States:
        if not has_images(self.observation_space):
            return self._states(*self._demonstrated_states())
        if self._encoded_images is None:  # The encoder is fixed, so each passes through it once.
            columns = tabulate(lambda rows: self._states(*self._demonstrated_states(rows)), n_steps)
            self._encoded_images = States(*columns)
        return self._encoded_images.take(th.as_tensor(self._demonstrated_rows(), device=self.device))

    def _update_head(self, window: Transitions, scores: Scores) -> None:
        # Only the default head gets the settings that make up for fewer updates.
        pace = self._transitions_per_head_update if self._head_class is NeuralHead else TRANSITIONS_PER_HEAD_UPDATE
        n_updates = math.ceil(len(scores) / pace)
        self.head.learn_features(window, n_updates, self.gamma, self.gae_lambda)
        self.logger.record("sail/td_error", self.head.solve(window, scores, self.gamma, self.gae_lambda))
        self._is_solved = True

    def _read_out(self, shown: States | None, steps: Steps) -> dict[str, Gradient]:
        """Return the state and reward terms' gradients, each times its weight."""
        terms = {}
        if shown is not None and self.state_coef:
            terms["state"] = self._rescale(self.head.state_gradient(shown), steps.importance, self.state_coef, "state")
        if self.reward_coef:
            terms["reward"] = self._rescale(self.head.reward_gradient(), steps.importance, self.reward_coef, "reward")
        return terms

    def _rescale(self, gradient: Gradient, importance: Tensor, coef: float, name: str) -> Gradient:
        if gradient.vector is not None:
            values, size = gradient.vector, gradient.vector.norm()
        else:
            assert gradient.weights is not None
            values = self.head.without_baseline(gradient.weights, len(importance))
            values = values - (importance * values).mean()
            size = values.square().mean().sqrt()
        self.logger.record(f"sail/{name}_signal", size.item())
        values = coef * (values / size.clamp_min(1e-8) if self.normalize_advantage else values)
        return Gradient(weights=values) if gradient.vector is None else Gradient(vector=values)

    def _ascend(self, steps: Steps, gradients: dict[str, Gradient]) -> None:
        clip_range = self.clip_range(self._current_progress_remaining)  # type: ignore[operator]
        objective = SURROGATES[self.surrogate](steps, gradients, list(self._learning.values()), clip_range)
        self._update_learning_rate(self.policy.optimizer)
        loss = self._policy_loss(objective)
        terms = loss.terms(self._draw_rows(steps)[:CHUNK_SIZE])
        self._log_terms({name: terms[name] for name in ("state", "action", "reward") if name in terms})

        self.policy.set_training_mode(True)
        self.policy.optimizer.zero_grad()
        for _ in range(self.n_epochs):
            self._n_updates += 1
            if not self._run_epoch(loss):
                break
        self.policy.set_training_mode(False)
        self.logger.record("train/clip_range", clip_range)
        self.logger.record("train/n_updates", self._n_updates, exclude="tensorboard")
        for name, value in loss.figures().items():
            self.logger.record(name, value.item())

    def _policy_loss(self, objective: Surrogate) -> PolicyLoss:
        action_term = self._epoch_action_term if self.action_coef else None
        parts = (self.policy, objective, action_term, self.action_coef, self._regularizers)
        if self.target_kl is None and GaussianLoss.suits(self.policy, objective):
            return GaussianLoss(*parts, ent_coef=self.ent_coef, bounds_coef=self.bounds_coef)
        return PolicyLoss(*parts)

    def _draw_rows(self, steps: Steps) -> Tensor:
        return th.randperm(len(steps.actions), device=self.device)[: self.n_steps * self.n_envs]

    def _run_epoch(self, loss: PolicyLoss) -> bool:
        """Pass over as many steps as a batch has, and return whether the policy is still within ``target_kl``."""
        optimizer = self.policy.optimizer
        for rows in self._draw_rows(loss.objective.steps).split(self.batch_size):
            loss.backward(rows)
            if self.target_kl is not None and loss.history["train/approx_kl"][-1] > 1.5 * self.target_kl:
                return False
            self._descend(optimizer)
            self._anchor.pull(self.anchor_decay * optimizer.param_groups[0]["lr"])
        return True

    def state_distribution_gradient(self, observations: np.ndarray | dict[str, np.ndarray]) -> dict[str, Tensor]:
        """Return the head's estimate of the gradient of the log state distribution.

        :param observations: One or many, as ``predict`` takes them.
        :return: For each parameter that actions depend on, unless frozen, a tensor of shape ``(n, *parameter.shape)``.
        """
        if not self._is_solved:
            raise ValueError("The head is solved on recent experience, so it needs one rollout first: call `learn`.")
        self.policy.set_training_mode(False)
        flat = self.head.gradient_at(self._with_ratio(self._states(self.policy.obs_to_tensor(observations)[0])))
        parts = flat.split([parameter.numel() for parameter in self._learning.values()], 1)
        return {name: part.unflatten(1, p.shape) for (name, p), part in zip(self._learning.items(), parts, strict=True)}

    def _excluded_save_params(self) -> list[str]:
        rebuilt = ["_anchor", "_learning", "_window", "_recent_steps", "_is_solved"]
        cached = ["_encoded_images", "_epoch_action_term"]
        return [*super()._excluded_save_params(), *rebuilt, *cached]

    def _get_torch_save_params(self) -> tuple[list[str], list[str]]:
        names, tensors = super()._get_torch_save_params()
        return [*names, "head", *(["head.optimizer"] if hasattr(self.head, "optimizer") else [])], tensors
