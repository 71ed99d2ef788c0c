"""Bringing one episode's array to the shape and the values of a space."""

from math import prod

import numpy as np
from gymnasium import spaces

from sb3_sail.demonstrations.episode import DemonstrationError, without_ones

WRONG_ENVIRONMENT = "Check that they were recorded in this environment, with the same version, arguments and wrappers."


def reshaped(array: np.ndarray, shape: tuple[int, ...]) -> np.ndarray | None:
    """The array with rows of that shape, if they are flat or differ only by axes of length one."""
    rows = array.shape[1:]
    if without_ones(rows) == without_ones(shape) or rows == (prod(shape),):
        return array.reshape(len(array), *shape)
    return None


def conform(array: np.ndarray, space: spaces.Space, name: str, place: str) -> np.ndarray:
    """
    Rows in the shape of the space, without a copy where they already fit.

    A space of integers also sets the type, and refuses fractions and values that it cannot hold.
    The bounds of a Box are not enforced, because many environments stray outside their own.
    """
    if not isinstance(space, spaces.Box | spaces.Discrete | spaces.MultiDiscrete | spaces.MultiBinary):
        raise DemonstrationError(
            f"the {name} belong to {space}, which SB3 does not take. Use Box, Discrete, MultiDiscrete or MultiBinary."
        )
    assert space.shape is not None and space.dtype is not None
    rows = reshaped(array, space.shape)
    if rows is None:
        raise DemonstrationError(
            f"the {name} have shape {array.shape[1:]}, but the environment's have shape {space.shape}. "
            + WRONG_ENVIRONMENT
        )
    if space.dtype.kind == "f" or (isinstance(space, spaces.Box) and rows.dtype == space.dtype):
        return rows

    low, high = _integer_range(space)
    wrong = (rows < low) | (rows > high)
    cause = f"is out of range for {space}"
    if not wrong.any() and rows.dtype.kind == "f":
        wrong, cause = rows != np.rint(rows), f"is not a whole number, as {space} needs"
    if wrong.any():
        position = tuple(np.argwhere(wrong)[0])
        is_image = space.dtype == np.uint8 and len(space.shape) > 1
        raise DemonstrationError(
            f"{rows[position]:g} in the {name}, at step {position[0]} of {place} (counted from 0), {cause}. "
            + ("Give pixels as whole numbers from 0 to 255, not scaled." if is_image else WRONG_ENVIRONMENT)
        )
    return rows.astype(space.dtype, copy=False)


def _integer_range(space: spaces.Space) -> tuple:
    if isinstance(space, spaces.Discrete):
        return space.start, space.start + space.n - 1
    if isinstance(space, spaces.MultiDiscrete):
        return space.start, space.start + space.nvec - 1
    if isinstance(space, spaces.MultiBinary) or space.dtype == bool:
        return 0, 1
    limits = np.iinfo(space.dtype)
    return limits.min, limits.max
