"""Where torch computes, and on how many threads."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch as th
from gymnasium import spaces
from stable_baselines3.common.utils import get_device

from sb3_sail.common.observations import has_images
from sb3_sail.experiments.errors import UsageError


@contextmanager
def torch_threads(threads: int | None, observation_space: spaces.Space) -> Iterator[None]:
    """Set torch's threads for a block: one on vectors, where more only slow it, and by default all on images."""
    before = th.get_num_threads()
    th.set_num_threads((threads or before) if has_images(observation_space) else 1)
    try:
        yield
    finally:
        th.set_num_threads(before)


def count_cores(threads: int | None) -> int:
    """By default torch's own count, which leaves out hyperthreads and heeds ``OMP_NUM_THREADS``."""
    return threads or th.get_num_threads()


def check_device(device: str) -> None:
    """Refuse a device that torch does not know or cannot reach."""
    try:
        th.empty(0, device=get_device(device) if device == "auto" else device)
    except (RuntimeError, AssertionError, ImportError) as error:
        raise UsageError(f"cannot use the device {device!r}: {str(error).splitlines()[0]}") from error
