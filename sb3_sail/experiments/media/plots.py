"""Pictures of demonstrations, and of how a trained policy differs from them."""

import itertools
import math
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch as th
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.preprocessing import preprocess_obs

from sb3_sail.common.nested import map_arrays, take
from sb3_sail.common.observations import leaves, row_chunks
from sb3_sail.demonstrations import Demonstrations
from sb3_sail.demonstrations.fitting import FittedDemonstrations
from sb3_sail.experiments.agents import Agent
from sb3_sail.experiments.errors import UsageError, require
from sb3_sail.experiments.evaluation import evaluate
from sb3_sail.experiments.files import atomically
from sb3_sail.experiments.inspection import arrays_by_name
from sb3_sail.experiments.sources import episode_returns

MAX_LINES = 10
MAX_BARS = 20
MAX_POINTS = 20_000
MAX_STATES = 1000
PLAYED_EPISODES = 5
FRAMES_ACROSS = 10
PIXEL_STRIDE = 4


def plot_demonstrations(demonstrations: Demonstrations, path: Path) -> None:
    """Draw each observation key and the actions through all episodes, and every episode's return or length."""
    panels = arrays_by_name(demonstrations)
    with drawing(path, 12, 2.2 * (len(panels) + 1)) as figure:
        *rows, episode_axes = figure.subplots(len(panels) + 1)
        for axes, (name, episodes) in zip(rows, panels.items(), strict=True):
            axes.set_title(name, parse_math=False)
            (_draw_frames if episodes[0].ndim == 4 else _draw_columns)(axes, episodes)
        returns, n = episode_returns(demonstrations), len(demonstrations)
        episode_axes.plot(np.arange(n) + 0.5, returns or [episode.n_steps for episode in demonstrations], "o")
        episode_axes.set(title="lengths" if returns is None else "returns", xlabel="episode", xlim=(0, n))
        episode_axes.locator_params("x", integer=True, nbins=20)


def plot_run(agent: Agent, demonstrations: Demonstrations, path: Path) -> None:
    """Draw the demonstrated against the visited states, the ratio along the demonstrations, and what it relies on."""
    model = agent.model
    with drawing(path, 12, 8) as figure, closing(agent.make_env(seed=0)) as env:
        axes = figure.subplot_mosaic([["states", "inputs"], ["ratio", "ratio"]], height_ratios=[3, 2])
        fitted = FittedDemonstrations(demonstrations, BaseAlgorithm._wrap_env(env, verbose=0))
        shown = fitted.observations(_spread_rows(fitted.n_steps, MAX_STATES))
        batches = [model.policy.obs_to_tensor(batch)[0] for batch in [shown, *_visited_states(agent)]]
        states = map_arrays(lambda *parts: th.cat(parts).cpu(), *batches)
        _draw_states(axes["states"], preprocess_obs(states, model.observation_space), len(leaves(shown)[0]))
        try:
            reliance = input_reliance(model, map_arrays(th.Tensor.numpy, states))
        except ValueError:
            for name in ("inputs", "ratio"):
                axes[name].set(title="No ratio yet: it is learned from rollouts", xticks=[], yticks=[])
            return
        names = sorted(reliance, key=reliance.__getitem__)[-MAX_BARS:]
        axes["inputs"].barh([name.replace("$", r"\$") for name in names], [reliance[name] for name in names])
        axes["inputs"].set_title(f"What the ratio model relies on ({len(names)} of {len(reliance)} inputs)")
        axes["inputs"].set_xlabel("mean change in the log ratio when the input is shuffled")
        ratio = np.concatenate([model.log_ratio(fitted.observations(rows)) for rows in row_chunks(fitted.n_steps)])
        _draw_columns(axes["ratio"], np.split(ratio, np.flatnonzero(fitted.episode_starts)[1:]))
        axes["ratio"].axhline(0, color="gray", linewidth=0.8)
        axes["ratio"].set(title="High where the policy loses the expert", ylabel="log (demonstrated / visited density)")


def input_reliance(model: Any, states: Any) -> dict[str, float]:
    """The mean change in ``model.log_ratio`` when one column, or one channel of an image, is shuffled among states."""
    n_states = len(leaves(states)[0])
    order = np.random.default_rng(0).permutation(n_states)

    def log_ratio() -> np.ndarray:
        return np.concatenate([model.log_ratio(take(states, rows)) for rows in row_chunks(n_states)])

    before, reliance = log_ratio(), {}
    for name, array in states.items() if isinstance(states, dict) else [("observations", states)]:
        for index, column in enumerate(array.swapaxes(0, 1) if array.ndim > 1 else [array]):
            column[:] = column[order]
            reliance[f"{name}[{index}]"] = float(np.abs(log_ratio() - before).mean())
            column[order] = column.copy()
    return reliance


@contextmanager
def drawing(path: Path, width: float, height: float) -> Iterator[Any]:
    """Give a figure, and save it in the format of the path's suffix."""
    figure = require("matplotlib.figure", "matplotlib", "A plot").Figure((width, height), layout="constrained")
    if path.suffix.lower().lstrip(".") not in figure.canvas.get_supported_filetypes():
        raise UsageError(f"cannot tell a picture format from the name {path}; end it in .png, .svg or .pdf")
    yield figure
    with atomically(path) as partial:
        figure.savefig(partial, dpi=100)


def _draw_columns(axes: Any, episodes: list[np.ndarray]) -> None:
    """Episode i runs from i to i + 1, whatever its length."""
    parts = []
    for index, episode in enumerate(episodes):
        rows = _spread_rows(len(episode), 2 + MAX_POINTS // len(episodes))
        part = np.column_stack([index + rows / len(episode), episode[rows].reshape(len(rows), -1)[:, :MAX_LINES]])
        parts += [part, np.full_like(part[:1], np.nan)]  # NaN breaks the line.
    points, n_columns = np.concatenate(parts), episodes[0][0].size
    lines = axes.plot(points[:, 0], points[:, 1:], "-" if episodes[0].dtype.kind == "f" else ".", lw=0.8, ms=2)
    if n_columns > 1:
        place = {"loc": "center left", "bbox_to_anchor": (1, 0.5), "fontsize": "x-small", "ncols": 2}
        axes.legend(lines, range(len(lines)), title=f"{len(lines)} of {n_columns} columns", frameon=False, **place)
    axes.set(xlabel="episode", xlim=(0, len(episodes)))
    axes.locator_params("x", integer=True, nbins=20)
    axes.grid(axis="x")


def _draw_frames(axes: Any, episodes: list[np.ndarray]) -> None:
    """The middle frame of each episode, or several where there are few episodes."""
    each = max(1, FRAMES_ACROSS // len(episodes))
    frames = np.concatenate([episode[(2 * np.arange(each) + 1) * len(episode) // (2 * each)] for episode in episodes])
    if frames.shape[1] < frames.shape[3]:
        frames = frames.transpose(0, 2, 3, 1)
    frames = frames if frames.shape[3] == 3 and frames.dtype == np.uint8 else frames[..., -1]
    across = min(len(frames), max(FRAMES_ACROSS, math.isqrt(6 * len(frames))))
    tiles = [*frames, *[np.zeros_like(frames[0])] * (-len(frames) % across)]
    axes.imshow(np.vstack([np.hstack(tiles[row : row + across]) for row in range(0, len(tiles), across)]), cmap="gray")
    axes.set(xlabel=f"{each} from each episode", xticks=[], yticks=[])


def _draw_states(axes: Any, states: Any, n_demonstrated: int) -> None:
    thinned = [part[..., ::PIXEL_STRIDE, ::PIXEL_STRIDE] if part.ndim == 4 else part for part in leaves(states)]
    both = th.cat([part.reshape(len(part), -1) for part in thinned], dim=1)
    spread = both.std(0)
    # The floor keeps a column, or a pixel, that hardly ever changes from filling the picture.
    scaled = (both - both.mean(0)) / spread.clamp_min(0.1 * spread.mean() + 1e-12)
    padded = th.nn.functional.pad(scaled, (0, 1))  # A single column still has two components.
    with th.random.fork_rng(devices=[]):
        th.manual_seed(0)
        left, sizes, _ = th.pca_lowrank(padded, q=min(6, *padded.shape), niter=4)
    points = (left * sizes)[:, :2].numpy()
    axes.scatter(*points[n_demonstrated:].T, s=5, alpha=0.4, color="tab:orange", label="visited by the policy")
    axes.scatter(*points[:n_demonstrated].T, s=5, alpha=0.4, color="tab:blue", label="demonstrated")
    axes.set(title="States", xlabel="first principal component", ylabel="second principal component")
    axes.legend(markerscale=3)


def _visited_states(agent: Agent) -> list[Any]:
    """A uniform sample, drawn as the episodes go: whole games of Atari would fill the memory."""
    kept: dict[int, Any] = {}
    counts, rng = itertools.count(1), np.random.default_rng(0)

    def watch(episode: int, env: Any, observation: Any) -> None:
        n_seen = next(counts)
        if (slot := n_seen - 1 if n_seen <= MAX_STATES else int(rng.integers(n_seen))) < MAX_STATES:
            kept[slot] = map_arrays(np.copy, observation)

    evaluate(agent.model, agent.task, PLAYED_EPISODES, agent.normalization, watcher=watch)
    return list(kept.values())


def _spread_rows(n_rows: int, at_most: int) -> np.ndarray:
    return np.linspace(0, n_rows - 1, min(n_rows, at_most)).round().astype(int)
