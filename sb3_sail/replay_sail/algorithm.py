"""State Aware Imitation Learning from a replay buffer."""

import io
import pathlib
import warnings
from types import SimpleNamespace
from typing import Any, TypeVar

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.buffers import DictReplayBuffer, ReplayBuffer
from stable_baselines3.common.distributions import Distribution
from stable_baselines3.common.noise import ActionNoise
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.preprocessing import get_action_dim
from stable_baselines3.common.type_aliases import GymEnv, MaybeCallback, Schedule
from stable_baselines3.common.vec_env import VecNormalize
from stable_baselines3.her import HerReplayBuffer
from torch import Tensor

from sb3_sail.backward_td import absorbing_mass
from sb3_sail.base import ImitationAlgorithm
from sb3_sail.common.arguments import require_count, require_range
from sb3_sail.common.nested import take
from sb3_sail.common.observations import require_finite, to_tensors
from sb3_sail.common.randomness import seeded_by_torch
from sb3_sail.defaults import DEFAULTS
from sb3_sail.imitation.action_term import ActionUnits, actions_to_tensor, as_drawn, buffer_range, for_environment
from sb3_sail.imitation.ratio import BATCH_SIZE as RATIO_BATCH_SIZE
from sb3_sail.imitation.ratio import EncodedStates
from sb3_sail.policies import action_bounds
from sb3_sail.replay_sail.critic import Critic, n_step_targets
from sb3_sail.replay_sail.sampling import Minibatch, Runs, cut_off_last_step, sample_runs

SelfReplaySAIL = TypeVar("SelfReplaySAIL", bound="ReplaySAIL")

TRANSITIONS_PER_UPDATE = 8
UPDATES_PER_ROUND = 4
UPDATES_PER_POLICY_UPDATE = 2
UPDATES_PER_LOG = 128
# The ratio's denominator is the present policy's distribution, so it learns from the latest steps only.
RATIO_WINDOW = 20_000
# Values of about 10, which Adam reaches quickly and resolves finely.
GAIN_SCALE = 0.3
# The policy is held to its running mean by a spring, so only what the critic goes on saying moves it far.
STIFFNESS = 5.0
TERMS = ("state", "reward")


class ReplaySAIL(ImitationAlgorithm, OffPolicyAlgorithm):
    """SAIL's gradient in forward order, from a replay buffer, in the place of SAC, TD3 or DQN.

    It needs about a third of the environment steps that :class:`SAIL` does, and computes more for each.
    The arguments that are not listed here are :class:`SAIL`'s.

    :param buffer_size: Transitions that the replay buffer holds
    :param learning_starts: Steps to collect, with the cloned policy, before the first update
    :param tau: How far the target critic follows the critic at each update
    :param gamma: Discount, below 1
    :param train_freq: Update after this many steps, or a tuple such as ``(2, "episode")``
    :param gradient_steps: Updates after each rollout. By default one for every eight transitions, and at -1 one each
    :param action_noise: Noise for Box actions, on top of the policy's own
    :param replay_buffer_class: By default, SB3's for the observation space
    :param replay_buffer_kwargs: Arguments for the replay buffer
    :param optimize_memory_usage: Store each observation once, as in SB3. An episode's last one is then lost
    :param n_steps: Steps in each TD target
    :param critic_warm_up: Updates of the critic alone at the start. An untrained critic's slope would undo the cloning
    """

    action_space_types = (spaces.Box, spaces.Discrete)
    # Beyond the bounds the critic's slope goes on pushing, where SAIL's scores cancel.
    bounds_coef = 20.0
    stores_features = False  # SB3's replay buffers hold observations.

    critic_warm_up: int

    def __init__(
        self,
        policy: str | type[ActorCriticPolicy],
        env: GymEnv | str,
        learning_rate: float | Schedule | None = None,
        buffer_size: int = 1_000_000,
        learning_starts: int | None = None,
        batch_size: int | None = None,
        tau: float | None = None,
        gamma: float | None = None,
        train_freq: int | tuple[int, str] = 1,
        gradient_steps: int | None = None,
        action_noise: ActionNoise | None = None,
        replay_buffer_class: type[ReplayBuffer] | None = None,
        replay_buffer_kwargs: dict[str, Any] | None = None,
        optimize_memory_usage: bool = False,
        n_steps: int | None = None,
        *,
        ent_coef: float | None = None,
        max_grad_norm: float | None = None,
        use_sde: bool = False,
        sde_sample_freq: int = -1,
        stats_window_size: int = 100,
        tensorboard_log: str | None = None,
        policy_kwargs: dict[str, Any] | None = None,
        verbose: int = 0,
        seed: int | None = None,
        device: th.device | str = "auto",
        _init_setup_model: bool = True,
        demonstrations: Any = None,
        action_coef: float | None = None,
        state_coef: float | None = None,
        reward_coef: float | None = None,
        weight_decay: float | None = None,
        pretrain_steps: int | None = None,
        noise_scale: float | Schedule | None = None,
        average_last: float | None = None,
        ratio_kwargs: dict[str, Any] | None = None,
        keep_best: bool | None = None,
        sparsity: float | None = None,
        check_fit: bool | None = None,
        critic_warm_up: int | None = None,
    ) -> None:
        given = dict(locals())
        OffPolicyAlgorithm.__init__(
            self,
            policy,
            env,
            learning_rate,  # type: ignore[arg-type]
            buffer_size,
            train_freq=train_freq,
            gradient_steps=gradient_steps,  # type: ignore[arg-type]
            action_noise=action_noise,
            replay_buffer_class=replay_buffer_class,
            replay_buffer_kwargs=replay_buffer_kwargs,
            optimize_memory_usage=optimize_memory_usage,
            policy_kwargs=policy_kwargs,
            stats_window_size=stats_window_size,
            tensorboard_log=tensorboard_log,
            verbose=verbose,
            device=device,
            support_multi_env=True,
            seed=seed,
            use_sde=use_sde,
            sde_sample_freq=sde_sample_freq,
            sde_support=False,  # It would write `use_sde` into `policy_kwargs`, which PPO then could not take.
        )
        self._take_arguments(DEFAULTS["ReplaySAIL"]["always"], given)
        self._unused_transitions = 0
        if _init_setup_model:
            self._setup_model()

    def _check_arguments(self) -> None:
        super()._check_arguments()
        if self.gamma == 1:
            raise ValueError("`gamma` must be below 1 for ReplaySAIL, whose values would not be finite. SAIL takes 1.")
        require_range("tau", self.tau, 0, 1, exclusive=True)
        require_range("learning_starts", self.learning_starts, 0)
        if self.gradient_steps is not None:
            require_count("gradient_steps", self.gradient_steps, -1)
        if issubclass(self.replay_buffer_class or ReplayBuffer, HerReplayBuffer):
            raise ValueError(
                "`replay_buffer_class` cannot be HerReplayBuffer, which relabels the environment's rewards: "
                "ReplaySAIL learns from the ratio, on runs of consecutive steps."
            )
        if self.ent_coef and isinstance(self.action_space, spaces.Box):
            # The critic sees only the mean action, so nothing would hold the noise back.
            warnings.warn("With Box actions, ReplaySAIL's `ent_coef` has no effect. Use `noise_scale`.", stacklevel=5)
            self.ent_coef = 0.0
        require_count("critic_warm_up", self.critic_warm_up, 0)
        require_count("buffer_size", self.buffer_size)
        require_count("n_steps", self.n_steps)

    def _setup_policy(self) -> None:
        """As SB3 does, but with a plain buffer whatever `n_steps` is, and an actor-critic policy."""
        self._setup_lr_schedule()
        self.set_random_seed(self.seed)
        self._convert_train_freq()
        if self.replay_buffer_class is None:
            is_dict = isinstance(self.observation_space, spaces.Dict)
            self.replay_buffer_class = DictReplayBuffer if is_dict else ReplayBuffer
        if self.replay_buffer is None:
            # SB3 refuses to do both. `_store_transition` marks the time limits itself.
            saving = {"handle_timeout_termination": False} if self.optimize_memory_usage else {}
            self.replay_buffer = self.replay_buffer_class(
                self.buffer_size,
                self.observation_space,
                self.action_space,
                device=self.device,
                n_envs=self.n_envs,
                optimize_memory_usage=self.optimize_memory_usage,
                **saving | self.replay_buffer_kwargs,
            )
        if isinstance(self.action_space, spaces.Box):
            self._buffer_range = buffer_range(self.action_space)
            # SB3 gives them the space's type, but scaled integers are fractions.
            self._buffer.actions = self._buffer.actions.astype(np.float32, copy=False)
        self.policy = self.policy_class(  # type: ignore[assignment]
            self.observation_space, self.action_space, self.lr_schedule, use_sde=self.use_sde, **self.policy_kwargs
        ).to(self.device)

    def _setup_model(self) -> None:
        super()._setup_model()
        # What SB3's off-policy loop asks of an actor under gSDE.
        self.actor = SimpleNamespace(reset_noise=self.learner.reset_noise, get_std=lambda: self.learner.log_std.exp())  # type: ignore[assignment]
        discrete = isinstance(self.action_space, spaces.Discrete)
        n_actions = self.policy.action_net.out_features if discrete else get_action_dim(self.action_space)
        self.critic = Critic(self.comparison.encoder.n_features, n_actions, len(TERMS), discrete).to(self.device)  # type: ignore[arg-type]
        self._demonstrated: EncodedStates | None = None
        self._minibatches: list[Minibatch] = []

    def learn(
        self: SelfReplaySAIL,
        total_timesteps: int,
        callback: MaybeCallback = None,
        log_interval: int = 4,
        tb_log_name: str = "ReplaySAIL",
        reset_num_timesteps: bool = True,
        progress_bar: bool = False,
    ) -> SelfReplaySAIL:
        """Clone, on the first call only, then learn from the environment. ``learn(0)`` clones and stops."""
        if reset_num_timesteps or self._last_obs is None:
            cut_off_last_step(self._buffer)
            self._demonstrated, self._minibatches = None, []
        with self._learning():
            total_timesteps, callback = self._setup_learn(
                total_timesteps, callback, reset_num_timesteps, tb_log_name, progress_bar
            )
            self._action_units = ActionUnits(self.learner) if isinstance(self.action_space, spaces.Box) else None
            callback.on_training_start(locals(), globals())
            while self.num_timesteps < total_timesteps:
                arguments: Any = (self.env, callback, self.train_freq, self._buffer, self.action_noise)
                rollout = self.collect_rollouts(*arguments, log_interval=log_interval)  # type: ignore[misc]
                if not rollout.continue_training:
                    break
                self.train(self._count_updates(rollout.episode_timesteps), self.batch_size)
            callback.on_training_end()
        return self

    def _count_updates(self, n_transitions: int) -> int:
        # `load` leaves the buffer empty, and a few steps, drawn over and over, would mislead every network.
        is_filling = (
            self._buffer.size() * self.n_envs < min(self.learning_starts, self.batch_size) and not self._buffer.full
        )
        if self.clock.steps <= self.learning_starts or is_filling:
            return 0
        if self.gradient_steps is not None:
            return self.gradient_steps if self.gradient_steps >= 0 else n_transitions
        counted = self._unused_transitions + round(n_transitions * self.clock.step_weight)
        n_updates, self._unused_transitions = divmod(counted, TRANSITIONS_PER_UPDATE)
        return n_updates

    def load_replay_buffer(self, path: str | pathlib.Path | io.BufferedIOBase, truncate_last_traj: bool = True) -> None:
        """Load what ``save_replay_buffer`` wrote. As in SB3 it is a pickle, so load only files that you trust.

        :param truncate_last_traj: Whether the environment goes on from elsewhere than the buffer's last step.
        """
        super().load_replay_buffer(path, truncate_last_traj)
        if truncate_last_traj:
            cut_off_last_step(self._buffer)

    @property
    def _buffer(self) -> ReplayBuffer:
        assert self.replay_buffer is not None
        return self.replay_buffer

    @property
    def _normalizer(self) -> VecNormalize | None:
        """The wrapper whose raw observations the buffer holds. SB3 can store those only if it comes last."""
        normalizer = self._vec_normalize_env
        return normalizer if normalizer and normalizer.observation_space == self.observation_space else None

    def _sample_action(
        self, learning_starts: int, action_noise: ActionNoise | None = None, n_envs: int = 1
    ) -> tuple[np.ndarray, np.ndarray]:
        require_finite(self._last_obs, "observation", self.num_timesteps)
        # No warm-up with uniform actions: the cloned policy finds far better states.
        observations = to_tensors(self._last_obs, self.observation_space, self.device)
        with th.no_grad():
            drawn = self.learner.get_distribution(observations).sample()
        drawn = self.guard.act(observations, self._begins, drawn)
        actions = for_environment(drawn, self.policy)
        if self._action_units is None:
            self._actions = actions
            return actions, actions
        if action_noise is not None:
            noise = actions_to_tensor(np.broadcast_to(seeded_by_torch(action_noise), actions.shape), self.policy)
            noise[self.guard.evaluating] = 0
            # The noise is a share of the range that the policy uses, which may be far less than the bounds allow.
            drawn = drawn.clamp(*action_bounds(self.policy)) + noise * self._action_units.half_range
            actions = for_environment(drawn, self.policy)
        self._actions, (center, half_range) = actions, self._buffer_range
        return actions, (actions - center) / np.where(half_range > 0, half_range, 1)

    def _store_transition(
        self,
        replay_buffer: ReplayBuffer,
        buffer_action: np.ndarray,
        new_obs: np.ndarray | dict[str, np.ndarray],
        reward: np.ndarray,
        dones: np.ndarray,
        infos: list[dict[str, Any]],
    ) -> None:
        require_finite(new_obs, "observation", self.num_timesteps)
        self._observe(self._actions, new_obs, reward, dones, infos)
        wrapper, self._vec_normalize_env = self._vec_normalize_env, self._normalizer
        super()._store_transition(replay_buffer, buffer_action, new_obs, reward, dones, infos)
        self._vec_normalize_env = wrapper
        if self.optimize_memory_usage:
            replay_buffer.timeouts[replay_buffer.pos - 1] = [info.get("TimeLimit.truncated", False) for info in infos]

    def train(self, gradient_steps: int, batch_size: int) -> None:
        """Update the ratio, the critic and the policy, each at its own pace."""
        if not gradient_steps:
            return
        with self._updating():
            for _ in range(gradient_steps):
                self._minibatches = self._minibatches or self._start_round(batch_size)
                batch = self._minibatches.pop()
                self._update_critic(batch)
                since_warm_up = self._n_updates - self.critic_warm_up
                if since_warm_up >= 0 and since_warm_up % UPDATES_PER_POLICY_UPDATE == 0:
                    self._update_policy(batch, logging=since_warm_up % UPDATES_PER_LOG == 0)
                self._n_updates += 1
        self.logger.record("train/n_updates", self._n_updates, exclude="tensorboard")

    def _start_round(self, batch_size: int) -> list[Minibatch]:
        """Update the ratio, then draw the minibatches that use it. Their targets cost far less when made together."""
        runs = sample_runs(self._buffer, UPDATES_PER_ROUND * batch_size, self.n_steps, self._normalizer)
        self.comparison.fit_encoder(runs.reached)
        self._update_ratio(logging=self._n_updates % UPDATES_PER_LOG < UPDATES_PER_ROUND)
        if self._action_units is None:
            actions = actions_to_tensor(runs.actions, self.policy)
        else:
            center, half_range = self._buffer_range
            taken = center + half_range * runs.actions.reshape(-1, *center.shape)
            actions = self._action_units.scale(as_drawn(taken, self.policy))
        whole = (runs.observations, self.comparison.encoder(runs.observations), actions, self._targets(runs))
        parts = (slice(start, start + batch_size) for start in range(0, len(actions), batch_size))
        return [Minibatch(*(take(column, rows) for column in whole)) for rows in parts]

    def _update_ratio(self, logging: bool) -> None:
        if not self._needs_demonstrations:
            return
        if logging or self._demonstrated is None:
            self._demonstrated = self.comparison.states()
        self.comparison.ratio_model.update(self._recent_states(RATIO_BATCH_SIZE), self._demonstrated)
        if logging:
            self.comparison.log_closeness(self.logger, self._recent_states(2048, newest=2048), self._demonstrated)

    def _recent_states(self, n: int, newest: int = RATIO_WINDOW) -> EncodedStates:
        runs = sample_runs(self._buffer, n, 1, self._normalizer, round(newest / self.clock.step_weight))
        return EncodedStates(self.comparison.encoder(runs.reached), runs.terminal[0])

    def _update_critic(self, batch: Minibatch) -> None:
        error = self.critic.update(batch.states, batch.actions, batch.targets, self.tau)
        self.logger.record("sail/td_error", error.sqrt().item())

    @th.no_grad()
    def _targets(self, runs: Runs) -> Tensor:
        reached = self.comparison.encoder(runs.reached)
        gain = reached.new_zeros(*runs.valid.shape, len(TERMS))
        if self._needs_demonstrations:
            # The ratio moves with the policy, so it is computed now and never stored.
            ratio = self.comparison.ratio_model.ratio(EncodedStates(reached, runs.terminal.flatten())).view_as(
                runs.valid
            )
            gain[..., 0] = ratio * absorbing_mass(runs.terminal, self.gamma)
        if self.reward_coef:
            gain[..., 1] = runs.rewards

        batch_size = runs.valid.shape[1]
        last = (runs.valid.sum(0) - 1) * batch_size + th.arange(batch_size, device=self.device)
        distribution = self.learner.get_distribution(take(runs.reached, last))
        if self._action_units is None:
            values = self.critic.action_values(reached[last], target=True)
            value_after = (distribution.distribution.probs[..., None] * values).sum(1)  # type: ignore[union-attr]
        else:
            mean = self._action_units.scale(distribution.mode()).clamp(-1, 1)
            value_after = self.critic(reached[last], (mean + 0.1 * th.randn_like(mean)).clamp(-1, 1), target=True)
        return n_step_targets(GAIN_SCALE * gain, runs.valid, runs.terminal, value_after, self.gamma)

    def _update_policy(self, batch: Minibatch, logging: bool) -> None:
        self.learner.set_training_mode(True)
        self._update_learning_rate(self.policy.optimizer)
        self._scale_noise()
        observations, states, actions, _ = batch
        with th.no_grad():
            settled = self._output(self.versions.average.get_distribution(observations), len(states))

        def return_terms(distribution: Distribution, _: Tensor) -> dict[str, Tensor]:
            output, coefs = self._output(distribution, len(states)), self._return_coefs.items()
            terms = {name: coef * self._value_loss(output, states, TERMS.index(name)) for name, coef in coefs}
            return terms | {"distance": STIFFNESS / 2 * (output - settled).square().sum(1).mean()}

        loss = self._policy_loss()
        terms = loss.terms(observations, actions, return_terms)
        if logging:
            loss.log(self.logger, terms)
        loss.descend(self.policy.optimizer, terms)
        self.learner.set_training_mode(False)

    def _output(self, distribution: Distribution, n: int) -> Tensor:
        """Return the first rows' probabilities, or their Box actions as the critic takes them."""
        if self._action_units is None:
            return distribution.distribution.probs[:n]  # type: ignore[union-attr]
        return self._action_units.scale(distribution.mode()[:n])

    def _value_loss(self, output: Tensor, states: Tensor, term: int) -> Tensor:
        """Return a loss whose gradient ascends one of the critic's values, at unit size."""
        if self._action_units is None:
            with th.no_grad():
                values = self.critic.action_values(states)[..., term]
                slope = values - (output * values).sum(1, keepdim=True)
        else:
            actions = output.detach().clamp(-1, 1).requires_grad_()
            (slope,) = th.autograd.grad(self.critic(states, actions)[:, term].sum(), actions)
        return -(output * slope).sum(1).mean() / slope.square().sum(1).mean().sqrt().clamp_min(1e-8)

    def _excluded_save_params(self) -> list[str]:
        return [
            *super()._excluded_save_params(),
            "actor",
            "_actions",
            "_action_units",
            "_buffer_range",
            "_demonstrated",
            "_minibatches",
        ]

    def _get_torch_save_params(self) -> tuple[list[str], list[str]]:
        names, tensors = super()._get_torch_save_params()
        return [*names, "critic", "critic.optimizer"], tensors
