"""Pictures of demonstrations, and of how a trained policy differs from them."""

from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np
import torch as th
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.preprocessing import preprocess_obs

from sb3_sail.demonstrations import Demonstrations
from sb3_sail.demonstrations.episode import named_arrays
from sb3_sail.demonstrations.fitting import FittedDemonstrations
from sb3_sail.experiments.agents import Agent
from sb3_sail.experiments.errors import UsageError, require
from sb3_sail.experiments.evaluation import evaluate
from sb3_sail.experiments.files import atomically
from sb3_sail.experiments.sources import episode_returns

MAX_LINES = 12
MAX_POINTS = 3000
MAX_EPISODES = 5
BATCH_SIZE = 256
PIXEL_STRIDE = 4


def plot_demonstrations(demonstrations: Demonstrations, path: Path) -> None:
    """Draw the first episode's observations and actions, and every episode's return or length."""
    figure = _new_figure(path, (10, 8))
    observation_axes, action_axes, episode_axes = figure.subplots(3, 1)
    first = demonstrations[0]
    arrays = [array for _, array in named_arrays(first.observations)]
    if images := [array for array in arrays if array.ndim == 4]:
        _draw_frames(observation_axes, images[0])
    else:
        _draw_columns(observation_axes, np.hstack([array.reshape(len(array), -1) for array in arrays]), "Observations")
    if first.actions is None:
        action_axes.set(title="No actions were stored", xticks=[], yticks=[])
    else:
        _draw_columns(action_axes, first.actions.reshape(first.n_steps, -1), "Actions")
    returns = episode_returns(demonstrations)
    episode_axes.plot(returns or [episode.n_steps for episode in demonstrations], "o")
    episode_axes.set(title="Lengths" if returns is None else "Returns", xlabel="episode")
    episode_axes.xaxis.get_major_locator().set_params(integer=True, min_n_ticks=1)
    _save(figure, path)


def plot_run(agent: Agent, demonstrations: Demonstrations, path: Path) -> None:
    """Draw the demonstrated against the visited states, and the ratio along the first demonstrations."""
    figure = _new_figure(path, (12, 5))
    state_axes, ratio_axes = figure.subplots(1, 2)
    with closing(agent.make_env(seed=0)) as env:
        fitted = FittedDemonstrations(demonstrations, BaseAlgorithm._wrap_env(env, verbose=0))
        _draw_states(state_axes, _demonstrated_states(agent.model.policy, fitted), _visited_states(agent))
        if agent.model.num_timesteps:
            _draw_ratio(ratio_axes, agent.model, fitted)
        else:
            ratio_axes.set(title="No ratio yet: it is learned from rollouts", xticks=[], yticks=[])
    _save(figure, path)


def _new_figure(path: Path, size: tuple[float, float]) -> Any:
    figure = require("matplotlib.figure", "matplotlib", "A plot").Figure(figsize=size, layout="constrained")
    if path.suffix.lower().lstrip(".") not in figure.canvas.get_supported_filetypes():
        raise UsageError(f"cannot tell a picture format from the name {path}; end it in .png, .svg or .pdf")
    return figure


def _save(figure: Any, path: Path) -> None:
    with atomically(path) as partial:
        figure.savefig(partial, dpi=120)


def _draw_columns(axes: Any, columns: np.ndarray, name: str) -> None:
    shown = f" ({MAX_LINES} of {columns.shape[1]} columns)" if columns.shape[1] > MAX_LINES else ""
    axes.plot(columns[:, :MAX_LINES], linewidth=0.8)
    axes.set(title=f"{name} in the first episode{shown}", xlabel="step")


def _draw_frames(axes: Any, frames: np.ndarray) -> None:
    chosen = frames[_spread_rows(len(frames), 6)]
    if chosen.shape[1] < chosen.shape[3]:
        chosen = chosen.transpose(0, 2, 3, 1)
    is_colour = chosen.shape[3] == 3 and chosen.dtype == np.uint8
    axes.imshow(np.hstack(list(chosen if is_colour else chosen[..., -1])), cmap="gray")
    axes.set(title="Frames from the first episode", xticks=[], yticks=[])


def _draw_states(axes: Any, demonstrated: np.ndarray, visited: np.ndarray) -> None:
    both = np.concatenate([demonstrated, visited])
    spread = both.std(axis=0)
    # The floor keeps a column, or a pixel, that hardly ever changes from filling the picture.
    scaled = (both - both.mean(axis=0)) / np.maximum(spread, 0.1 * spread.mean() + 1e-12)
    padded = th.nn.functional.pad(th.as_tensor(scaled), (0, 1))  # A single column still has two components.
    with th.random.fork_rng(devices=[]):
        th.manual_seed(0)
        left, sizes, _ = th.pca_lowrank(padded, q=min(6, *padded.shape), niter=4)
    points = (left * sizes)[:, :2].numpy()
    axes.scatter(*points[len(demonstrated) :].T, s=5, alpha=0.4, color="tab:orange", label="visited by the policy")
    axes.scatter(*points[: len(demonstrated)].T, s=5, alpha=0.4, color="tab:blue", label="demonstrated")
    axes.set(title="States", xlabel="first principal component", ylabel="second principal component")
    axes.legend(markerscale=3)


def _draw_ratio(axes: Any, model: Any, fitted: FittedDemonstrations) -> None:
    episodes = np.split(np.arange(fitted.n_steps), np.flatnonzero(fitted.episode_starts)[1:])
    for index, rows in enumerate(episodes[:MAX_EPISODES]):
        log_ratio = np.concatenate([model.log_ratio(fitted.observations(batch)) for batch in _batches(rows)])
        axes.plot(log_ratio, linewidth=0.8, label=f"episode {index}")
    axes.axhline(0, color="gray", linewidth=0.8)
    axes.set(title="High where the policy loses the expert", xlabel="step of the demonstration")
    axes.set_ylabel("log (demonstrated / visited density)")
    axes.legend()


def _demonstrated_states(policy: BasePolicy, fitted: FittedDemonstrations) -> np.ndarray:
    rows = _spread_rows(fitted.n_steps, MAX_POINTS)
    return np.concatenate([_as_vectors(policy, fitted.observations(batch)) for batch in _batches(rows)])


def _visited_states(agent: Agent) -> np.ndarray:
    seen: list[np.ndarray] = []
    evaluate(
        agent.model,
        agent.task,
        MAX_EPISODES,
        normalizer=agent.normalization,
        watcher=lambda episode, env, observation: seen.append(_as_vectors(agent.model.policy, observation)),
    )
    return np.concatenate([seen[row] for row in _spread_rows(len(seen), MAX_POINTS)])


def _as_vectors(policy: BasePolicy, observations: Any) -> np.ndarray:
    tensors = preprocess_obs(policy.obs_to_tensor(observations)[0], policy.observation_space)
    parts = tensors.values() if isinstance(tensors, dict) else [tensors]
    thinned = [part[..., ::PIXEL_STRIDE, ::PIXEL_STRIDE] if part.ndim == 4 else part for part in parts]
    return th.cat([part.reshape(len(part), -1) for part in thinned], dim=1).cpu().numpy()


def _spread_rows(n_rows: int, at_most: int) -> np.ndarray:
    return np.linspace(0, n_rows - 1, min(n_rows, at_most)).round().astype(int)


def _batches(rows: np.ndarray) -> list[np.ndarray]:
    return np.split(rows, range(BATCH_SIZE, len(rows), BATCH_SIZE))
