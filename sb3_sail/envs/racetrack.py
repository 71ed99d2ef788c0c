"""The racetrack of the SAIL paper, and its expert. Importing this module registers ``Racetrack-v0``."""

from collections.abc import Iterator
from itertools import product
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
from gymnasium import spaces

WIDTH, HEIGHT, MAX_SPEED = 33, 9, 2
SHAPE = (WIDTH, HEIGHT, 2 * MAX_SPEED + 1, 2 * MAX_SPEED + 1)
ACCELERATIONS = ((0, 0), (1, 0), (-1, 0), (0, 1), (0, -1))
GRIP, GRIP_AT_TOP_SPEED = 0.9, 0.2
FINISH_REWARD, OFF_TRACK_COST = 5.0, 0.1
CELL_PIXELS = 16
GRASS, ROAD, FINISH, CAR = (96, 148, 84), (88, 88, 92), (240, 240, 240), (214, 56, 48)


class Car(NamedTuple):
    x: int
    y: int
    vx: int
    vy: int

    @property
    def observation(self) -> tuple[int, int, int, int]:
        return self.x, self.y, self.vx + MAX_SPEED, self.vy + MAX_SPEED


class Outcome(NamedTuple):
    probability: float
    car: Car
    reward: float
    finished: bool


START = Car(1, 6, 0, 0)


def on_track(x: int, y: int) -> bool:
    return 0 < x < 31 and 0 < y < 7 and not (3 <= x < 30 and 3 <= y < 6)


def outcomes(car: Car, action: int) -> tuple[Outcome, Outcome]:
    """Return what follows if the change of velocity succeeds, and if it fails."""
    x, y = min(max(car.x + car.vx, 0), WIDTH - 1), min(max(car.y + car.vy, 0), HEIGHT - 1)
    finished, backwards = x < 3 and car.y <= 5 < y, x < 3 and y <= 5 < car.y
    reward = FINISH_REWARD * (finished - backwards) - OFF_TRACK_COST * (not on_track(x, y))
    vx, vy = (min(max(v + a, -MAX_SPEED), MAX_SPEED) for v, a in zip(car[2:], ACCELERATIONS[action], strict=True))
    grip = GRIP_AT_TOP_SPEED if MAX_SPEED in (abs(car.vx), abs(car.vy)) else GRIP
    return (
        Outcome(grip, Car(x, y, vx, vy), reward, finished),
        Outcome(1 - grip, Car(x, y, car.vx, car.vy), reward, finished),
    )


def every_car() -> Iterator[Car]:
    """Yield all states, in the order of an array of ``SHAPE``."""
    speeds = range(-MAX_SPEED, MAX_SPEED + 1)
    return map(Car._make, product(range(WIDTH), range(HEIGHT), speeds, speeds))


def optimal_action_values(gamma: float = 0.99) -> np.ndarray:
    """Return the action values by value iteration, indexed by an observation's four parts and then the action."""
    actions = range(len(ACCELERATIONS))
    table = [outcome for car in every_car() for action in actions for outcome in outcomes(car, action)]
    probability, cars, reward, finished = zip(*table, strict=True)
    reached = np.ravel_multi_index(tuple(np.transpose([car.observation for car in cars])), SHAPE)
    weight, gain, carry = np.array(probability), np.array(reward), gamma * ~np.array(finished)
    values = np.zeros(SHAPE)
    while True:
        action_values = (weight * (gain + carry * values.ravel()[reached])).reshape(*SHAPE, -1, 2).sum(-1)
        values, previous = action_values.max(-1), values
        if np.abs(values - previous).max() < 1e-10:
            return action_values


class RacetrackExpert:
    """The optimal driver, as a function from an observation to an action."""

    def __init__(self) -> None:
        self._actions = optimal_action_values().argmax(-1)

    def __call__(self, observation: np.ndarray) -> int:
        return int(self._actions[tuple(observation)])


class Racetrack(gym.Env[np.ndarray, np.int64]):
    """One lap on a grid. An observation is x, y, and each component of the velocity plus 2."""

    metadata = {"render_modes": ["rgb_array"], "render_fps": 8}  # noqa: RUF012

    def __init__(self, render_mode: str | None = None) -> None:
        self.observation_space = spaces.MultiDiscrete(list(SHAPE))
        self.action_space = spaces.Discrete(len(ACCELERATIONS))
        self.render_mode = render_mode
        self.car = START

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        self.car = START
        return np.array(self.car.observation), {}

    def step(self, action: int | np.int64) -> tuple[np.ndarray, float, bool, bool, dict]:
        success, failure = outcomes(self.car, int(action))
        _, self.car, reward, finished = success if self.np_random.random() < success.probability else failure
        return np.array(self.car.observation), reward, finished, False, {}

    def render(self) -> Any:
        cells = np.array([[ROAD if on_track(x, y) else GRASS for x in range(WIDTH)] for y in range(HEIGHT)], np.uint8)
        image = cells.repeat(CELL_PIXELS, 0).repeat(CELL_PIXELS, 1)
        image[6 * CELL_PIXELS - 1 : 6 * CELL_PIXELS + 1, : 3 * CELL_PIXELS] = FINISH
        left, top = self.car.x * CELL_PIXELS, self.car.y * CELL_PIXELS
        image[top + 2 : top + CELL_PIXELS - 2, left + 2 : left + CELL_PIXELS - 2] = CAR
        return image[::-1].copy()


gym.register("Racetrack-v0", entry_point=f"{__name__}:Racetrack", max_episode_steps=500)
