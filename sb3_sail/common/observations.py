"""Batches of observations, which are arrays or dicts of arrays."""

import math
from collections.abc import Callable, Iterator, Sequence
from copy import deepcopy
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.preprocessing import is_image_space
from stable_baselines3.common.type_aliases import PyTorchObs
from tqdm.auto import tqdm

from sb3_sail.common.nested import map_arrays, take

# Rows a network sees at once outside training, which bounds the memory of a CNN's activations.
# Stacks of Atari frames then stay under 32 MiB, past which glibc maps fresh pages for every tensor.
CHUNK_SIZE = 256


def leaves(batch: Any) -> list[Any]:
    """Return the arrays of a batch, or the parts of a space."""
    return list(batch.values()) if isinstance(batch, dict | spaces.Dict) else [batch]


def random_rows(n_rows: int, size: int) -> np.ndarray:
    """Return indices into arrays, drawn from torch's generator, which each model seeds for itself."""
    return th.randint(n_rows, (size,), device="cpu").numpy()


def spread_out(rows: Any, at_most: int) -> Any:
    """Return all of a sequence, or every few of it if it is longer."""
    return rows[:: math.ceil(len(rows) / at_most)]


def concatenate(*batches: PyTorchObs) -> PyTorchObs:
    return map_arrays(lambda *parts: th.cat(parts), *batches)


def join(*batches: Any) -> Any:
    """As ``concatenate``, for arrays."""
    return map_arrays(lambda *parts: np.concatenate(parts), *batches)


def chunks(batch: PyTorchObs) -> Iterator[PyTorchObs]:
    for start in range(0, len(leaves(batch)[0]), CHUNK_SIZE):
        yield take(batch, slice(start, start + CHUNK_SIZE))


def row_chunks(n_rows: int) -> list[np.ndarray]:
    return np.split(np.arange(n_rows), range(CHUNK_SIZE, n_rows, CHUNK_SIZE))


def tabulate(
    columns_for: Callable[[np.ndarray], Sequence[th.Tensor]], n_rows: int, progress_bar: bool = False
) -> list[th.Tensor]:
    """Return the columns of all rows, worked out a chunk at a time.

    They are filled in place. Results kept until the end would lie between the chunks' large temporaries and stop the
    allocator from reusing them, which costs gigabytes on a few games of Atari.
    """
    table: list[th.Tensor] = []
    for rows in tqdm(row_chunks(n_rows), "Encoding", disable=not progress_bar):
        parts = columns_for(rows)
        table = table or [part.new_empty((n_rows, *part.shape[1:])) for part in parts]
        for column, part in zip(table, parts, strict=True):
            column[rows] = part
        del parts, part
    return table


def to_tensors(batch: Any, space: spaces.Space, device: th.device) -> PyTorchObs:
    """Return tensors of shape (n, *space.shape), whatever the leading dimensions were."""
    if isinstance(space, spaces.Dict):
        return {key: to_tensors(batch[key], part, device) for key, part in space.items()}  # type: ignore[misc]
    assert space.shape is not None
    return th.as_tensor(np.reshape(batch, (-1, *space.shape)), device=device)


def example(space: spaces.Space, device: th.device) -> PyTorchObs:
    """Return a batch of two elements, without drawing on the space's own random stream."""
    space = deepcopy(space)
    space.seed(0)
    return to_tensors(map_arrays(lambda *parts: np.stack(parts), space.sample(), space.sample()), space, device)


def is_image(space: spaces.Space) -> bool:
    """Whether the space holds images, as bytes or already normalised."""
    return is_image_space(space, normalized_image=True)


def is_frame_stack(space: spaces.Space) -> bool:
    """Whether the space's channels can be read as frames. Nothing tells them from the colours of one frame."""
    return bool(is_image(space) and space.shape and space.shape[0] > 1)


def has_images(space: spaces.Space) -> bool:
    return any(map(is_image, leaves(space)))


def is_finite(batch: Any) -> bool:
    return all(np.isfinite(part).all() for part in map(np.asarray, leaves(batch)) if part.dtype.kind == "f")


def require_finite(batch: Any, name: str, step: int) -> None:
    if not is_finite(batch):
        raise ValueError(
            f"The environment returned NaN or infinity in its {name} at step {step}. "
            "Training stopped before the policy learned from it."
        )
