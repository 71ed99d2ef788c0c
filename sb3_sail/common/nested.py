"""Values that may be dicts, perhaps of dicts: observations and arguments. Importing this does not import torch."""

from collections.abc import Callable
from typing import Any


def map_arrays(function: Callable[..., Any], observations: Any, *others: Any) -> Any:
    """Apply a function to an array, or key by key to dicts of arrays."""
    if isinstance(observations, dict):
        return {
            key: map_arrays(function, part, *(other[key] for other in others)) for key, part in observations.items()
        }
    return function(observations, *others)


def take(observations: Any, rows: Any) -> Any:
    return map_arrays(lambda array: array[rows], observations)


def merge(base: dict[str, Any], overrides: dict[str, Any]) -> dict[str, Any]:
    """Combine two dicts, and the dicts inside them."""
    merged = dict(base)
    for key, value in overrides.items():
        both_dicts = isinstance(value, dict) and isinstance(base.get(key), dict)
        merged[key] = merge(base[key], value) if both_dicts else value
    return merged
