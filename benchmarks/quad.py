"""``Quad-v0``: a quadrotor in a plane must fly through three random waypoints, in gusts, without crashing."""

from math import atan2, cos, hypot, sin, sqrt
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

GRAVITY, DRAG, MAX_THRUST, SPIN_PER_NEWTON = 9.81, 0.1, 10.0, 7.5
N_WAYPOINTS, MAX_MISS = 3, 0.25


class Quad(gym.Env[np.ndarray, np.ndarray]):
    """It observes x, z and pitch, their rates, and the next waypoint. The actions are the two rotors' thrusts."""

    def __init__(self, dt: float = 0.04, mass: float = 1.0) -> None:
        self.dt, self.mass = dt, mass
        self.observation_space = spaces.Box(-np.inf, np.inf, (8,))
        self.action_space = spaces.Box(0, MAX_THRUST, (2,))

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)
        self.pose, self.rates = self.np_random.uniform([-2, 1, -0.1], [2, 3, 0.1]), np.zeros(3)
        self.gust, self.n_reached = 0.0, 0
        self._draw_waypoint()
        return self._observe(), {}

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        left, right = action.clip(0, MAX_THRUST).tolist()
        self.gust += 0.5 * sqrt(self.dt) * self.np_random.standard_normal() - self.dt * self.gust
        lift, pitch, (vx, vz, _) = (left + right) / self.mass, self.pose[2], self.rates
        sideways, upwards = self.gust - lift * sin(pitch) - DRAG * vx, lift * cos(pitch) - GRAVITY - DRAG * vz
        self.rates += self.dt * np.array([sideways, upwards, SPIN_PER_NEWTON * (right - left)])
        self.pose += self.dt * self.rates

        is_there = hypot(*self.pose[:2] - self.waypoint) < MAX_MISS
        self.n_reached += is_there
        success = self.n_reached == N_WAYPOINTS
        if is_there and not success:
            self._draw_waypoint()
        x, z, pitch = self.pose.tolist()
        is_flying = abs(x) <= 6 and 0 <= z <= 6 and abs(pitch) <= 1.5
        return self._observe(), float(is_there), success or not is_flying, False, {"is_success": success}

    def _draw_waypoint(self) -> None:
        self.waypoint = self.np_random.uniform([-3, 1], [3, 4])

    def _observe(self) -> np.ndarray:
        return np.concatenate([self.pose, self.rates, self.waypoint], dtype=np.float32)


def expert(observation: np.ndarray) -> np.ndarray:
    """Asks for a damped spring's acceleration towards the waypoint, and tilts the thrust that way."""
    position, (pitch,), velocity, (spin,), waypoint = np.split(observation, [2, 3, 5, 6])
    sideways, upwards = ([3, 4] * (waypoint - position) - [3, 3.5] * velocity).clip(-5, 5)
    lift = (GRAVITY + upwards) / max(cos(pitch), 0.5)
    turn = (70 * (atan2(-sideways, GRAVITY + upwards) - pitch) - 13 * spin) / SPIN_PER_NEWTON
    return (np.array([lift - turn, lift + turn]) / 2).clip(0, MAX_THRUST)


gym.register("Quad-v0", Quad, max_episode_steps=300)
