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

from sb3_sail import SAIL, ReplaySAIL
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
    monkeypatch.setattr("sb3_sail.experiments.checkpointer.ECHO_SECONDS", -1)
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
def test_a_run_resumes_after_kill_9(command, train_line, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parent), prepend=os.pathsep)
    arguments = shlex.split(f"{train_line} --env-arg interrupt_at=40 --out run")
    environment = os.environ | {"TOY_SIGNAL": "SIGKILL"}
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


def test_a_finished_run_is_extended_and_keeps_its_earlier_result(command, line_run, monkeypatch):
    shutil.copytree(line_run, "run", ignore=shutil.ignore_patterns("checkpoints"))
    record = Path("run/run.yml")
    record.write_text(record.read_text().replace("env_kwargs: {}", "env_kwargs: {interrupt_at: 20}"))
    with monkeypatch.context() as patch:
        patch.setenv("TOY_SIGNAL", "SIGINT")
        assert "Saved at 160 steps" in command("train --resume run --steps 256 --no-progress", status=130).err
    assert not RunFolder("run").is_finished()
    command("train --resume run --no-progress")
    assert progress("run") == [*WHOLE_RUN, (3, 192), (4, 256)]
    assert SAIL.load("run/model.zip").num_timesteps == 256
    earlier = command("evaluate run --checkpoint 128 --episodes 2 --json").json
    # Resuming resets the environments, which moves the statistics by about a billionth.
    assert earlier["returns"] == pytest.approx(RunFolder(line_run).evaluations()[-1]["returns"], rel=1e-6)


def test_a_resumed_run_has_its_replay_buffer(command, line_demos, monkeypatch):
    buffers, learn = [], ReplaySAIL.learn

    def watched(model, *arguments, **keywords):
        buffers.append(model.replay_buffer)
        return learn(model, *arguments, **keywords)

    monkeypatch.setattr(ReplaySAIL, "learn", watched)
    small = "--n-envs 1 --eval-episodes 1 --set pretrain_steps=1 --set buffer_size=1000 --no-progress"
    command(f"train --env Line-v0 --demos {line_demos} --algo replay-sail --steps 24 {small} --out run")
    (file,) = Path("run").rglob("replay_buffer.npz")
    with np.load(file, allow_pickle=False) as stored:
        assert file.parent.name == "0000000024" and len(stored["observations"]) == 24
    command("train --resume run --steps 32 --no-progress")
    first, second = buffers
    assert (first.size(), second.size()) == (24, 32)
    np.testing.assert_array_equal(second.next_observations[:24], first.next_observations[:24])
    # The episode that the stop cut short must not run on into the next.
    assert np.flatnonzero(second.dones[:, 0] * second.timeouts[:, 0]).tolist() == [9, 19, 23]


@pytest.mark.parametrize("deleted", ["nothing", "checkpoints", "0000000128"])
def test_a_finished_run_is_scored_by_its_model_and_never_trained_again(command, line_run, deleted):
    shutil.copytree(line_run, "run", ignore=shutil.ignore_patterns(deleted))
    figures = command("evaluate run --episodes 2 --json").json
    assert (figures["steps"], figures["returns"]) == (128, RunFolder("run").evaluations()[-1]["returns"])
    assert "Final return" in command("train --resume run").out
    command("train --resume run --steps 128")
    for name in ("model.zip", "evaluations.json"):
        assert Path("run", name).read_bytes() == (line_run / name).read_bytes()


def test_resume_refuses_new_settings_and_a_busy_folder(refused, line_run):
    assert "--seed cannot be used with --resume" in refused(f"train --resume {line_run} --seed 0")
    assert "cannot be below its present one, 128" in refused(f"train --resume {line_run} --steps 5")
    assert RunFolder(line_run).settings.steps == 128
    with RunFolder(line_run).locked():
        assert "another process" in refused(f"train --resume {line_run}")
