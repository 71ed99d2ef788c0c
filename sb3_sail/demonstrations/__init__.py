"""Demonstrations: the type, its readers, and fitting it to an environment."""

from sb3_sail.demonstrations.collection import Demonstrations
from sb3_sail.demonstrations.episode import DemonstrationError, Episode

__all__ = ["DemonstrationError", "Demonstrations", "Episode"]
