import os
import shlex
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch as th

from sb3_sail import SAIL
from sb3_sail.experiments.run_folder import RunFolder

WHOLE_RUN = [(0, 0), (1, 32), (2, 64), (3, 96), (4, 128)]


def progress(path):
    return [(row["quarter"], row["steps"]) for row in RunFolder(path).evaluations()]


@pytest.mark.parametrize("name", ["SIGINT", "SIGTERM"])
def test_a_signal_saves_and_the_run_goes_on_without_its_source(command, train_line, line_demos, monkeypatch, name):
    handler = signal.getsignal(signal.Signals[name])
    shutil.copy(line_demos, "moved.npz")
    line = train_line.replace(shlex.quote(str(line_demos)), "moved.npz")
    with monkeypatch.context() as patch:
        patch.setenv("TOY_SIGNAL", name)
        # In the fourth of eight rollouts, where no evaluation has left a checkpoint.
        stopped = command(f"{line} --steps 256 --env-arg interrupt_at=55 --normalize --out run", status=130)
    assert "Saved at 96 steps. Go on with: sb3-sail train --resume run" in stopped.err
    assert signal.getsignal(signal.Signals[name]) is handler
    assert command("evaluate run --json").json["steps"] == 96
    statistics = RunFolder("run").checkpoint().load_normalization().statistics[""]

    Path("moved.npz").unlink()
    command("train --resume run --no-progress")
    assert progress("run") == [(0, 0), (1, 64), (2, 128), (3, 192), (4, 256)]
    assert [checkpoint.steps for checkpoint in RunFolder("run").checkpoints()] == [0, 64, 128, 192, 256]
    after = RunFolder("run").checkpoint().load_normalization().statistics[""]
    # SAIL pins the statistics to the demonstrations; a fresh wrapper would have drifted to the visited states.
    np.testing.assert_allclose(after.mean, statistics.mean, rtol=1e-4)


def test_a_second_signal_stops_at_once(command, train_line, monkeypatch):
    # Each of the two environments raises one.
    monkeypatch.setenv("TOY_SIGNAL", "SIGINT")
    monkeypatch.setattr("sb3_sail.experiments.keeper.ECHO_SECONDS", -1)
    stopped = command(f"{train_line} --steps 256 --env-arg interrupt_at=55 --out run", status=130)
    assert "Saved at 64 steps" in stopped.err


def test_resuming_goes_on_from_the_saved_weights(command, train_line, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv("TOY_SIGNAL", "SIGINT")
        command(f"{train_line} --env-arg interrupt_at=20 --set learning_rate=0.0 --out run", status=130)
    saved = RunFolder("run").checkpoint().load_model().policy.action_net.weight
    settings = Path("run/run.yml")
    # A run that started again would now clone to other weights.
    settings.write_text(settings.read_text().replace("seed: 0", "seed: 1"))
    command("train --resume run --no-progress")
    assert th.equal(SAIL.load("run/model.zip").policy.action_net.weight, saved)


def test_a_run_resumes_from_its_state_just_before_every_rename(command, train_line, monkeypatch):
    """Files only ever appear by a rename, so these are all the states that a kill can leave."""
    snapshots = []

    def after_a_snapshot(rename):
        def wrapped(source, target):
            snapshots.append(shutil.copytree("run", f"killed-{len(snapshots)}"))
            return rename(source, target)

        return wrapped

    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", after_a_snapshot(Path.replace))
        patch.setattr(Path, "rename", after_a_snapshot(Path.rename))
        command(f"{train_line} --steps 64 --set pretrain_steps=1 --out run")
    assert len(snapshots) >= 9

    command(f"{train_line} --steps 0 --out {snapshots[0]}")
    for snapshot in snapshots[1:]:
        command(f"train --resume {snapshot} --no-progress")
        assert progress(snapshot) == [(0, 0), (2, 32), (4, 64)]
        assert SAIL.load(Path(snapshot, "model.zip")).num_timesteps == 64
        assert not list(Path(snapshot, "checkpoints").glob(".*"))


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no SIGKILL")
def test_a_run_resumes_after_kill_9(command, train_line):
    arguments = shlex.split(f"{train_line} --env-arg interrupt_at=40 --out run")
    environment = os.environ | {"TOY_SIGNAL": "SIGKILL", "PYTHONPATH": str(Path(__file__).parent)}
    killed = subprocess.run([sys.executable, "-m", "sb3_sail", *arguments], env=environment, capture_output=True)
    assert killed.returncode == -signal.SIGKILL, killed.stderr
    assert progress("run") == WHOLE_RUN[:3]
    command("train --resume run")
    assert progress("run") == WHOLE_RUN


def test_checkpoints_follow_the_clock_and_old_ones_are_dropped(command, train_line, monkeypatch):
    saved, save = [], SAIL.save
    monkeypatch.setattr(SAIL, "save", lambda model, path: (saved.append(model.num_timesteps), save(model, path)))
    command(f"{train_line} --steps 256 --checkpoint-seconds 0 --out run")
    assert saved == list(range(0, 257, 32))
    assert [checkpoint.steps for checkpoint in RunFolder("run").checkpoints()] == [0, 64, 128, 192, 256]


def test_resuming_a_finished_run_changes_nothing(command, line_run):
    shutil.copytree(line_run, "run")
    assert "Final return" in command("train --resume run").out
    for name in ("model.zip", "evaluations.json"):
        assert Path("run", name).read_bytes() == (line_run / name).read_bytes()


def test_resume_refuses_new_settings_and_a_busy_folder(refused, line_run):
    assert "--steps, --seed cannot be used with --resume" in refused(f"train --resume {line_run} --steps 5 --seed 0")
    with RunFolder(line_run).locked():
        assert "another process" in refused(f"train --resume {line_run}")
