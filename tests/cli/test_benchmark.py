import os
import shutil
from pathlib import Path

import pytest

from sb3_sail.experiments.benchmark import jobs as benchmark
from sb3_sail.experiments.benchmark import reports
from sb3_sail.experiments.benchmark.reports import Row
from sb3_sail.experiments.run_folder import RunFolder

SETTINGS = """
seeds: [3]
common: {import: toy_envs, steps: 64, n_envs: 2, eval_episodes: 1, set: {pretrain_steps: 5, n_steps: 8}}
tasks:
  line: {env: Line-v0, demos: line.npz, env_arg: {pay: 2}, expert: 20, random: -5}
  lost: {env: Line-v0, demos: lost.npz, expert: 1, random: 0}
algorithms:
  plain:
"""


@pytest.fixture
def settings(command, line_demos, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parent), prepend=os.pathsep)
    Path("suite").mkdir()
    shutil.copy(line_demos, "suite/line.npz")
    Path("suite/settings.yml").write_text(SETTINGS)
    return Path("suite/settings.yml")


def test_a_failure_stops_nothing_and_a_finished_run_is_not_repeated(command, refused, settings, monkeypatch):
    calls, execute = [], benchmark._execute
    monkeypatch.setattr(benchmark, "_execute", lambda *call: (calls.append(call), execute(*call))[1])
    Path("typer.py").write_text("raise SystemExit('a module in the current folder was run')")
    outcome = command(f"benchmark {settings} --out out --processes 1 --import toy_envs", status=1)
    assert "lost, plain, seed 3: failed: lost.npz: there is no such file" in outcome.out
    run = RunFolder("out/line/plain/seed-3")
    assert run.settings.task.env_kwargs == {"pay": 2} and run.settings.seed == 3
    rows = reports.read_rows(Path("out/results.csv"))
    expected = [(evaluation["mean_return"] + 5) / 25 for evaluation in run.evaluations()]
    assert [row.score for row in rows] == pytest.approx(expected, abs=1e-3)
    assert [row.steps for row in rows] == [0, 16, 32, 48, 64] and rows[0].seconds < rows[-1].seconds
    assert all(Path("out", name).exists() for name in ("summary.md", "curves-by-steps.png", "curves-by-seconds.png"))

    assert "1 of 1 runs are already finished" in command(f"benchmark {settings} --out out --task line").out
    # The same call as at first, which is how Ray retries, goes on with the run.
    final = (run.path / "model.zip").read_bytes()
    (run.path / "model.zip").unlink()
    assert execute(*calls[0]) is None
    assert (run.path / "model.zip").read_bytes() == final
    settings.write_text(SETTINGS.replace("pay: 2", "pay: 3"))
    assert "other settings" in refused(f"benchmark {settings} --out out")


def test_a_goal_task_is_scored_by_its_success_rate(command, settings):
    goal = SETTINGS.replace("{pay: 2}, expert: 20, random: -5", "{goal_key: success}, eval_episodes: 5, steps: 0")
    settings.write_text(goal)
    assert "| success rate |" in command(f"benchmark {settings} --out out --task line").out
    (row,) = reports.read_rows(Path("out/results.csv"))
    assert row.score == row.success_rate == RunFolder("out/line/plain/seed-3").evaluations()[0]["success_rate"] > 0


def test_no_report_is_replaced_unasked(command, refused, settings):
    Path("out").mkdir()
    table = "task,algorithm,seed,steps,seconds,mean_return,score\n{},SAIL,0,0,3.1,690.2,0.183\n"
    Path("out/results.csv").write_text(table.format("Hopper"))
    Path("other.csv").write_text(table.format("Ant"))
    assert "--overwrite" in refused("benchmark other.csv --out out")
    assert "--overwrite" in refused(f"benchmark {settings} --out out")
    command("benchmark out/results.csv --out out")
    assert "summary.md already exists" in refused("benchmark out/results.csv --out out")
    assert Path("out/results.csv").read_text() == table.format("Hopper")
    command("benchmark other.csv --out out --overwrite")
    assert "| Ant | SAIL | 0.18 | 0.183 |" in Path("out/summary.md").read_text()


def test_on_a_local_ray(command, settings, monkeypatch):
    monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "0")
    # Ray's switch for a single machine: it then listens on loopback only.
    monkeypatch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")
    command(f"benchmark {settings} --out out --task line --ray local")
    assert RunFolder("out/line/plain/seed-3").is_finished()


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("seeds: [3]", "seeds: 3", "`seeds`"),
        ("seeds", "sedes", "no keys but"),
        ("seeds: [3]", "format_version: 2", "upgrade"),
        ("expert: 20,", "", "`expert`"),
        ("  plain:", "  ../plain:", "cannot be a path"),
        ("  plain:", "  - plain", "`algorithms`"),
        ("steps: 64", "stesp: 64", "--stesp"),
        ("[3]", "[3", "not YAML"),
    ],
)
def test_bad_settings_are_refused_before_any_run(refused, settings, old, new, cause):
    settings.write_text(SETTINGS.replace(old, new))
    assert cause in refused(f"benchmark {settings} --out out")
    assert not Path("out").exists()


def test_a_report_from_a_table_whose_names_stay_text(command):
    curves = {0: [0.1, 0.9, 0.6], 1: [0.3, 0.5, 1.0]}
    rows = [Row("=a|$", "<b>", seed, t, 10.0 * t, 0.0, x) for seed in curves for t, x in enumerate(curves[seed])]
    reports.write_rows(rows, Path("table.csv"))
    assert "\n'=a" in Path("table.csv").read_text() and reports.read_rows(Path("table.csv")) == rows
    printed = command("benchmark table.csv --out out").out
    assert "| =a&#124;$ | &#60;b> | 0.20 | 0.800 +/- 0.200 | 0.60, 1.00 | 0.30 | 20 |" in printed


def test_rows_that_are_run_one_at_a_time_add_up(command, settings):
    settings.write_text(SETTINGS.replace("steps: 64", "steps: 0"))
    for seed in (4, 5, 4):
        command(f"benchmark {settings} --out out --task line --seed {seed}")
    assert sorted(row.seed for row in reports.read_rows(Path("out/results.csv"))) == [4, 5]
