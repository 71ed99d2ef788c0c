"""Scoring a policy on whole episodes with fixed seeds."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing
from dataclasses import dataclass
from typing import Any

import numpy as np
from stable_baselines3.common.type_aliases import PolicyPredictor
from stable_baselines3.common.vec_env import VecEnv

from sb3_sail.common.observations import map_observations
from sb3_sail.experiments.tasks import Normalizer, Task

# Episode i of every evaluation has this seed plus i. Training refuses these seeds.
EVALUATION_SEED = 1_000_000_000
SIDE_BY_SIDE = 10

# Called before each step with the episode's index, its environment, and the observation (a batch of one).
Watcher = Callable[[int, VecEnv, Any], None]


@dataclass(frozen=True)
class Evaluation:
    """The return and the length of each episode played."""

    returns: list[float]
    lengths: list[int]

    @property
    def mean_return(self) -> float:
        return float(np.mean(self.returns))

    def summary(self) -> dict[str, Any]:
        """The figures as plain data."""
        return {
            "mean_return": self.mean_return,
            "std_return": float(np.std(self.returns)),
            "min_return": min(self.returns),
            "max_return": max(self.returns),
            "mean_length": float(np.mean(self.lengths)),
            "episodes": len(self.returns),
            "returns": self.returns,
            "lengths": self.lengths,
        }


def evaluate(
    policy: PolicyPredictor,
    task: Task,
    n_episodes: int = 10,
    *,
    normalizer: Normalizer | None = None,
    seed: int = EVALUATION_SEED,
    deterministic: bool = True,
    render: bool = False,
    watcher: Watcher | None = None,
    film_first: bool = False,
) -> Evaluation:
    """Play episodes side by side, with one batched ``predict`` a step. An episode that has ended costs nothing more."""
    task = task.with_time_limit()
    returns, lengths = [0.0] * n_episodes, [0] * n_episodes
    width = 1 if render else SIDE_BY_SIDE
    for first in range(0, n_episodes, width):
        with ExitStack() as stack:
            envs = {}
            for episode in range(first, min(first + width, n_episodes)):
                mode = "human" if render else "rgb_array" if film_first and episode == 0 else None
                envs[episode] = stack.enter_context(closing(task.make_vec_env(1, seed + episode, normalizer, mode)))
            for episode, reward in _play(policy, envs, deterministic, watcher):
                returns[episode] += reward
                lengths[episode] += 1
    return Evaluation(returns, lengths)


def _play(
    policy: PolicyPredictor, envs: dict[int, VecEnv], deterministic: bool, watcher: Watcher | None
) -> Iterator[tuple[int, float]]:
    playing = {episode: env.reset() for episode, env in envs.items()}
    while playing:
        batch = map_observations(lambda *parts: np.concatenate(parts), *playing.values())
        actions, _ = policy.predict(batch, deterministic=deterministic)
        for episode, action in zip(list(playing), actions, strict=True):
            if watcher is not None:
                watcher(episode, envs[episode], playing[episode])
            playing[episode], rewards, dones, _ = envs[episode].step(np.asarray(action)[None])
            yield episode, float(rewards[0])
            if dones[0]:
                del playing[episode]
