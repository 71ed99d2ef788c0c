"""The errors for a user's mistake, which the command prints as one line."""

import csv
import pickle
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from types import ModuleType

import yaml

FORMAT_ERRORS = (EOFError, csv.Error, pickle.UnpicklingError, yaml.YAMLError, zipfile.BadZipFile, zlib.error)


class UsageError(ValueError):
    """A mistake in what was asked for. The message names the cause and the remedy."""


class Untrusted(UsageError):
    """A file names code. The same command with ``flags`` would run it."""

    def __init__(self, message: str, flags: tuple[str, ...] = ("--trusted",)) -> None:
        super().__init__(message)
        self.flags = flags


@contextmanager
def reading(path: Path, kind: str) -> Iterator[None]:
    """Blame the file for what goes wrong in a block that takes it apart."""
    try:
        yield
    except UsageError:
        raise
    except (*FORMAT_ERRORS, ValueError, TypeError, LookupError, AttributeError, ImportError, RuntimeError) as error:
        raise UsageError(f"cannot read {path} as {kind}: {type(error).__name__}: {error}") from error


def require(module: str, package: str, purpose: str) -> ModuleType:
    """Import an optional dependency. ``purpose`` is the subject of the sentence that asks for it."""
    try:
        return import_module(module)
    except ImportError as error:
        raise UsageError(f'{purpose} needs {module} ({error}): pip install "{package}"') from error
