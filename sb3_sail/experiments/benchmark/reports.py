"""A benchmark's raw table, and the summary and curves that are made from it."""

import csv
import io
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from scipy.special import stdtrit

from sb3_sail.experiments.errors import reading
from sb3_sail.experiments.evaluation import format_mean
from sb3_sail.experiments.files import write_text
from sb3_sail.experiments.media.plots import drawing

GOAL = 0.9
N_RESAMPLES = 2000
ONE_SEED = "needs two seeds a task"
PLOT_COLUMNS = 4
REPORT_FILES = ("results.csv", "summary.md", "curves-by-steps.png", "curves-by-seconds.png")
# A spreadsheet would run a cell that starts so, and some skip blanks first.
FORMULA_START = re.compile(r"[=+\-@'\s\x00-\x1f]")
# What Markdown would read as markup or as the end of a line. An underscore inside a word is neither.
MARKUP = re.compile(r"[|<&[*`~\\\x00-\x1f\x85\u2028\u2029]|(?<![^\W_])_|_(?![^\W_])")


class Row(NamedTuple):
    """One evaluation of one run. ``seconds`` counts cloning and learning, and not evaluations."""

    task: str
    algorithm: str
    seed: int
    steps: int
    seconds: float
    mean_return: float
    score: float
    success_rate: float | None = None


# By task, then algorithm, then seed: the evaluations in order.
Curves = dict[str, dict[str, dict[int, list[Row]]]]


def write_rows(rows: Iterable[Row], path: Path) -> None:
    text = io.StringIO()
    for row in rows:
        names = ["'" + name if FORMULA_START.match(name) else name for name in row[:2]]
        # Some spreadsheets also start a cell at a tab or a semicolon, and a row at a carriage return.
        quoting: Any = csv.QUOTE_NONNUMERIC if re.search(r"[\t;\r]", "".join(names)) else csv.QUOTE_MINIMAL
        csv.writer(text, lineterminator="\n", quoting=quoting).writerow([*names, *row[2:]])
    write_text(path, ",".join(Row._fields) + "\n" + text.getvalue())


def read_rows(path: Path) -> list[Row]:
    with reading(path, "a benchmark's table"), path.open(encoding="utf-8-sig", newline="") as file:
        header, *lines = filter(None, csv.reader(file))
        if tuple(header) not in (Row._fields, Row._fields[:-1]):
            raise ValueError(f"its columns are not {', '.join(Row._fields)}")
        rows = []
        for task, algorithm, seed, steps, seconds, mean_return, score, *rest in lines:
            figures = float(seconds), float(mean_return), float(score), float(rest[0]) if any(rest) else None
            rows.append(Row(task.removeprefix("'"), algorithm.removeprefix("'"), int(seed), int(steps), *figures))
        return rows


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


def t_interval(values_by_task: Sequence[Sequence[float]]) -> tuple[float, float]:
    """Return the 95% interval of the mean of the tasks' means. The tasks are fixed, so only seeds add noise."""
    sizes = np.array([len(values) for values in values_by_task])
    variances = np.array([np.var(values, ddof=1) for values in values_by_task]) / sizes
    # Welch and Satterthwaite's degrees of freedom, since tasks differ in noise. For one task they are n - 1.
    freedom = variances.sum() ** 2 / (variances**2 / (sizes - 1)).sum() if variances.any() else 1
    mean, margin = _mean_over_tasks(values_by_task), stdtrit(freedom, 0.975) * np.sqrt(variances.sum()) / len(sizes)
    return float(mean - margin), float(mean + margin)


def summarize(rows: Sequence[Row]) -> str:
    """Return Markdown tables: each task's final scores, each algorithm's over its tasks, and paired differences."""
    per_task = [["task", "algorithm", "cloned", "final", "each seed", "largest fall", "seconds", f"to {GOAL}"]]
    has_goals = any(row.success_rate is not None for row in rows)
    per_task[0] += ["success rate"] * has_goals
    finals: dict[str, list[list[float]]] = defaultdict(list)
    for task, algorithms in group(rows).items():
        for algorithm, seeds in algorithms.items():
            runs = [seeds[seed] for seed in sorted(seeds)]
            final = [run[-1].score for run in runs]
            finals[algorithm].append(final)
            fall = max(row.score - run[-1].score for run in runs for row in run)
            cloned, seconds = np.mean([(run[0].score, run[-1].seconds) for run in runs], 0)
            each = ", ".join(f"{score:.2f}" for score in final)
            figures = [f"{cloned:.2f}", format_mean(final), each, f"{fall:.2f}", f"{seconds:.0f}"]
            rates = [rate for run in runs if (rate := run[-1].success_rate) is not None]
            success = [format_mean(rates) if rates else ""] * has_goals
            per_task.append([task, algorithm, *figures, _cost_of_goal(runs), *success])

    overall = [["algorithm", "tasks", "mean", "interquartile mean", "95% interval"]]
    for algorithm, scores in finals.items():
        means = f"{_mean_over_tasks(scores):.3f}", f"{interquartile_mean(np.hstack(scores)):.3f}"
        interval = "{:.3f} to {:.3f}".format(*bootstrap_interval(scores)) if _has_spread(scores) else ONE_SEED
        overall.append([algorithm, str(len(scores)), *means, interval])
    tables = [per_task, overall, _paired_table(group(rows), *finals)] if len(finals) > 1 else [per_task, overall]
    return "\n".join(map(_markdown, tables))


def _paired_table(curves: Curves, first: str, *others: str) -> list[list[str]]:
    """Compare each other algorithm's final scores with the first one's, on the tasks and seeds that both have."""

    def figures(gains: list[list[float]]) -> list[str]:
        if not gains:
            return ["0", "", "no task and seed in common"]
        interval = "{:+.3f} to {:+.3f}".format(*t_interval(gains)) if _has_spread(gains) else ONE_SEED
        return [str(sum(map(len, gains))), f"{_mean_over_tasks(gains):+.3f}", interval]

    table = [["task", "algorithm", "pairs", f"difference from {first}", "95% interval"]]
    for other in others:
        shared = []
        for task, algorithms in curves.items():
            base, runs = algorithms.get(first, {}), algorithms.get(other, {})
            if gains := [runs[seed][-1].score - base[seed][-1].score for seed in runs if seed in base]:
                table.append([task, other, *figures([gains])])
                shared.append(gains)
        table.append(["all shared tasks", other, *figures(shared)])
    return table


def _mean_over_tasks(values_by_task: Sequence[Sequence[float]]) -> float:
    return float(np.mean([np.mean(values) for values in values_by_task]))


def _has_spread(values_by_task: Sequence[Sequence[float]]) -> bool:
    """One seed shows no spread, and an interval made from it would claim certainty."""
    return all(len(values) > 1 for values in values_by_task)


def _cost_of_goal(runs: list[list[Row]]) -> str:
    """Return the mean steps and seconds until an evaluation reaches the goal. A run that never does counts whole."""
    ends = [next((row for row in run if row.score >= GOAL), run[-1]) for run in runs]
    n_missed = sum(row.score < GOAL for row in ends)
    if n_missed == len(runs):
        return "never"
    steps, seconds = np.mean([(row.steps, row.seconds) for row in ends], 0)
    return f"{steps / 1000:,.0f}k steps, {seconds:.0f} s" + (f" ({n_missed} never)" if n_missed else "")


def _markdown(lines: list[list[str]]) -> str:
    header, *rows = ([MARKUP.sub(lambda mark: f"&#{ord(mark[0])};", cell) for cell in line] for line in lines)
    return "".join(f"| {' | '.join(line)} |\n" for line in [header, ["---"] * len(header), *rows])


def plot_curves(rows: Sequence[Row], path: Path, against: str) -> None:
    """Draw one panel a task and one line a run, against ``"steps"`` or ``"seconds"``."""
    curves = group(rows)
    n_columns = min(PLOT_COLUMNS, len(curves))
    n_rows = -(-len(curves) // n_columns)
    colours = {name: f"C{index}" for index, name in enumerate(dict.fromkeys(row.algorithm for row in rows))}
    lines = {}
    with drawing(path, max(5, 2.9 * n_columns), 2.2 * n_rows + 0.4) as figure:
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


def write_report(rows: Sequence[Row], folder: Path) -> str:
    """Write the summary and both sets of curves, and return the summary."""
    summary = summarize(rows)
    write_text(folder / "summary.md", summary)
    for against in ("steps", "seconds"):
        plot_curves(rows, folder / f"curves-by-{against}.png", against)
    return summary
