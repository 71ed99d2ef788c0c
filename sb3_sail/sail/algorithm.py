"""State Aware Imitation Learning, on-policy."""

import inspect
import math
import warnings
from functools import partial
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
from stable_baselines3.common.vec_env import VecEnv
from torch import Tensor

from sb3_sail.base import ImitationAlgorithm
from sb3_sail.common.arguments import require_arguments, require_choice, require_count, require_range
from sb3_sail.common.clock import Clock
from sb3_sail.common.nested import take
from sb3_sail.common.observations import CHUNK_SIZE, concatenate, has_images, require_finite, to_tensors
from sb3_sail.defaults import DEFAULTS, Row, completed
from sb3_sail.demonstrations import Demonstrations
from sb3_sail.heads import HEADS, Head, HeadContext, NeuralHead
from sb3_sail.heads.scores import Scores
from sb3_sail.heads.solvers import Gradient
from sb3_sail.imitation.action_term import actions_to_tensor, as_drawn, for_environment
from sb3_sail.imitation.features import CachedFeatures, has_fixed_features
from sb3_sail.imitation.policy_loss import Named, PolicyLoss
from sb3_sail.imitation.random_play import RandomStates
from sb3_sail.imitation.ratio import EncodedStates
from sb3_sail.sail.estimator import GradientEstimator
from sb3_sail.sail.rollouts import Rollout, StepNotes
from sb3_sail.sail.steps import RecentSteps, Steps
from sb3_sail.sail.surrogate import SURROGATES, Surrogate

SelfSAIL = TypeVar("SelfSAIL", bound="SAIL")


class SAIL(ImitationAlgorithm, OnPolicyAlgorithm):
    """State Aware Imitation Learning (Schroecker and Isbell, NeurIPS 2017), in the place of PPO.

    It clones the demonstrations, then makes both their actions and their states likely under the policy.
    An argument left at ``None`` takes its value from ``sb3_sail.defaults``. Those not listed here are as in PPO.

    :param n_steps: Steps for each environment in a batch. By default ``rollout_size`` over their number, up to 512
    :param n_epochs: Passes after each batch, over as many steps as it has
    :param gamma: Discount of the backward recursion. Below 1, terminal states are absorbing
    :param gae_lambda: Trace decay of backward TD
    :param clip_range: PPO's clipping of the likelihood ratio, or under least squares a multiplier of the step
    :param clip_range_vf: Has no effect: there is no value function
    :param normalize_advantage: Whether to scale the state and reward terms to unit size
    :param vf_coef: Has no effect either
    :param demonstrations: A ``Demonstrations``, or anything that ``Demonstrations.load`` takes
    :param head: ``"mlp"``, ``"linear"`` or a ``Head`` class
    :param head_kwargs: Arguments for the head
    :param ratio_kwargs: Arguments for the ``RatioModel``
    :param action_coef: Weight of the demonstrated actions' log-likelihood
    :param state_coef: Weight of the demonstrated states' log-likelihood
    :param reward_coef: Weight of the environment's reward. By default 0 with demonstrations, and 1 without
    :param weight_decay: Weight of the prior, half the squared norm of the policy's weights
    :param sparsity: Weight of a prior under which the clone uses few of its inputs
    :param pretrain_steps: Cloning updates before the first rollout. At 0 the policy and its inputs stay as given
    :param noise_scale: Multiplies the noise of Box actions from the first update on, or a schedule that does
    :param average_last: The policy is a running mean of the learner's weights, over about this last share of all steps
    :param keep_best: Whether the policy stays the clone while that mean plays no better
    :param check_fit: Whether to refuse demonstrations that do not move as the environment does in its first steps
    :param rollout_size: Transitions in a batch, over all environments, unless ``n_steps`` is given
    :param window_batches: The head and the ratio model learn from this many of the last batches
    :param surrogate: ``"least-squares"``, a natural-gradient step on all those batches, or PPO's ``"clipped"``
        loss on the newest
    :param ratio_input: What demonstrated and visited states are told apart by: the ``"features"`` that an
        ``Extractor`` chooses, ``"all"`` of them, or for a stack of grey frames its ``"motion"``
    :param freeze_convolutions: Whether only cloning trains an ``Extractor``'s first stage. Epochs then cost far less
    :param random_steps: Steps of random actions, in every second batch at the start. The policy then avoids the
        states that they reach more often than the demonstrator does, and can outdo it
    """

    action_space_types = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)

    n_epochs: int
    clip_range: float | Schedule
    rollout_size: int
    window_batches: int
    surrogate: str
    random_steps: int
    head_kwargs: dict[str, Any]

    def __init__(
        self,
        policy: str | type[ActorCriticPolicy],
        env: GymEnv | str,
        learning_rate: float | Schedule | None = None,
        n_steps: int | None = None,
        batch_size: int | None = None,
        n_epochs: int | None = None,
        gamma: float | None = None,
        gae_lambda: float | None = None,
        clip_range: float | Schedule | None = None,
        clip_range_vf: float | Schedule | None = None,
        normalize_advantage: bool = True,
        ent_coef: float | None = None,
        vf_coef: float | None = None,
        max_grad_norm: float | None = None,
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
        action_coef: float | None = None,
        state_coef: float | None = None,
        reward_coef: float | None = None,
        weight_decay: float | None = None,
        pretrain_steps: int | None = None,
        noise_scale: float | Schedule | None = None,
        average_last: float | None = None,
        surrogate: str | None = None,
        ratio_input: str = "features",
        freeze_convolutions: bool = False,
        random_steps: int | None = None,
        ratio_kwargs: dict[str, Any] | None = None,
        rollout_size: int | None = None,
        window_batches: int | None = None,
        keep_best: bool | None = None,
        sparsity: float | None = None,
        check_fit: bool | None = None,
    ) -> None:
        demonstrations = None if demonstrations is None else Demonstrations.load(demonstrations)
        given = dict(locals())
        OnPolicyAlgorithm.__init__(
            self,
            policy,
            env,
            learning_rate=learning_rate,  # type: ignore[arg-type]
            n_steps=n_steps,  # type: ignore[arg-type]
            gamma=gamma,  # type: ignore[arg-type]
            gae_lambda=gae_lambda,  # type: ignore[arg-type]
            ent_coef=ent_coef,  # type: ignore[arg-type]
            vf_coef=0.0,
            max_grad_norm=max_grad_norm,  # type: ignore[arg-type]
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
        _warn_of_unused(vf_coef=vf_coef, clip_range_vf=clip_range_vf)
        self.normalize_advantage, self.target_kl, self.head_type = normalize_advantage, target_kl, head
        self.ratio_input, self.freeze_convolutions = ratio_input, freeze_convolutions
        self._default_n_steps: int | None = None
        self._take_arguments(self._defaults(demonstrations), given)
        if _init_setup_model:
            self._setup_model()

    def _defaults(self, demonstrations: Demonstrations | None) -> Row:
        rows = DEFAULTS["SAIL"]
        if demonstrations is not None and not demonstrations.has_actions:
            situation = "no actions"
        elif isinstance(getattr(self, "action_space", None), spaces.Box):
            situation = "Box actions"
        else:
            situation = "discrete actions"
        defaults = completed(rows["always"], rows[situation])
        head = HEADS.get(self.head_type) if isinstance(self.head_type, str) else self.head_type
        accepted = inspect.signature(head).parameters if isinstance(head, type) and issubclass(head, NeuralHead) else {}
        return defaults | {
            "head_kwargs": {key: value for key, value in defaults["head_kwargs"].items() if key in accepted}
        }

    def _change_arguments(self, changes: Row) -> None:
        if "head" in changes and changes.pop("head") not in (self.head_type, self._head_class):
            raise ValueError(f"`head` cannot change on loading: the stored weights are those of {self.head_type!r}.")
        _warn_of_unused(**{name: changes.pop(name, None) for name in ("vf_coef", "clip_range_vf")})
        if "rollout_size" in changes or "n_steps" in changes:
            self.n_steps = self._default_n_steps = None  # type: ignore[assignment]
        super()._change_arguments(changes)

    def _check_arguments(self) -> None:
        super()._check_arguments()
        if self.n_steps is not None:
            require_count("n_steps", self.n_steps)
        require_count("rollout_size", self.rollout_size)
        require_count("window_batches", self.window_batches)
        require_count("n_epochs", self.n_epochs)
        require_count("random_steps", self.random_steps, 0)
        require_range("gae_lambda", self.gae_lambda, 0, 1)
        if not callable(self.clip_range):
            require_range("clip_range", self.clip_range, 0)
        if self.target_kl is not None:
            require_range("target_kl", self.target_kl, 0, exclusive=True)
        require_choice("surrogate", self.surrogate, SURROGATES)
        require_choice("ratio_input", self.ratio_input, ("features", "all", "motion"))
        if not (isinstance(self.head_type, type) and issubclass(self.head_type, Head)):
            require_choice("head", self.head_type, HEADS)
        require_arguments("head_kwargs", self.head_kwargs, self._head_class)

    @property
    def _head_class(self) -> type[Head]:
        return HEADS[self.head_type] if isinstance(self.head_type, str) else self.head_type

    def _setup_policy(self) -> None:
        # Also after `load`, which may bring another number of environments.
        if self.n_steps == self._default_n_steps:
            self.n_steps = self._default_n_steps = math.ceil(
                self.rollout_size / (self.n_envs * Clock(self.n_envs).step_weight)
            )
        super()._setup_policy()
        if isinstance(self.action_space, spaces.Box):  # Drawn actions are fractions, also for an integer Box.
            self.rollout_buffer.action_space = spaces.Box(-np.inf, np.inf, self.action_space.shape)

    def _setup_model(self) -> None:
        super()._setup_model()
        self.clip_range = FloatSchedule(self.clip_range)
        frozen = self._features.frozen
        self._trained = {name: parameter for name, parameter in self.versions.actor.items() if parameter not in frozen}
        n_parameters, encoder = sum(p.numel() for p in self._trained.values()), self.comparison.encoder
        context = HeadContext(self.observation_space, encoder.n_features, n_parameters, self.device)
        self.head = self._head_class(context, **self.head_kwargs).to(self.device)
        self._estimator = GradientEstimator(self.head, self.comparison, self.window_batches, self.clock)
        self._random_states = RandomStates(encoder.n_ratio_inputs, self.device)
        # Old images would take much memory, and a pass through the CNN each.
        keeps_images = has_images(self.observation_space) and not has_fixed_features(self.policy)
        reuses_batches = SURROGATES[self.surrogate].reuses_batches and not keeps_images
        self._recent_steps = RecentSteps(self.window_batches if reuses_batches else 1)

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
        with self._learning():
            return super().learn(
                total_timesteps, callback, log_interval, tb_log_name, reset_num_timesteps, progress_bar
            )

    def collect_rollouts(
        self, env: VecEnv, callback: BaseCallback, rollout_buffer: RolloutBuffer, n_rollout_steps: int
    ) -> bool:
        """Collect as PPO does, but keep the episodes' last observations, and leave the rewards as they are."""
        self.policy.set_training_mode(False)
        rollout_buffer.reset()
        self._notes = StepNotes(absorbing=self.gamma < 1)
        self._inputs: list[PyTorchObs] = []
        values = th.zeros(env.num_envs, 1, device=self.device)  # The buffer and callbacks expect some.
        if self.use_sde:
            self.learner.reset_noise(env.num_envs)
        callback.on_rollout_start()
        self.versions.take_edits()
        self._is_random_batch = self._is_random_plays_turn()

        for n_steps in range(n_rollout_steps):
            if self.use_sde and self.sde_sample_freq > 0 and n_steps % self.sde_sample_freq == 0:
                self.learner.reset_noise(env.num_envs)
            require_finite(self._last_obs, "observation", self.num_timesteps)
            obs_tensor = to_tensors(self._last_obs, self.observation_space, self.device)
            self._notes.seen.append(obs_tensor)
            drawn, log_probs = self._draw(obs_tensor)
            self._notes.explored.append(~self.guard.evaluating)
            clipped_actions = for_environment(drawn, self.policy)
            actions = drawn.cpu().numpy().reshape(clipped_actions.shape)
            new_obs, rewards, dones, infos = env.step(clipped_actions)
            self.num_timesteps += env.num_envs

            callback.update_locals(locals())
            if not callback.on_step():
                return False

            self._update_info_buffer(infos, dones)
            self._notes.note(n_steps, self._observe(clipped_actions, new_obs, rewards, dones, infos))
            rollout_buffer.add(self._last_obs, actions, rewards, self._last_episode_starts, values, log_probs)  # type: ignore[arg-type]
            self._last_obs, self._last_episode_starts = new_obs, dones  # type: ignore[assignment]

        require_finite(self._last_obs, "observation", self.num_timesteps)
        callback.update_locals(locals())
        callback.on_rollout_end()
        return True

    def _is_random_plays_turn(self) -> bool:
        # It takes turns with the policy, so that a short run still learns.
        has_room = 2 * len(self._random_states) < self.clock.steps
        return has_room and len(self._random_states) < self.random_steps and "state" in self._return_coefs

    @th.no_grad()
    def _draw(self, observations: PyTorchObs) -> tuple[Tensor, Tensor]:
        """Return an action for each environment, and its log-likelihood."""
        self._inputs.append(inputs := self._features(observations))
        if self._is_random_batch:  # No policy learns from these, so they need no likelihood.
            drawn = as_drawn(np.array([self.action_space.sample() for _ in range(self.n_envs)]), self.learner)
            log_probs = th.zeros(self.n_envs, device=self.device)
        else:
            distribution = self._reader.get_distribution(inputs)
            drawn = distribution.sample()
            log_probs = distribution.log_prob(drawn)
        return self.guard.act(inputs, self._begins, drawn), log_probs

    def train(self) -> None:
        """One iteration on the rollout just collected."""
        rollout = self._read_rollout()
        if self._is_random_batch:
            encoded = self.comparison.encoder(rollout.observations)
            self._random_states.add(EncodedStates(encoded, rollout.terminal).take(rollout.after[rollout.explored]))
        elif rollout.explored.any():
            with self._updating():
                self._improve(rollout)
                self._scale_noise()

    def _improve(self, rollout: Rollout) -> None:
        seen = concatenate(*self._inputs) if isinstance(self._features, CachedFeatures) else rollout.observations
        scores = self._scores(seen, rollout.explored.flatten().nonzero()[:, 0])
        self._estimator.add(rollout, self._encode(rollout, seen), scores)
        self._update_ratio()
        self.logger.record("sail/td_error", self._estimator.update_head(self.gamma, self.gae_lambda))
        steps = self._recent_steps.add(scores)
        self._ascend(steps, {term: self._read_out(term, coef, steps) for term, coef in self._return_coefs.items()})

    def _read_rollout(self) -> Rollout:
        rewards = self.rollout_buffer.rewards if self.reward_coef else np.zeros_like(self.rollout_buffer.rewards)
        rollout = self._notes.read(self.rollout_buffer, self._last_obs, rewards)
        self.comparison.fit_encoder(rollout.observations)
        return rollout

    def _scores(self, seen: PyTorchObs, rows: Tensor) -> Scores:
        buffer = self.rollout_buffer
        actions, log_probs = (
            actions_to_tensor(buffer.actions, self.learner),
            buffer.to_torch(buffer.log_probs).flatten(),
        )
        return Scores(self._reader, list(self._trained.values()), take(seen, rows), actions[rows], log_probs[rows])

    def _encode(self, rollout: Rollout, seen: PyTorchObs) -> Tensor:
        if not (self.comparison.encoder.is_policys_own and isinstance(self._features, CachedFeatures)):
            return self.comparison.encoder(rollout.observations)
        # The first stage has run on all but the last observations already.
        rest = self._features(take(rollout.observations, slice(rollout.before.numel(), None)))
        return self._features.finish(concatenate(seen, rest))

    def _update_ratio(self) -> None:
        if self._needs_demonstrations:
            demonstrated = self.comparison.states()
            self._estimator.update_ratio(demonstrated, self._random_states.read() if self.random_steps else None)
            self.comparison.log_closeness(self.logger, self._estimator.batch.visited, demonstrated)

    def _read_out(self, term: str, coef: float, steps: Steps) -> Gradient:
        gradient = self._estimator.read_out(term, steps.importance)
        self.logger.record(f"sail/{term}_signal", gradient.size)
        return gradient.times(coef / max(gradient.size, 1e-8) if self.normalize_advantage else coef)

    def _ascend(self, steps: Steps, gradients: dict[str, Gradient]) -> None:
        clip_range = self._scheduled(self.clip_range)
        surrogate = SURROGATES[self.surrogate](steps, gradients, list(self._trained.values()), clip_range)
        loss = self._policy_loss()
        self._update_learning_rate(self.policy.optimizer)
        self.learner.set_training_mode(True)
        for _ in range(self.n_epochs):
            self._n_updates += 1
            if not self._run_epoch(loss, surrogate):
                break
        self.learner.set_training_mode(False)

        for name, value in surrogate.figures().items():
            self.logger.record(name, value.item())
        terms = _terms(loss, surrogate, self._draw_rows(steps)[:CHUNK_SIZE])
        loss.log(self.logger, terms)
        self.logger.record("train/policy_gradient_loss", sum(terms[name].item() for name in gradients))
        self.logger.record("train/clip_range", clip_range)
        self.logger.record("train/n_updates", self._n_updates, exclude="tensorboard")

    def _draw_rows(self, steps: Steps) -> Tensor:
        return th.randperm(len(steps.actions), device=self.device)[
            : round(self.n_steps * self.n_envs * self.clock.step_weight)
        ]

    def _run_epoch(self, loss: PolicyLoss, surrogate: Surrogate) -> bool:
        """Pass over as many steps as a batch has, and return whether the policy is still within ``target_kl``."""
        optimizer = self.policy.optimizer
        for rows in self._draw_rows(surrogate.steps).split(self.batch_size):
            terms = _terms(loss, surrogate, rows)
            if self.target_kl is not None and surrogate.divergence() > 1.5 * self.target_kl:
                return False
            loss.descend(optimizer, terms)
        return True

    def state_distribution_gradient(self, observations: np.ndarray | dict[str, np.ndarray]) -> dict[str, Tensor]:
        """Return the head's estimate of the gradient of the log state distribution.

        :param observations: One or many, as ``predict`` takes them.
        :return: For each parameter that actions depend on, unless frozen, a tensor of shape ``(n, *parameter.shape)``.
        """
        if not self._estimator.is_solved:
            raise ValueError("The head is solved on recent experience, so it needs one rollout first: call `learn`.")
        flat = self._estimator.gradient_at(self.learner.obs_to_tensor(observations)[0])
        parts = flat.split([parameter.numel() for parameter in self._trained.values()], 1)
        return {name: part.unflatten(1, p.shape) for (name, p), part in zip(self._trained.items(), parts, strict=True)}

    def _excluded_save_params(self) -> list[str]:
        rebuilt = ["_trained", "_estimator", "_recent_steps"]
        return [*super()._excluded_save_params(), *rebuilt, "_inputs", "_notes", "_is_random_batch"]

    def _get_torch_save_params(self) -> tuple[list[str], list[str]]:
        head = ["head", *(["head.optimizer"] if hasattr(self.head, "optimizer") else [])]
        return [*super()._get_torch_save_params()[0], *head], ["_random_states.table"]


def _warn_of_unused(**arguments: Any) -> None:
    if unused := [name for name, value in arguments.items() if value is not None]:
        warnings.warn(f"SAIL has no value function, so setting {' or '.join(unused)} has no effect.", stacklevel=3)


def _terms(loss: PolicyLoss, surrogate: Surrogate, rows: Tensor) -> Named:
    steps = surrogate.steps
    return loss.terms(take(steps.observations, rows), steps.actions[rows], partial(surrogate.terms, rows))
