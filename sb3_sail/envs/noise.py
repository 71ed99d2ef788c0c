"""Noise between the policy and the motors, which the demonstrator never met."""

import gymnasium as gym
import numpy as np
from gymnasium import spaces


class NoisyActions(gym.ActionWrapper, gym.utils.RecordConstructorArgs):
    """Adds Gaussian noise to Box actions, and clips them to their bounds.

    :param level: The noise's standard deviation, as a share of half the action range.
    """

    def __init__(self, env: gym.Env, level: float) -> None:
        gym.utils.RecordConstructorArgs.__init__(self, level=level)
        gym.ActionWrapper.__init__(self, env)
        if not (isinstance(env.action_space, spaces.Box) and env.action_space.is_bounded()):
            raise ValueError(f"Action noise needs a bounded Box of actions, not {env.action_space}.")
        if not level >= 0:
            raise ValueError(f"`level` must be at least 0, not {level}.")
        self._box, self.level = env.action_space, level

    def action(self, action: np.ndarray) -> np.ndarray:
        box = self._box
        noisy = self.np_random.normal(action, self.level * (box.high - box.low) / 2)
        return noisy.clip(box.low, box.high).astype(box.dtype)
