import importlib
import json
import shlex
import sys
from dataclasses import dataclass
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest

from sb3_sail import Demonstrations
from sb3_sail.cli import main

HERE = Path(__file__).parent
QUICK = "--set pretrain_steps=20 --set n_steps=16 --set n_epochs=1 --n-envs 2 --eval-episodes 2 --no-progress"


@dataclass
class Outcome:
    status: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)


@pytest.fixture(scope="session")
def toy_envs():
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(HERE)
        return importlib.import_module("toy_envs")


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    """Run a command line in this process, in an empty folder. It must end with the given status."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))

    def run(line, status=0):
        capsys.readouterr()
        outcome = Outcome(main(shlex.split(line)), *capsys.readouterr())
        assert outcome.status == status, outcome.err
        return outcome

    return run


@pytest.fixture
def refused(command):
    """Run a command line that must fail, and return its one line of complaint."""

    def run(line, status=1):
        expected = ("a chatty environment", "warning: The demonstrated actions never change")  # The toys' own.
        lines = [text for text in command(line, status).err.splitlines() if not text.startswith(expected)]
        assert len(lines) == 1 and lines[0].startswith("error: "), lines
        return lines[0]

    return run


@pytest.fixture(scope="session")
def line_demos(toy_envs, tmp_path_factory):
    path = tmp_path_factory.mktemp("demos") / "line.npz"
    Demonstrations.record(lambda _: np.array([0.5]), gym.make("Line-v0"), 3, seed=0).save(path)
    return path


@pytest.fixture(scope="session")
def quick():
    return QUICK


@pytest.fixture(scope="session")
def train_line(line_demos):
    """The start of a command that trains in a fraction of a second, in four rollouts."""
    return f"train --env Line-v0 --import toy_envs --demos {shlex.quote(str(line_demos))} --steps 128 {QUICK}"


@pytest.fixture(scope="session")
def line_run(train_line, tmp_path_factory):
    """A finished run under VecNormalize, for tests that only read it."""
    path = tmp_path_factory.mktemp("runs") / "line"
    assert main([*shlex.split(train_line), "--normalize", "--out", str(path)]) == 0
    return path
