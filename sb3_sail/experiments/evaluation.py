"""Scoring a policy on whole episodes with fixed seeds."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing
from typing import Any

import numpy as np
from stable_baselines3.common.type_aliases import PolicyPredictor
from stable_baselines3.common.vec_env import VecEnv

from sb3_sail.common.observations import join
from sb3_sail.experiments.tasks import Normalizer, Task

# Episode i of every evaluation has this seed plus i. Training refuses these seeds.
EVALUATION_SEED = 1_000_000_000
SIDE_BY_SIDE = 10

# Called before each step with the episode's index, its environment, and the observation (a batch of one).
Watcher = Callable[[int, VecEnv, Any], None]


def evaluate(
    policy: PolicyPredictor,
    task: Task,
    n_episodes: int = 10,
    normalizer: Normalizer | None = None,
    *,
    seed: int = EVALUATION_SEED,
    deterministic: bool = True,
    render_mode: str | None = None,
    watcher: Watcher | None = None,
) -> dict[str, Any]:
    """Play episodes side by side, with one batched ``predict`` a step, and return the figures as plain data.

    ``"human"`` shows the episodes one after another. Any other render mode is the first episode's, for the watcher.
    """
    task = task.with_time_limit()
    returns, lengths, successes = [0.0] * n_episodes, [0] * n_episodes, [False] * n_episodes
    has_goal = False
    width = 1 if render_mode == "human" else SIDE_BY_SIDE
    for first in range(0, n_episodes, width):
        with ExitStack() as stack:
            envs = {}
            for episode in range(first, min(first + width, n_episodes)):
                mode = render_mode if render_mode == "human" or episode == 0 else None
                envs[episode] = stack.enter_context(closing(task.make_vec_env(1, seed + episode, normalizer, mode)))
            for episode, reward, info in _play(policy, envs, deterministic, watcher):
                returns[episode] += reward
                lengths[episode] += 1
                # The last step decides, as in SB3.
                success = info.get("is_success", info.get("success"))
                successes[episode], has_goal = bool(success), has_goal or success is not None
    return {
        "mean_return": float(np.mean(returns)),
        "std_return": float(np.std(returns)),
        "return_standard_error": standard_error(returns),
        "min_return": float(np.min(returns)),
        "max_return": float(np.max(returns)),
        "success_rate": float(np.mean(successes)) if has_goal else None,
        "success_standard_error": standard_error(successes) if has_goal else None,
        "mean_length": float(np.mean(lengths)),
        "episodes": n_episodes,
        "returns": returns,
        "lengths": lengths,
        "successes": successes if has_goal else None,
    }


def _play(
    policy: PolicyPredictor, envs: dict[int, VecEnv], deterministic: bool, watcher: Watcher | None
) -> Iterator[tuple[int, float, dict[str, Any]]]:
    playing = {episode: env.reset() for episode, env in envs.items()}
    while playing:
        batch = join(*playing.values())
        actions, _ = policy.predict(batch, deterministic=deterministic)
        for episode, action in zip(list(playing), actions, strict=True):
            if watcher is not None:
                watcher(episode, envs[episode], playing[episode])
            playing[episode], rewards, dones, infos = envs[episode].step(np.asarray(action)[None])
            yield episode, float(rewards[0]), infos[0]
            if dones[0]:
                del playing[episode]


def standard_error(values: Sequence[float]) -> float | None:
    return float(np.std(values, ddof=1)) / math.sqrt(len(values)) if len(values) > 1 else None


def format_mean(values: Sequence[float]) -> str:
    """The mean, to three digits or more, and its standard error."""
    mean, error = float(np.mean(values)), standard_error(values)
    size = max(abs(mean), error or 0)
    decimals = max(1, 2 - math.floor(math.log10(size))) if 0 < size < math.inf else 1
    return f"{mean:.{decimals}f}" + ("" if error is None else f" +/- {error:.{decimals}f}")


def format_scores(figures: dict[str, Any]) -> str:
    """An evaluation's return, and its success rate if it has one."""
    successes = figures.get("successes")
    return format_mean(figures["returns"]) + (f", success rate {format_mean(successes)}" if successes else "")
