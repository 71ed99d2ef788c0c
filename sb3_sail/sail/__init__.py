"""``SAIL``: its rollouts, and its policy's loss."""

from sb3_sail.sail.algorithm import SAIL

__all__ = ["SAIL"]
