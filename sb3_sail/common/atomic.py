"""Writing files so that a reader, or a crash, never finds half of one."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

PARTIAL_PREFIX = ".partial-"


@contextmanager
def atomically(path: Path, name: str | None = None) -> Iterator[Path]:
    """Give a path beside ``path`` at which to make a file or a folder, and move it into place if the block succeeds.

    That path is named after ``path``, so that the next try clears what a crash left. Writers that may run at the same
    time each give a ``name`` of their own.
    """
    partial = path.with_name(PARTIAL_PREFIX + (name or path.name))
    _remove(partial)
    try:
        yield partial
        for file in partial.iterdir() if partial.is_dir() else [partial]:
            with file.open("rb+") as stream:
                os.fsync(stream.fileno())
        partial.replace(path)
    finally:
        _remove(partial)


def _remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)
