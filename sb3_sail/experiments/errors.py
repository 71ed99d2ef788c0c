"""The error for a user's mistake, which the command prints as one line."""

from importlib import import_module
from types import ModuleType


class UsageError(ValueError):
    """A mistake in what was asked for. The message names the cause and the remedy."""


def require(module: str, package: str, purpose: str) -> ModuleType:
    """Import an optional dependency. ``purpose`` is the subject of the sentence that asks for it."""
    try:
        return import_module(module)
    except ImportError as error:
        raise UsageError(f'{purpose} needs {module} ({error}): pip install "{package}"') from error
