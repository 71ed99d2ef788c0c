"""``ReplaySAIL``: its critic, and its sampling."""

from sb3_sail.replay_sail.algorithm import ReplaySAIL

__all__ = ["ReplaySAIL"]
