"""``Rover-v0``: a rover with slippery steering must drive round a pillar to its dock. A crash ends the episode too."""

from cmath import rect
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

TIME_STEP = 0.1
# Places are complex numbers.
PILLAR, PILLAR_RADIUS = 4, 1.1
DOCK, DOCK_RADIUS = 8.5, 0.5


class Rover(gym.Env[np.ndarray, np.ndarray]):
    """It observes its place, the direction that it faces, and its speed. The actions are throttle and steering."""

    def __init__(self) -> None:
        self.observation_space = spaces.Box(-np.inf, np.inf, (5,))
        self.action_space = spaces.Box(-1, 1, (2,))

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)
        x, y, self.heading = self.np_random.uniform([-0.3, -0.4, -0.2], [0.3, 0.4, 0.2]).tolist()
        self.place, self.speed = complex(x, y), 0.0
        return self._observe(), {}

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        throttle, steering = action.clip(-1, 1).tolist()
        self.speed += TIME_STEP * (2.5 * throttle - 1.5 * self.speed)
        self.heading += TIME_STEP * self.speed * (steering + 0.1 * self.np_random.standard_normal())
        self.place += rect(TIME_STEP * self.speed, self.heading)
        is_in_yard = -2 < self.place.real < 10 and abs(self.place.imag) <= 3
        has_crashed = abs(self.place - PILLAR) < PILLAR_RADIUS or not is_in_yard
        success = abs(self.place - DOCK) < DOCK_RADIUS
        return self._observe(), float(success), success or has_crashed, False, {"is_success": success}

    def _observe(self) -> np.ndarray:
        facing = rect(1, self.heading)
        return np.array([self.place.real, self.place.imag, facing.real, facing.imag, self.speed], np.float32)


gym.register("Rover-v0", Rover, max_episode_steps=200)
