"""Small environments that the tests name with --import."""

import builtins
import os
import signal

import gymnasium as gym
import numpy as np
from gymnasium import spaces


class Line(gym.Env):
    """Walk along a line. The reward is the position, times ``pay``."""

    def __init__(self, pay=1.0, as_dict=False, interrupt_at=None, goal_key=None, failure=None):
        self.goal_key, self.failure = goal_key, failure
        self.pay, self.as_dict, self.interrupt_at = pay, as_dict, interrupt_at
        place = spaces.Box(-np.inf, np.inf, (2,))
        self.observation_space = spaces.Dict(place=place, side=spaces.Discrete(2)) if as_dict else place
        self.action_space = spaces.Box(-1, 1, (1,))
        self.n_steps = 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        print("a chatty environment")
        self.position = self.np_random.uniform(-1, 1)
        return self._observe(), {}

    def step(self, action):
        self.n_steps += 1
        if self.n_steps == self.interrupt_at and (name := os.environ.get("TOY_SIGNAL")):
            signal.raise_signal(signal.Signals[name])
        if self.failure:
            raise getattr(builtins, self.failure)
        self.position += 0.2 * float(action[0])
        info = {self.goal_key: self.position > 0} if self.goal_key else {}
        return self._observe(), self.pay * self.position, False, False, info

    def _observe(self):
        # Far from zero mean and unit variance, so that acting without the normaliser shows.
        place = np.array([50 + 10 * self.position, self.position**2], dtype=np.float32)
        return {"place": place, "side": int(self.position > 0)} if self.as_dict else place


class WithMission(gym.ObservationWrapper):
    def __init__(self, env):
        super().__init__(env)
        self.observation_space = spaces.Dict(place=env.observation_space, mission=spaces.Text(9))

    def observation(self, observation):
        return {"place": observation, "mission": "walk"}


class WithGrid(gym.ObservationWrapper):
    """As MiniGrid does, it shows a few symbols in the shape of an image."""

    def __init__(self, env, mission=False):
        super().__init__(env)
        text = {"mission": spaces.Text(9)} if mission else {}
        self.observation_space = spaces.Dict(image=spaces.Box(0, 255, (7, 7, 3), np.uint8), **text)

    def observation(self, observation):
        seen = {"image": np.full((7, 7, 3), observation[0], np.uint8), "mission": "walk"}
        return {key: seen[key] for key in self.observation_space}


def walk_home(observation):
    return [-0.5 if observation[0] > 50 else 0.5]


gym.register("Line-v0", Line, max_episode_steps=10)
gym.register("EndlessLine-v0", Line)
