"""``Gantry-v0``: a small manipulation task with a new goal in each episode. Importing this module registers it."""

from typing import Any, ClassVar

import gymnasium as gym
import numpy as np
from gymnasium import spaces

TIME_STEP = 0.1
TOLERANCE, MAX_SPEED = 0.04, 0.15
PICTURE_SIDE = 128

Observation = dict[str, np.ndarray]


def _cable_pull(position: np.ndarray) -> np.ndarray:
    return 0.8 * np.sin(3 * position[::-1]) - 0.2 * position


class Gantry(gym.Env):
    """A gripper on two rails must stop over a goal, against the pull of its cable. Success ends the episode."""

    metadata: ClassVar[dict[str, Any]] = {"render_modes": ["rgb_array"], "render_fps": 10}  # type: ignore[misc]

    def __init__(self, render_mode: str | None = None) -> None:
        self.render_mode = render_mode
        pair = spaces.Box(-np.inf, np.inf, (2,))
        self.observation_space = spaces.Dict(position=pair, velocity=pair, goal=pair)
        self.action_space = spaces.Box(-1, 1, (2,))

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Observation, dict]:
        super().reset(seed=seed)
        (self._position, self._goal), self._velocity = self.np_random.uniform(-0.8, 0.8, (2, 2)), np.zeros(2)
        return self._observe(), {}

    def step(self, action: np.ndarray) -> tuple[Observation, float, bool, bool, dict[str, Any]]:
        self._velocity += TIME_STEP * (2 * np.clip(action, -1, 1) + _cable_pull(self._position) - self._velocity)
        self._position = self._position + TIME_STEP * self._velocity
        is_near = np.linalg.norm(self._goal - self._position) < TOLERANCE
        success = bool(is_near and np.linalg.norm(self._velocity) < MAX_SPEED)
        return self._observe(), float(success), success, False, {"is_success": success}

    def render(self) -> Any:
        picture = np.full((PICTURE_SIDE, PICTURE_SIDE, 3), 255, np.uint8)
        pixels = np.moveaxis(np.indices(picture.shape[:2]), 0, -1) * 2.4 / PICTURE_SIDE - 1.2
        for place, radius, colour in ((self._goal, 0.1, (120, 200, 120)), (self._position, 0.06, (40, 60, 160))):
            picture[np.linalg.norm(pixels - place, axis=-1) < radius] = colour
        return picture

    def _observe(self) -> Observation:
        parts = {"position": self._position, "velocity": self._velocity, "goal": self._goal}
        return {name: part.astype(np.float32) for name, part in parts.items()}


def expert(observation: Observation) -> np.ndarray:
    """A scripted demonstrator: it cancels the cable's pull, and steers as a damped spring would."""
    position, velocity, goal = (observation[name] for name in ("position", "velocity", "goal"))
    return np.clip(2 * (goal - position) - 1.3 * velocity - _cable_pull(position) / 2, -1, 1)


gym.register("Gantry-v0", entry_point=f"{__name__}:Gantry", max_episode_steps=60)
