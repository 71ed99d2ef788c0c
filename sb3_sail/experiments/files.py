"""The files that the commands write."""

import os
from pathlib import Path

from sb3_sail.common.atomic import PARTIAL_PREFIX, atomically
from sb3_sail.experiments.errors import UsageError

__all__ = ["PARTIAL_PREFIX", "atomically", "prepare_output", "write_text"]


def write_text(path: Path, text: str) -> None:
    with atomically(path) as partial:
        partial.write_text(text, encoding="utf-8", newline="")


def prepare_output(path: Path, overwrite: bool) -> None:
    """Make sure that a file can be written, before the work that fills it begins."""
    if path.is_dir():
        raise UsageError(f"{path} is a folder; give a file name")
    if path.exists() and not overwrite:
        raise UsageError(f"{path} already exists; choose another name, or pass --overwrite")
    path.parent.mkdir(parents=True, exist_ok=True)
    if not os.access(path.parent, os.W_OK):
        raise UsageError(f"no permission to write in {path.parent}")
