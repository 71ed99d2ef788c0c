"""Writing files so that a reader, or a crash, never finds half of one."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from sb3_sail.experiments.errors import UsageError

PARTIAL_PREFIX = ".partial-"


@contextmanager
def atomically(path: Path) -> Iterator[Path]:
    """Give a path beside ``path`` at which to make a file or a folder, and move it into place if the block succeeds."""
    partial = path.with_name(PARTIAL_PREFIX + path.name)
    _remove(partial)
    try:
        yield partial
        for file in partial.iterdir() if partial.is_dir() else [partial]:
            with file.open("rb+") as stream:
                os.fsync(stream.fileno())
        partial.replace(path)
    finally:
        _remove(partial)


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


def _remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)
