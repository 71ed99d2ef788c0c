"""A run on disk. Every file in it appears whole or not at all, so the process may be killed at any moment."""

import json
import platform
import re
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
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
from sb3_sail.experiments.errors import UsageError
from sb3_sail.experiments.files import PARTIAL_PREFIX, atomically
from sb3_sail.experiments.normalization import Normalization
from sb3_sail.experiments.settings import TrainSettings

# Covers the layout, run.yml and evaluations.json. Models, demonstrations and statistics carry their own.
FORMAT_VERSION = 1
RUN_FILE = "run.yml"
LOCK_FILE = ".lock"
MODEL_FILE = "model.zip"
NORMALIZATION_FILE = "normalization.npz"
PACKAGES = ("sb3-sail", "stable-baselines3", "gymnasium", "numpy", "mujoco", "ale-py", "box2d")


class Checkpoint:
    """A folder with a model and, if it was trained under ``VecNormalize``, the statistics of the same moment."""

    def __init__(self, path: Path, algo: str) -> None:
        self.path, self.algo, self.steps = path, algo, int(path.name)

    def load_model(self, **kwargs: Any) -> Any:
        """Load the model."""
        try:
            return algorithm_class(self.algo).load(self.path / MODEL_FILE, **kwargs)
        except ValueError as error:
            raise UsageError(f"cannot load {self.path / MODEL_FILE}: {error}") from error

    def load_normalization(self) -> Normalization | None:
        """The observation statistics, if there are any."""
        path = self.path / NORMALIZATION_FILE
        return Normalization.load(path) if path.exists() else None


class RunFolder:
    """The folder of one run."""

    def __init__(self, path: Path | str) -> None:
        self.path = Path(path)
        self.tensorboard_path = self.path / "tensorboard"
        self._checkpoints_path = self.path / "checkpoints"
        self._evaluations_path = self.path / "evaluations.json"
        self._demonstrations_path = self.path / "demonstrations.npz"

    @classmethod
    def fresh(cls, settings: TrainSettings, parent: Path = Path("runs")) -> "RunFolder":
        """Make an empty folder named after the task and the time."""
        stem = re.sub(r"[^\w.-]", "-", f"{settings.task.env_id}_{settings.algo}_{datetime.now():%Y%m%d-%H%M%S}")
        parent.mkdir(parents=True, exist_ok=True)
        for attempt in count(1):
            path = parent / (stem if attempt == 1 else f"{stem}_{attempt}")
            with suppress(FileExistsError):
                path.mkdir()
                break
        return cls(path)

    def exists(self) -> bool:
        """Whether a run was started here."""
        return (self.path / RUN_FILE).is_file()

    def is_finished(self) -> bool:
        """Whether the final model has been saved and evaluated."""
        evaluated = [evaluation["steps"] for evaluation in self.evaluations()]
        return (self.path / MODEL_FILE).exists() and self.checkpoint().steps in evaluated

    @property
    def command(self) -> str | None:
        """The command line that started the run."""
        return self._read_record(lambda record: record["command"])

    def check_unused(self) -> None:
        """Refuse a folder that holds anything but the leavings of a run that was killed before it began."""
        if self.exists():
            raise UsageError(f"{self.path} already holds a run; choose another --out, or go on with --resume")
        leavings = (LOCK_FILE, PARTIAL_PREFIX + RUN_FILE)
        if self.path.is_file() or any(entry.name not in leavings for entry in self.path.glob("*")):
            raise UsageError(f"{self.path} exists and is not an empty folder; choose another --out")

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Keep other processes from training here. The system drops the lock when its process dies."""
        self.path.mkdir(parents=True, exist_ok=True)
        try:
            held = FileLock(self.path / LOCK_FILE).acquire(timeout=0)
        except Timeout:
            raise UsageError(f"another process is training in {self.path}") from None
        with held:
            yield

    def start(self, settings: TrainSettings, command: str | None) -> None:
        """Record what is about to run."""
        self.check_unused()
        record = {
            "format_version": FORMAT_VERSION,
            "command": command,
            "started": datetime.now().astimezone().isoformat(timespec="seconds"),
            "settings": settings.to_dict(),
            "versions": _versions(),
        }
        try:
            text = yaml.safe_dump(record, sort_keys=False, allow_unicode=True, width=float("inf"))
        except yaml.YAMLError as error:
            raise UsageError(f"settings must be plain data; name an object as 'import:module.Name': {error}") from error
        with atomically(self.path / RUN_FILE) as partial:
            partial.write_text(text, encoding="utf-8")

    @cached_property
    def settings(self) -> TrainSettings:
        """The settings that the run was started with."""
        return self._read_record(lambda record: TrainSettings.from_dict(record["settings"]))

    def _read_record(self, pick: Callable[[dict[str, Any]], Any]) -> Any:
        if not self.exists():
            raise UsageError(f"{self.path} is not a run folder: there is no {RUN_FILE} in it")
        path = self.path / RUN_FILE
        try:
            record = yaml.safe_load(path.read_bytes())
            if record["format_version"] > FORMAT_VERSION:
                raise UsageError(
                    f"{self.path} has format {record['format_version']}, and this sb3-sail reads up to "
                    f"{FORMAT_VERSION}; upgrade it"
                )
            return pick(record)
        except (yaml.YAMLError, KeyError, TypeError) as error:
            raise UsageError(f"{path} is damaged: {type(error).__name__}: {error}") from error

    def save_demonstrations(self, demonstrations: Demonstrations | None) -> None:
        """Keep a copy of the episodes, so that the run goes on with the same ones whatever happens to their source."""
        if demonstrations is not None and not self._demonstrations_path.exists():
            demonstrations.save(self._demonstrations_path)

    def load_demonstrations(self) -> Demonstrations | None:
        """The run's episodes: its own copy, or their source if the run ended before copying them."""
        source = self.settings.demonstrations
        if source is None:
            return None
        if not self._demonstrations_path.exists():
            return source.load()
        return Demonstrations.load(self._demonstrations_path, max_bytes=source.max_bytes)

    def checkpoints(self) -> list[Checkpoint]:
        """The whole checkpoints, oldest first."""
        algo = self.settings.algo
        found = [Checkpoint(path, algo) for path in self._checkpoints_path.glob("*") if path.name.isdecimal()]
        return sorted(found, key=lambda checkpoint: checkpoint.steps)

    def checkpoint(self, steps: int | None = None) -> Checkpoint:
        """One checkpoint."""
        checkpoints = {checkpoint.steps: checkpoint for checkpoint in self.checkpoints()}
        if not checkpoints:
            raise UsageError(f"{self.path} has no checkpoint yet; go on with: sb3-sail train --resume {self.path}")
        if steps is not None and steps not in checkpoints:
            raise UsageError(f"{self.path} has checkpoints at {list(checkpoints)} steps, and none at {steps}")
        return checkpoints[max(checkpoints) if steps is None else steps]

    def save_checkpoint(self, model: BaseAlgorithm) -> None:
        """Add a checkpoint, then drop the older ones that were not evaluated."""
        path = self._checkpoints_path / f"{model.num_timesteps:010d}"
        if path.exists():
            return
        with atomically(path) as partial:
            partial.mkdir(parents=True)
            model.save(partial / MODEL_FILE)
            if (normalization := Normalization.of(model.get_vec_normalize_env())) is not None:
                normalization.save(partial / NORMALIZATION_FILE)
        evaluated = {evaluation["steps"] for evaluation in self.evaluations()}
        for checkpoint in self.checkpoints()[:-1]:
            if checkpoint.steps not in evaluated:
                checkpoint.path.rename(checkpoint.path.with_name(PARTIAL_PREFIX + checkpoint.path.name))
        for leftover in self._checkpoints_path.glob(PARTIAL_PREFIX + "*"):
            shutil.rmtree(leftover)

    def publish(self) -> None:
        """Copy the latest checkpoint to the top of the folder, as the run's result."""
        for file in self.checkpoint().path.iterdir():
            with atomically(self.path / file.name) as partial:
                shutil.copyfile(file, partial)

    def evaluations(self) -> list[dict[str, Any]]:
        """The evaluations so far, oldest first."""
        if not self._evaluations_path.exists():
            return []
        try:
            return json.loads(self._evaluations_path.read_bytes())
        except ValueError as error:
            raise UsageError(f"{self._evaluations_path} is damaged: {error}") from error

    def add_evaluation(self, evaluation: dict[str, Any]) -> None:
        """Append to ``evaluations.json``."""
        text = json.dumps([*self.evaluations(), evaluation], indent=2)
        with atomically(self._evaluations_path) as partial:
            partial.write_text(text + "\n", encoding="utf-8")


def _versions() -> dict[str, str]:
    # Only torch itself names its build, such as +cu130.
    versions = {"python": platform.python_version(), "torch": str(th.__version__)}
    for package in PACKAGES:
        with suppress(PackageNotFoundError):
            versions[package] = version(package)
    return versions
