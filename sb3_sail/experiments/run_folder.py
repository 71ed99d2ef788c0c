"""A run on disk. Every file in it appears whole or not at all, so the process may be killed at any moment."""

import json
import platform
import re
import shutil
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, replace
from datetime import datetime
from functools import cached_property
from importlib.metadata import PackageNotFoundError, version
from itertools import count
from pathlib import Path
from typing import Any

import torch as th
import yaml
from filelock import FileLock, Timeout
from stable_baselines3.common.base_class import BaseAlgorithm

from sb3_sail.demonstrations import Demonstrations
from sb3_sail.experiments.algorithms import algorithm_class
from sb3_sail.experiments.errors import UsageError, reading
from sb3_sail.experiments.files import PARTIAL_PREFIX, atomically, write_text
from sb3_sail.experiments.model_files import load_model, saved_steps
from sb3_sail.experiments.normalization import Normalization
from sb3_sail.experiments.replay_files import fill_buffer, save_buffer
from sb3_sail.experiments.runtime import check_device
from sb3_sail.experiments.settings import TrainSettings
from sb3_sail.experiments.trust import Trust

# Covers the layout, run.yml and evaluations.json. Models, demonstrations and statistics carry their own.
FORMAT_VERSION = 1
RUN_FILE = "run.yml"
LOCK_FILE = ".lock"
MODEL_FILE = "model.zip"
NORMALIZATION_FILE = "normalization.npz"
BUFFER_FILE = "replay_buffer.npz"
PACKAGES = ("sb3-sail", "stable-baselines3", "gymnasium", "numpy", "mujoco", "ale-py", "box2d")


@dataclass(frozen=True)
class Checkpoint:
    """A folder with a model, and with the statistics and the replay buffer of the same moment where it has them."""

    run: "RunFolder"
    path: Path
    steps: int

    def load_model(self, device: str = "auto", **kwargs: Any) -> Any:
        check_device(device)
        algorithm = algorithm_class(self.run.settings.algo)
        return load_model(algorithm, self.path / MODEL_FILE, self.run.trust, device=device, **kwargs)

    def load_normalization(self) -> Normalization | None:
        path = self.path / NORMALIZATION_FILE
        return Normalization.load(path) if path.exists() else None

    def restore_buffer(self, model: BaseAlgorithm) -> None:
        if (buffer := getattr(model, "replay_buffer", None)) is not None and self.steps:
            if (self.path / BUFFER_FILE).exists():
                fill_buffer(buffer, self.path / BUFFER_FILE)
            else:
                warnings.warn(f"{self.path} has no {BUFFER_FILE}, so the replay buffer fills again", stacklevel=1)


class RunFolder:
    """The folder of one run. ``trust`` says what code its files may name."""

    def __init__(self, path: Path | str, trust: Trust | None = None) -> None:
        self.path, self.trust = Path(path), trust or Trust()
        self.tensorboard_path = self.path / "tensorboard"
        self._checkpoints_path = self.path / "checkpoints"
        self._evaluations_path = self.path / "evaluations.json"
        self._demonstrations_path = self.path / "demonstrations.npz"

    @classmethod
    def fresh(cls, settings: TrainSettings) -> "RunFolder":
        """Make an empty folder under ``runs``, named after the task and the time."""
        stem = re.sub(r"[^\w.-]", "-", f"{settings.task.env_id}_{settings.algo}_{datetime.now():%Y%m%d-%H%M%S}")
        for attempt in count(1):
            path = Path("runs", stem if attempt == 1 else f"{stem}_{attempt}")
            with suppress(FileExistsError):
                path.mkdir(parents=True)
                break
        return cls(path)

    def exists(self) -> bool:
        return (self.path / RUN_FILE).is_file()

    def is_finished(self) -> bool:
        """Whether the final model has been saved and evaluated."""
        if not (self.path / MODEL_FILE).exists():
            return False
        steps = saved_steps(self.path / MODEL_FILE)
        with reading(self.path / RUN_FILE, "a run's record"):
            return steps >= self.record()["settings"]["steps"] and steps in self.evaluated_steps()

    def check_unused(self) -> None:
        """Refuse a folder that holds anything but the leavings of a run that was killed before it began."""
        if self.exists():
            raise UsageError(f"{self.path} already holds a run; choose another --out, or go on with --resume")
        leavings = (LOCK_FILE, PARTIAL_PREFIX + RUN_FILE)
        if self.path.is_file() or any(entry.name not in leavings for entry in self.path.glob("*")):
            raise UsageError(f"{self.path} exists and is not an empty folder; choose another --out")

    @contextmanager
    def locked(self, wait: bool = False) -> Iterator[None]:
        """Keep other processes from training here. The system drops the lock when its process dies."""
        self.path.mkdir(parents=True, exist_ok=True)
        try:
            held = FileLock(self.path / LOCK_FILE).acquire(timeout=-1 if wait else 0)
        except Timeout:
            raise UsageError(f"another process is training in {self.path}") from None
        with held:
            yield

    def start(self, settings: TrainSettings, command: str | None) -> None:
        """Record what is about to run."""
        self.check_unused()
        started = datetime.now().astimezone().isoformat(timespec="seconds")
        record = {"format_version": FORMAT_VERSION, "command": command, "started": started}
        self._write_record(record | {"settings": None, "versions": _versions()}, settings)

    def discard(self) -> None:
        """Delete what a run wrote that was refused in its first steps."""
        for folder in (self._checkpoints_path, self.tensorboard_path):
            shutil.rmtree(folder, ignore_errors=True)
        for file in (self._evaluations_path, self._demonstrations_path, self.path / RUN_FILE):
            file.unlink(missing_ok=True)

    def extend(self, steps: int) -> None:
        """Raise the run's total of steps."""
        if steps < (total := self.settings.steps or 0):
            raise UsageError(f"--steps is the run's new total, and cannot be below its present one, {total:,}")
        self.set_total(steps)

    def set_total(self, steps: int) -> None:
        self._write_record(self.record(), replace(self.settings, steps=steps, may_end_early=False))

    def _write_record(self, record: dict[str, Any], settings: TrainSettings) -> None:
        record = record | {"settings": asdict(settings)}
        try:
            text = yaml.safe_dump(record, sort_keys=False, allow_unicode=True, width=float("inf"))
        except yaml.YAMLError as error:
            raise UsageError(f"settings must be plain data; name an object as 'import:module.Name': {error}") from error
        write_text(self.path / RUN_FILE, text)
        self.settings = settings

    def record(self) -> dict[str, Any]:
        """What ``run.yml`` holds, as plain data."""
        if not self.exists():
            raise UsageError(f"{self.path} is not a run folder: there is no {RUN_FILE} in it")
        with reading(self.path / RUN_FILE, "a run's record"):
            record = yaml.safe_load((self.path / RUN_FILE).read_bytes())
            if record["format_version"] > FORMAT_VERSION:
                raise UsageError(f"{self.path} has the newer format {record['format_version']}; upgrade sb3-sail")
        return record

    @cached_property
    def settings(self) -> TrainSettings:
        """The run's settings. Building them imports what they name, so that is checked first."""
        with reading(self.path / RUN_FILE, "a run's record"):
            data = self.record()["settings"]
            names = data["task"]["env_id"], data["task"]["imports"], data["task"].get("wrappers", ())
            self.trust.check_settings(self.path / RUN_FILE, *names, data["algo_kwargs"])
            return TrainSettings.from_dict(data)

    def save_demonstrations(self, demonstrations: Demonstrations | None) -> None:
        """Keep a copy of the episodes, so that the run goes on with the same ones whatever happens to their source."""
        if demonstrations is not None and not self._demonstrations_path.exists():
            demonstrations.save(self._demonstrations_path)

    def load_demonstrations(self) -> Demonstrations | None:
        """The run's episodes: its own copy, or their source if the run ended before copying them."""
        if (source := self.settings.demonstrations) is None:
            return None
        if not self._demonstrations_path.exists():
            return source.load(self.trust.everything, self.settings.task)
        return Demonstrations.load(self._demonstrations_path, self.trust.everything, max_bytes=source.max_bytes)

    def checkpoints(self) -> list[Checkpoint]:
        """The whole checkpoints, oldest first. The final model serves as one, should ``checkpoints/`` lack it."""
        paths = {int(path.name): path for path in self._checkpoints_path.glob("*") if path.name.isdecimal()}
        if (self.path / MODEL_FILE).exists():
            paths.setdefault(saved_steps(self.path / MODEL_FILE), self.path)
        return [Checkpoint(self, paths[steps], steps) for steps in sorted(paths)]

    def checkpoint(self, steps: int | None = None) -> Checkpoint:
        """The checkpoint at these steps, or the latest."""
        self.record()  # Refuses what is not a run.
        checkpoints = {checkpoint.steps: checkpoint for checkpoint in self.checkpoints()}
        if not checkpoints:
            raise UsageError(f"{self.path} has no checkpoint yet; go on with: sb3-sail train --resume {self.path}")
        if steps is not None and steps not in checkpoints:
            raise UsageError(f"{self.path} has checkpoints at {list(checkpoints)} steps, and none at {steps}")
        return checkpoints[max(checkpoints) if steps is None else steps]

    def save_checkpoint(self, model: BaseAlgorithm) -> None:
        """Add a checkpoint, then drop the older ones' replay buffers, and those that were not evaluated."""
        path = self._checkpoints_path / f"{model.num_timesteps:010d}"
        if path.exists():
            return
        with atomically(path) as partial:
            partial.mkdir(parents=True)
            model.save(partial / MODEL_FILE)
            if (normalization := Normalization.of(model.get_vec_normalize_env())) is not None:
                normalization.save(partial / NORMALIZATION_FILE)
            if (buffer := getattr(model, "replay_buffer", None)) is not None:
                save_buffer(buffer, partial / BUFFER_FILE)
        for older in self.checkpoints()[:-1]:
            (older.path / BUFFER_FILE).unlink(missing_ok=True)
            if older.steps not in self.evaluated_steps() and older.path != self.path:
                older.path.rename(older.path.with_name(PARTIAL_PREFIX + older.path.name))
        for leftover in self._checkpoints_path.glob(PARTIAL_PREFIX + "*"):
            shutil.rmtree(leftover)

    def publish(self) -> None:
        """Copy the latest model to the top of the folder, as the run's result."""
        for file in (self.checkpoint().path / name for name in (NORMALIZATION_FILE, MODEL_FILE)):
            if file.exists():
                with atomically(self.path / file.name) as partial:
                    shutil.copyfile(file, partial)

    def evaluations(self) -> list[dict[str, Any]]:
        """The evaluations so far, oldest first."""
        with reading(self._evaluations_path, "a run's evaluations"):
            return json.loads(self._evaluations_path.read_bytes()) if self._evaluations_path.exists() else []

    def evaluated_steps(self) -> list[int]:
        return [evaluation["steps"] for evaluation in self.evaluations()]

    def add_evaluation(self, evaluation: dict[str, Any]) -> None:
        """Append to ``evaluations.json``. Any from later steps are of models that have been deleted, and go."""
        earlier = [row for row in self.evaluations() if row["steps"] < evaluation["steps"]]
        write_text(self._evaluations_path, json.dumps([*earlier, evaluation], indent=2) + "\n")


def _versions() -> dict[str, str]:
    # Only torch itself names its build, such as +cu130.
    versions = {"python": platform.python_version(), "torch": str(th.__version__)}
    for package in PACKAGES:
        with suppress(PackageNotFoundError):
            versions[package] = version(package)
    return versions
