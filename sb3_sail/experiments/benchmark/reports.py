"""A benchmark's raw table, and the summary and curves that are made from it."""

import csv
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from sb3_sail.experiments.errors import UsageError, require
from sb3_sail.experiments.files import atomically

GOAL = 0.9
N_RESAMPLES = 2000
PLOT_COLUMNS = 4
# A spreadsheet would run a cell that starts with one of these.
FORMULA_STARTS = ("=", "+", "-", "@", "'")


class Row(NamedTuple):
    """One evaluation of one run. ``seconds`` counts cloning and learning, and not evaluations."""

    task: str
    algorithm: str
    seed: int
    steps: int
    seconds: float
    mean_return: float
    score: float


# By task, then algorithm, then seed: the evaluations in order.
Curves = dict[str, dict[str, dict[int, list[Row]]]]


def write_rows(rows: Iterable[Row], path: Path) -> None:
    with atomically(path) as partial, partial.open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file, lineterminator="\n")
        writer.writerow(Row._fields)
        for row in rows:
            writer.writerow([*("'" * name.startswith(FORMULA_STARTS) + name for name in row[:2]), *row[2:]])


def read_rows(path: Path) -> list[Row]:
    try:
        with path.open(encoding="utf-8-sig", newline="") as file:
            header, *lines = filter(None, csv.reader(file))
        if tuple(header) != Row._fields:
            raise ValueError(f"its columns are not {', '.join(Row._fields)}")
        return [
            Row(task.removeprefix("'"), algorithm.removeprefix("'"), int(seed), int(steps), *map(float, figures))
            for task, algorithm, seed, steps, *figures in lines
        ]
    except (ValueError, TypeError) as error:
        raise UsageError(f"{path} is not a benchmark's table: {error}") from error


def group(rows: Iterable[Row]) -> Curves:
    curves: Curves = defaultdict(lambda: defaultdict(lambda: defaultdict(list)))
    for row in rows:
        curves[row.task][row.algorithm][row.seed].append(row)
    return curves


def interquartile_mean(scores: np.ndarray) -> np.ndarray:
    """Return the mean of the middle half, along the last axis."""
    cut = scores.shape[-1] // 4
    return np.sort(scores)[..., cut : scores.shape[-1] - cut].mean(-1)


def bootstrap_interval(scores_by_task: Sequence[Sequence[float]]) -> tuple[float, float]:
    """Return the interquartile mean's 95% interval, resampling seeds within each task (Agarwal et al., 2021)."""
    rng = np.random.default_rng(0)
    resampled = np.hstack([rng.choice(scores, (N_RESAMPLES, len(scores))) for scores in scores_by_task])
    low, high = np.percentile(interquartile_mean(resampled), [2.5, 97.5])
    return float(low), float(high)


def summarize(rows: Iterable[Row]) -> str:
    """Return two Markdown tables: each task's final scores, and each algorithm's over its tasks."""
    per_task = [["task", "algorithm", "cloned", "final", "each seed", "largest fall", "seconds", f"to {GOAL}"]]
    finals: dict[str, list[list[float]]] = defaultdict(list)
    for task, algorithms in group(rows).items():
        for algorithm, seeds in algorithms.items():
            runs = [seeds[seed] for seed in sorted(seeds)]
            final = [run[-1].score for run in runs]
            finals[algorithm].append(final)
            fall = max(row.score - run[-1].score for run in runs for row in run)
            cloned, seconds = np.mean([(run[0].score, run[-1].seconds) for run in runs], 0)
            each = ", ".join(f"{score:.2f}" for score in final)
            figures = [f"{cloned:.2f}", f"{np.mean(final):.3f}", each, f"{fall:.2f}", f"{seconds:.0f}"]
            per_task.append([task, algorithm, *figures, _cost_of_goal(runs)])

    overall = [["algorithm", "tasks", "interquartile mean", "95% interval"]]
    for algorithm, scores in finals.items():
        # One seed shows no spread, and resampling it would claim certainty.
        has_spread = all(len(seeds) > 1 for seeds in scores)
        interval = "{:.3f} to {:.3f}".format(*bootstrap_interval(scores)) if has_spread else "needs two seeds a task"
        overall.append([algorithm, str(len(scores)), f"{interquartile_mean(np.hstack(scores)):.3f}", interval])
    return f"{_markdown(per_task)}\n{_markdown(overall)}"


def _cost_of_goal(runs: list[list[Row]]) -> str:
    """Return the mean steps and seconds until an evaluation reaches the goal. A run that never does counts whole."""
    ends = [next((row for row in run if row.score >= GOAL), run[-1]) for run in runs]
    n_missed = sum(row.score < GOAL for row in ends)
    if n_missed == len(runs):
        return "never"
    steps, seconds = np.mean([(row.steps, row.seconds) for row in ends], 0)
    return f"{steps / 1000:,.0f}k steps, {seconds:.0f} s" + (f" ({n_missed} never)" if n_missed else "")


def _markdown(lines: list[list[str]]) -> str:
    escapes = str.maketrans({mark: f"&#{ord(mark)};" for mark in "|<&[*`\\"})
    lines = [lines[0], ["---"] * len(lines[0]), *lines[1:]]
    return "".join(f"| {' | '.join(cell.translate(escapes) for cell in line)} |\n" for line in lines)


def plot_curves(rows: Sequence[Row], path: Path, against: str) -> None:
    """Draw one panel a task and one line a run, against ``"steps"`` or ``"seconds"``."""
    curves = group(rows)
    n_columns = min(PLOT_COLUMNS, len(curves))
    n_rows = -(-len(curves) // n_columns)
    figure_class: Callable = require("matplotlib.figure", "matplotlib", "A plot").Figure
    figure = figure_class(figsize=(max(5, 2.9 * n_columns), 2.2 * n_rows + 0.4), layout="constrained")
    colours = {name: f"C{index}" for index, name in enumerate(dict.fromkeys(row.algorithm for row in rows))}
    lines = {}
    for index, (task, algorithms) in enumerate(curves.items()):
        axes = figure.add_subplot(n_rows, n_columns, index + 1)
        for algorithm, seeds in algorithms.items():
            for run in seeds.values():
                points = [getattr(row, against) for row in run], [row.score for row in run]
                (lines[algorithm],) = axes.plot(*points, ".-", color=colours[algorithm], linewidth=1, alpha=0.8)
        axes.axhline(1, color="grey", linewidth=0.6, linestyle=":")
        axes.set(title=task.replace("$", r"\$"), xlabel=against, ylabel="" if index % n_columns else "score")
        axes.locator_params(nbins=4)
    names = [name.replace("$", r"\$") for name in lines]
    figure.legend(lines.values(), names, loc="outside upper center", ncols=len(lines), frameon=False)
    with atomically(path) as partial:
        figure.savefig(partial, dpi=90)


def write_report(rows: Sequence[Row], folder: Path) -> str:
    """Write the summary and both sets of curves, and return the summary."""
    summary = summarize(rows)
    with atomically(folder / "summary.md") as partial:
        partial.write_text(summary, encoding="utf-8")
    for against in ("steps", "seconds"):
        plot_curves(rows, folder / f"curves-by-{against}.png", against)
    return summary
