"""A model's age, which its schedules and its numbers of updates follow."""

from typing import Any

# More environments than this add data to draw from, but no updates, and do not hasten the default schedules.
MAX_COUNTED_ENVS = 512


class Clock:
    """Counts a model's steps over all calls of ``learn``. ``age`` counts each of them as ``step_weight``."""

    def __init__(self, n_envs: int) -> None:
        self.n_envs, self.step_weight = n_envs, min(1.0, MAX_COUNTED_ENVS / n_envs)
        self.steps, self.age = 0, 0.0

    def tick(self) -> None:
        self.steps += self.n_envs
        self.age += self.n_envs * self.step_weight

    def state_dict(self) -> dict[str, Any]:
        return {"steps": self.steps, "age": self.age}

    def load_state_dict(self, state: dict[str, Any], strict: bool = True) -> None:
        self.steps, self.age = state["steps"], state["age"]
