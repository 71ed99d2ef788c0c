"""A drawn game small enough to keep a model of: a ball falls, and a paddle slides along the bottom."""

import gymnasium as gym
import numpy as np
from gymnasium import spaces

SIDE = 36
PADDLE_ROW = 33


class Catch(gym.Env):
    observation_space = spaces.Box(0, 255, (4, SIDE, SIDE), np.uint8)
    action_space = spaces.Discrete(3)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.row, (self.column, self.paddle) = 0, self.np_random.integers(SIDE, size=2)
        self.frames = np.zeros(self.observation_space.shape, np.uint8)
        return self._draw(), {}

    def step(self, action):
        self.row += 1
        self.paddle = (self.paddle + 3 * (action - 1)) % SIDE
        return self._draw(), 0.0, self.row == PADDLE_ROW - 1, False, {}

    def _draw(self):
        frame = np.zeros((1, SIDE, SIDE), np.uint8)
        frame[0, self.row, self.column] = 255
        frame[0, PADDLE_ROW, max(self.paddle - 1, 0) : self.paddle + 2] = 128
        self.frames = np.concatenate([self.frames[1:], frame])
        return self.frames
