"""``Crane-v0``: a trolley must end at rest over a target, with its load still. It sees no speeds, so stack frames."""

from math import cos, hypot, sin
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

SUBSTEPS, SUBSTEP = 2, 0.05
GRAVITY, ROPE, HALF_RAIL = 9.81, 3, 6
SENSOR_NOISE = np.array([1e-3, 3e-4])


class Crane(gym.Env[np.ndarray, np.ndarray]):
    """It observes the trolley's place, the rope's angle and the target. The action accelerates the trolley."""

    def __init__(self) -> None:
        self.observation_space = spaces.Box(-np.inf, np.inf, (3,))
        self.action_space = spaces.Box(-1, 1, (1,))

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)
        *pose, self.target = self.np_random.uniform([-4, -0.15, -4], [4, 0.15, 4])
        self.pose, self.rates = np.array(pose), np.zeros(2)
        return self._observe(), {}

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        push = action.clip(-1, 1).item()
        for _ in range(SUBSTEPS):
            angle = self.pose[1]
            self.rates += SUBSTEP * np.array([push, -(GRAVITY * sin(angle) + push * cos(angle)) / ROPE])
            self.pose += SUBSTEP * self.rates
        (place, angle), (speed, spin) = self.pose.tolist(), self.rates.tolist()
        success = bool(max(abs(place - self.target), abs(speed)) < 0.1 and hypot(angle, spin / 1.8) < 0.03)
        return self._observe(), float(success), abs(place) > HALF_RAIL, False, {"is_success": success}

    def _observe(self) -> np.ndarray:
        measured = self.pose + SENSOR_NOISE * self.np_random.standard_normal(2)
        return np.array([*measured, self.target], np.float32)


gym.register("Crane-v0", Crane, max_episode_steps=120)
