"""A model's own random draws."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np
import torch as th
from torch import Tensor


class RandomStream:
    """Goes on from one block to the next, apart from the rest of the process, other models included."""

    def __init__(self, seed: int, device: th.device) -> None:
        self._device = device
        devices = [device] if device.type == "cpu" else [th.device("cpu"), device]
        self._states = [th.Generator(each).manual_seed(seed).get_state() for each in devices]

    @contextmanager
    def active(self) -> Iterator[None]:
        outer = self._exchange(self._states)
        try:
            yield
        finally:
            self._states = self._exchange(outer)

    def _exchange(self, states: list[Tensor]) -> list[Tensor]:
        previous = [th.get_rng_state()]
        th.set_rng_state(states[0])
        if self._device.type != "cpu":
            backend = th.get_device_module(self._device)
            previous.append(backend.get_rng_state(self._device))
            backend.set_rng_state(states[1], self._device)
        return previous


def seeded_by_torch(draw: Callable[[], np.ndarray]) -> np.ndarray:
    """Call what draws from NumPy's global generator, as SB3's action noise does, on the present stream of torch's."""
    outer = np.random.get_state()
    np.random.seed(int(th.randint(2**32, (), device="cpu")))
    try:
        return draw()
    finally:
        np.random.set_state(outer)
