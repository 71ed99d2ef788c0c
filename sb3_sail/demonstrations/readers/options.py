"""What the caller allows a reader, and what a reader needs installed."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from importlib import import_module
from types import ModuleType

from sb3_sail.demonstrations.episode import DemonstrationError

DEFAULT_MAX_BYTES = 4 * 2**30


@dataclass
class ReadOptions:
    """The arguments of one call of ``Demonstrations.load``, and the bytes that its files have declared so far."""

    trusted: bool
    max_bytes: float
    columns: Mapping[str, str | Sequence[str] | None]
    declared_bytes: int = 0

    def reserve(self, n_bytes: int) -> None:
        """Count data that is about to be unpacked, and refuse it if that passes the limit."""
        self.declared_bytes += n_bytes
        if self.declared_bytes > self.max_bytes:
            raise DemonstrationError(
                f"unpacked, the data takes {self.declared_bytes:,} bytes, past the limit of {self.max_bytes:,.0f}. "
                "If there is memory for it, raise the limit with Demonstrations.load(source, max_bytes=...)."
            )


def require(module: str, install: str) -> ModuleType:
    """Import a format's own library, or say how to install it."""
    try:
        return import_module(module)
    except ImportError as error:
        raise DemonstrationError(f"this format needs {module}. Install it with: pip install {install}") from error
