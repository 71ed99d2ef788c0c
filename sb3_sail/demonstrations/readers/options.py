"""What the caller allows a reader and asks of it, and what a reader needs installed."""

import pickle
import sys
import zipfile
import zlib
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from importlib import import_module
from json import JSONDecodeError
from types import ModuleType

from sb3_sail.demonstrations.episode import DemonstrationError

DEFAULT_MAX_BYTES = 4 * 2**30
_DAMAGE = (OSError, EOFError, JSONDecodeError, pickle.UnpicklingError, zipfile.BadZipFile, zlib.error)


@dataclass
class ReadOptions:
    """The arguments of one call of ``Demonstrations.load``, and the bytes that its files have declared so far."""

    trusted: bool
    max_bytes: float
    columns: Mapping[str, str | Sequence[str] | None]
    mask: str | None
    observation_keys: Sequence[str]
    declared_bytes: int = 0

    def reserve(self, n_bytes: int) -> None:
        """Count data that is about to be unpacked, and refuse it if that passes the limit."""
        self.declared_bytes += n_bytes
        if self.declared_bytes > self.max_bytes:
            raise DemonstrationError(
                f"unpacked, the data takes {self.declared_bytes:,} bytes, past the limit of {self.max_bytes:,.0f}. "
                "If there is memory for it, raise the limit with Demonstrations.load(source, max_bytes=...)."
            )

    def require_trust(self, cause: str) -> None:
        if not self.trusted:
            raise DemonstrationError(
                f"{cause}, so reading it can run any code. If you trust where it came from, convert it with "
                "Demonstrations.load(path, trusted=True).save(new_path)."
            )

    def chosen(self, keys: Collection[str]) -> list[str]:
        """The observation keys to read, in the caller's order. The name of a group stands for all its keys."""
        chosen = []
        for wanted in self.observation_keys:
            if not (found := [key for key in keys if f"{key}/".startswith(f"{wanted}/")]):
                raise DemonstrationError(f"the observations have no key {wanted!r}. Their keys are {list(keys)}.")
            chosen += found
        return chosen or list(keys)


def is_a(source: object, module: str, class_name: str) -> bool:
    # An instance cannot exist unless its library has been imported, so nothing needs importing here.
    return isinstance(source, getattr(sys.modules.get(module), class_name, ()))


def is_damage(error: Exception) -> bool:
    if isinstance(error, PermissionError):
        return False
    return isinstance(error, _DAMAGE) or is_a(error, "pyarrow", "ArrowInvalid") or is_a(error, "av", "InvalidDataError")


def damaged(cause: Exception | str) -> DemonstrationError:
    return DemonstrationError(f"it is damaged or incomplete ({cause}). Copy, download or save it again.")


def require(module: str, install: str) -> ModuleType:
    """Import a format's own library, or say how to install it."""
    try:
        return import_module(module)
    except ImportError as error:
        raise DemonstrationError(f"this format needs {module}. Install it with: pip install {install}") from error
