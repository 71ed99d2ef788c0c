"""Schedules that follow a model's age, so that it learns the same however its steps are split into calls."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Decay:
    """A function of the environment steps that a model has ever taken, where SB3's take the progress remaining.

    It rises from 0 over ``warm_up`` steps, and falls from ``start`` towards ``end``, being midway at ``half_life``.
    """

    start: float
    half_life: float
    warm_up: float = 0
    end: float = 0.0

    def __call__(self, steps: float) -> float:
        value = self.end + (self.start - self.end) / (1 + (steps / self.half_life) ** 2)
        return value * steps / self.warm_up if steps < self.warm_up else value
