"""State Aware Imitation Learning as a Stable-Baselines3 algorithm."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from sb3_sail.demonstrations import DemonstrationError, Demonstrations
    from sb3_sail.replay_sail import ReplaySAIL
    from sb3_sail.sail import SAIL

__all__ = ["SAIL", "DemonstrationError", "Demonstrations", "ReplaySAIL"]

_MODULES = {
    "SAIL": "sb3_sail.sail",
    "ReplaySAIL": "sb3_sail.replay_sail",
    "Demonstrations": "sb3_sail.demonstrations",
    "DemonstrationError": "sb3_sail.demonstrations",
}


def __getattr__(name: str) -> Any:
    # Imported on first use, so that `sb3-sail --help` does not wait for torch.
    if name in _MODULES:
        return getattr(import_module(_MODULES[name]), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
