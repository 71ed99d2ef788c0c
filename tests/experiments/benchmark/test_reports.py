import csv

import numpy as np
import pytest
from scipy import stats

from sb3_sail.experiments.benchmark import reports
from sb3_sail.experiments.benchmark.reports import Row


def test_the_interquartile_mean_and_its_interval():
    assert reports.interquartile_mean(np.array([100, 1, 2, 3, 6, -50, 0, 7])) == 3
    # Seeds are resampled within a task, so differences between tasks add no spread.
    assert reports.bootstrap_interval([[0, 0], [1, 1]]) == (0.5, 0.5)
    # For normal scores, the standard error of the 25% trimmed mean is 1.09 / sqrt(n).
    low, high = reports.bootstrap_interval([np.random.default_rng(0).normal(size=1600)])
    assert high - low == pytest.approx(2 * 1.96 * 1.09 / 40, rel=0.12)


def test_the_summary_counts_a_run_that_misses_the_goal_whole_and_gives_one_seed_no_interval():
    curves = {("a", 0): [0.1, 0.95, 0.99], ("a", 1): [0.1, 0.2, 0.3], ("b", 0): [0.1, 0.2, 0.3]}
    rows = [Row("t", *key, 10_000 * t, 4.0 * t, 0.0, x) for key in curves for t, x in enumerate(curves[key])]
    lines, overall, _ = map(str.splitlines, reports.summarize(rows).split("\n\n"))
    assert lines[2].endswith("| 15k steps, 6 s (1 never) |") and lines[3].endswith("| never |")
    assert overall[-2].endswith("| 0.300 to 0.990 |") and overall[-1].endswith("| needs two seeds a task |")


def tables(finals, path):
    """The cells of the summary's tables, from a results.csv with those final scores by task, algorithm and seed."""
    runs = [(*names, seed, score) for names, scores in finals.items() for seed, score in scores.items()]
    rows = [Row(*run[:3], steps, 0.0, 0.0, run[3] * steps) for run in runs for steps in (0, 1)]
    reports.write_rows(rows, path / "results.csv")
    parts = reports.summarize(reports.read_rows(path / "results.csv")).split("\n\n")
    return [[line[2:-2].split(" | ") for line in part.splitlines()] for part in parts]


def test_algorithms_are_compared_with_the_first_on_the_seeds_that_both_have(tmp_path):
    finals = {
        ("hop", "old"): {0: 0.1, 1: 0.5, 2: 0.9, 3: 0.5},
        ("hop", "new"): {2: 1.2, 0: 0.2, 1: 0.7, 4: 0.3},
        ("run", "new"): {0: 0.2, 1: 0.7},
        ("run", "old"): {0: 0.3, 1: 0.6},
        ("fly", "old"): {0: 0.8},
    }
    _, overall, paired = tables(finals, tmp_path)
    assert [line[:3] for line in overall[2:]] == [["old", "3", "0.583"], ["new", "2", "0.525"]]
    hop, run = stats.ttest_rel([0.2, 0.7, 1.2], [0.1, 0.5, 0.9]), stats.ttest_rel([0.2, 0.7], [0.3, 0.6])
    assert paired[0][3] == "difference from old"
    assert paired[2] == ["hop", "new", "3", "+0.200", "{:+.3f} to {:+.3f}".format(*hop.confidence_interval())]
    assert paired[3][4] == "{:+.3f} to {:+.3f}".format(*run.confidence_interval())
    # Half the sum of two means is half the difference that Welch's test gives, once one of them is negated.
    low, high = stats.ttest_ind([0.1, 0.2, 0.3], [0.1, -0.1], equal_var=False).confidence_interval()
    assert paired[4:] == [["all shared tasks", "new", "5", "+0.100", f"{low / 2:+.3f} to {high / 2:+.3f}"]]


@pytest.mark.filterwarnings("error")
def test_differences_between_tasks_are_no_noise():
    assert reports.t_interval([[0, 0], [1, 1, 1]]) == (0.5, 0.5)
    # Each mean has variance 1, so theirs has 1 / 3. With three degrees of freedom, t is 3.182.
    margin = 3.182 / 3**0.5
    assert reports.t_interval([[0, 2], [10, 12], [20, 22]]) == pytest.approx((11 - margin, 11 + margin), abs=1e-3)


def test_a_comparison_says_what_it_lacks(tmp_path):
    finals = {("hop", "a"): {0: 0.5}, ("hop", "b"): {0: 0.25, 1: 1.0}, ("hop", "c"): {1: 1.0}}
    assert tables(finals, tmp_path)[2][2:] == [
        ["hop", "b", "1", "-0.250", "needs two seeds a task"],
        ["all shared tasks", "b", "1", "-0.250", "needs two seeds a task"],
        ["all shared tasks", "c", "0", "", "no task and seed in common"],
    ]
    assert len(tables({("hop", "a"): {0: 0.5}}, tmp_path)) == 2


@pytest.mark.parametrize(
    ("label", "cell", "markdown"),
    [
        ("\t=1+1", "'\t=1+1", "&#9;=1+1"),
        (" =1", "' =1", " =1"),
        ("\r=1", "'\r=1", "&#13;=1"),
        ("a\n# b", "a\n# b", "a&#10;# b"),
        ("_a_b_", "_a_b_", "&#95;a_b&#95;"),
    ],
)
def test_a_label_stays_text(tmp_path, label, cell, markdown):
    rows = [Row(label, "a", 0, 0, 0.0, 0.0, 0.0)]
    reports.write_rows(rows, tmp_path / "table.csv")
    with open(tmp_path / "table.csv", newline="") as file:
        assert [line[0] for line in csv.reader(file)] == ["task", cell]
    assert reports.read_rows(tmp_path / "table.csv") == rows
    assert reports.summarize(rows).splitlines()[2].startswith(f"| {markdown} | a |")
