"""How ``SAIL`` plays: PPO's rollouts without values, after any random play."""

from collections.abc import Callable

import numpy as np
import torch as th
from stable_baselines3.common.buffers import RolloutBuffer
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm
from stable_baselines3.common.type_aliases import PyTorchObs
from stable_baselines3.common.utils import obs_as_tensor
from stable_baselines3.common.vec_env import VecEnv
from torch import Tensor

from sb3_sail.base import ImitationAlgorithm
from sb3_sail.common.observations import require_finite
from sb3_sail.imitation.cloning import as_drawn
from sb3_sail.imitation.random_play import RandomStates
from sb3_sail.policies import sees_sprites
from sb3_sail.sail.plain_actor import PlainActor
from sb3_sail.sail.rollouts import EpisodeEnds

# Random play takes no more of a run than this, so that a short one still learns.
MAX_RANDOM_PLAY = 0.1


class OnPolicyImitation(ImitationAlgorithm, OnPolicyAlgorithm):
    """Collects the rollouts, and leaves ``train`` to a subclass."""

    freeze_convolutions: bool
    random_steps: int
    _random_states: RandomStates

    @property
    def _convolves_once(self) -> bool:
        return self.freeze_convolutions or sees_sprites(self.policy)

    def _needs_random_play(self) -> bool:
        n_kept = len(self._random_states)
        has_room = n_kept + self.n_steps * self.n_envs <= MAX_RANDOM_PLAY * self._total_timesteps
        return n_kept < self.random_steps and has_room and "state" in self._return_coefs

    def collect_rollouts(
        self, env: VecEnv, callback: BaseCallback, rollout_buffer: RolloutBuffer, n_rollout_steps: int
    ) -> bool:
        """Collect as PPO does, but keep the episodes' last observations, and leave the rewards as they are."""
        self.policy.set_training_mode(False)
        rollout_buffer.reset()
        self._episode_ends = EpisodeEnds(absorbing=self.gamma < 1)
        self._convolved: list[PyTorchObs] = []
        values = th.zeros(env.num_envs, 1, device=self.device)  # The buffer and callbacks expect some.
        if self.use_sde:
            self.policy.reset_noise(env.num_envs)
        callback.on_rollout_start()
        self._is_random_batch = self._needs_random_play()
        draw = self._choose_draw()

        for n_steps in range(n_rollout_steps):
            if self.use_sde and self.sde_sample_freq > 0 and n_steps % self.sde_sample_freq == 0:
                self.policy.reset_noise(env.num_envs)
            require_finite(self._last_obs, "observation", self.num_timesteps)
            obs_tensor = obs_as_tensor(self._last_obs, self.device)  # type: ignore[arg-type]
            with th.no_grad():
                drawn, log_probs = draw(obs_tensor)
            clipped_actions = self._for_environment(drawn)
            actions = drawn.cpu().numpy().reshape(clipped_actions.shape)
            new_obs, rewards, dones, infos = env.step(clipped_actions)
            self.num_timesteps += env.num_envs

            callback.update_locals(locals())
            if not callback.on_step():
                return False

            self._update_info_buffer(infos, dones)
            self._episode_ends.note(n_steps, new_obs, dones, infos, self.num_timesteps)
            rollout_buffer.add(self._last_obs, actions, rewards, self._last_episode_starts, values, log_probs)  # type: ignore[arg-type]
            self._last_obs, self._last_episode_starts = new_obs, dones  # type: ignore[assignment]

        require_finite(self._last_obs, "observation", self.num_timesteps)
        callback.update_locals(locals())
        callback.on_rollout_end()
        return True

    def _choose_draw(self) -> Callable[..., tuple[Tensor, Tensor]]:
        if self._is_random_batch:
            return self._draw_randomly
        return PlainActor(self.policy).draw if PlainActor.suits(self.policy) else self._draw

    def _draw(self, observations: PyTorchObs) -> tuple[Tensor, Tensor]:
        if self._convolves_once:
            observations = self.policy.convolve(observations)  # type: ignore[operator]
            self._convolved.append(observations)
        distribution = self.policy.get_distribution(observations)
        drawn = distribution.sample()
        return drawn, distribution.log_prob(drawn)

    def _draw_randomly(self, _: PyTorchObs) -> tuple[Tensor, Tensor]:
        drawn = as_drawn(np.array([self.action_space.sample() for _ in range(self.n_envs)]), self.policy)
        return drawn, th.zeros(self.n_envs, device=self.device)  # No policy learns from them, so none is needed.

    def _excluded_save_params(self) -> list[str]:
        return [*super()._excluded_save_params(), "_convolved", "_episode_ends", "_is_random_batch"]

    def _get_torch_save_params(self) -> tuple[list[str], list[str]]:
        names, tensors = super()._get_torch_save_params()
        return names, [*tensors, "_random_states.table"]
