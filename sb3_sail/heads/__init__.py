"""Heads learn the gradient of the log state distribution by backward TD."""

from sb3_sail.heads.base import Head, HeadContext
from sb3_sail.heads.linear import LinearHead
from sb3_sail.heads.neural import NeuralHead

__all__ = ["HEADS", "Head", "HeadContext", "LinearHead", "NeuralHead"]

HEADS: dict[str, type[Head]] = {"mlp": NeuralHead, "linear": LinearHead}
