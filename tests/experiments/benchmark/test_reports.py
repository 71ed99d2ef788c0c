import csv

import numpy as np
import pytest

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
    lines = reports.summarize(rows).splitlines()
    assert lines[2].endswith("| 15k steps, 6 s (1 never) |") and lines[3].endswith("| never |")
    assert lines[-2].endswith("| 0.300 to 0.990 |") and lines[-1].endswith("| needs two seeds a task |")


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
