"""A wrapper that adds what real sensors add: noise on every input, and inputs that mean nothing."""

from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

Observation = dict[str, np.ndarray]


class Clutter(gym.ObservationWrapper):
    """Adds the key ``clutter`` to a Dict: constants of an episode, then slow waves. All keys get Gaussian noise."""

    def __init__(self, env: gym.Env, noise: float = 0.003, n_constants: int = 3, n_waves: int = 6) -> None:
        super().__init__(env)
        self.noise, self.n_constants, self.n_waves = noise, n_constants, n_waves
        clutter = spaces.Box(-np.inf, np.inf, (n_constants + n_waves,))
        self.observation_space = spaces.Dict({**env.observation_space, "clutter": clutter})
        self.generator = np.random.default_rng()

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Observation, dict[str, Any]]:
        if seed is not None:  # A stream of its own, so that the task draws the starts and goals that it would have.
            self.generator = np.random.default_rng([seed, 1])
        self.constants = self.generator.uniform(-1, 1, self.n_constants)
        self.phases = self.generator.uniform(0, 2 * np.pi, self.n_waves)
        self.frequencies = self.generator.uniform(0.02, 0.1, self.n_waves)
        return super().reset(seed=seed, options=options)

    def observation(self, observation: Observation) -> Observation:
        self.phases += self.frequencies
        parts = observation | {"clutter": np.concatenate([self.constants, np.sin(self.phases)])}
        return {key: self.generator.normal(part, self.noise).astype(np.float32) for key, part in parts.items()}
