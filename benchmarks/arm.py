"""``Arm-v0``: a two-link arm, under gravity, must bring its tip to a new goal in each episode and stop there."""

from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

Observation = dict[str, np.ndarray]

TIME_STEP, DAMPING, MAX_TORQUE = 0.05, 0.5, 5
LOWEST_ANGLES, HIGHEST_ANGLES = [-1, 0.5], [1, 2.2]  # Of starts and goals.
MAX_MISS, MAX_SPEED = 0.05, 0.3


def tip(angles: np.ndarray) -> np.ndarray:
    shoulder, forearm = angles[0], angles.sum()
    return 0.5 * np.array([np.cos(shoulder) + np.cos(forearm), np.sin(shoulder) + np.sin(forearm)])


def gravity(angles: np.ndarray) -> np.ndarray:
    on_elbow = 0.5 * np.cos(angles.sum())
    return np.array([1.5 * np.cos(angles[0]) + on_elbow, on_elbow])


class Arm(gym.Env[Observation, np.ndarray]):
    def __init__(self) -> None:
        sizes = {"joints": 4, "tip": 2, "goal": 2}
        self.observation_space = spaces.Dict({key: spaces.Box(-np.inf, np.inf, (n,)) for key, n in sizes.items()})
        self.action_space = spaces.Box(-MAX_TORQUE, MAX_TORQUE, (2,))

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Observation, dict[str, Any]]:
        super().reset(seed=seed)
        self.angles, self.speeds = self.np_random.uniform(LOWEST_ANGLES, HIGHEST_ANGLES), np.zeros(2)
        self.goal = tip(self.np_random.uniform(LOWEST_ANGLES, HIGHEST_ANGLES))
        return self._observe(), {}

    def step(self, action: np.ndarray) -> tuple[Observation, float, bool, bool, dict[str, Any]]:
        inertia = np.array([1 + 0.3 * np.cos(self.angles[1]), 0.5])
        torque = np.clip(action, -MAX_TORQUE, MAX_TORQUE) - gravity(self.angles) - DAMPING * self.speeds
        self.speeds += TIME_STEP * torque / inertia
        self.angles += TIME_STEP * self.speeds
        is_near = np.linalg.norm(tip(self.angles) - self.goal) < MAX_MISS
        success = bool(is_near and np.linalg.norm(self.speeds) < MAX_SPEED)
        return self._observe(), float(success), success, False, {"is_success": success}

    def _observe(self) -> Observation:
        parts = {"joints": np.concatenate([self.angles, self.speeds]), "tip": tip(self.angles), "goal": self.goal}
        return {key: part.astype(np.float32) for key, part in parts.items()}


gym.register("Arm-v0", Arm, max_episode_steps=100)
