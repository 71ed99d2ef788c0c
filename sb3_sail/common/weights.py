"""Copies of a network's weights, which can be blended with it or put in its place."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch as th
from torch import Tensor, nn


class Weights:
    """One set of values for some of a network's parameters and buffers. It starts as a copy of them."""

    def __init__(self, places: Sequence[Tensor]) -> None:
        self._places = places
        self.values = [place.detach().clone() for place in places]

    @contextmanager
    def worn(self) -> Iterator[None]:
        """Within the block the network computes with these values, and its updates change them. Nothing is copied."""
        own = [place.data for place in self._places]
        for place, value in zip(self._places, self.values, strict=True):
            place.data = value
        try:
            yield
        finally:
            for place, value in zip(self._places, own, strict=True):
                place.data = value

    @th.no_grad()
    def assign(self, values: Sequence[Tensor]) -> None:
        for mine, value in zip(self.values, values, strict=True):
            mine.copy_(value)

    @th.no_grad()
    def blend(
        self, values: Sequence[Tensor], share: float, with_buffers: bool = False, spared: Tensor | None = None
    ) -> None:
        """Move the parameters this share of the way to the values. Buffers go all the way, if at all."""
        for place, mine, value in zip(self._places, self.values, values, strict=True):
            if place is spared:
                continue
            if isinstance(place, nn.Parameter):
                mine.lerp_(value, share)
            elif with_buffers:
                mine.copy_(value)

    @th.no_grad()
    def install(self) -> None:
        """Copy these values into the network."""
        for place, value in zip(self._places, self.values, strict=True):
            place.copy_(value)

    def are_installed(self) -> bool:
        return all(map(th.equal, self._places, self.values))
