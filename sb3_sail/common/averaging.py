"""The mean of a policy's weights over its last updates."""

import torch as th
from torch import Tensor


class WeightAverage:
    """Steps of unit size never settle: the weights wander around a good policy, and their mean is nearer to it."""

    def __init__(self, parameters: list[Tensor]) -> None:
        self._parameters = parameters
        self._means = [th.zeros_like(parameter) for parameter in parameters]
        self._count = 0

    @th.no_grad()
    def add(self) -> None:
        """Count the present weights in."""
        self._count += 1
        for mean, parameter in zip(self._means, self._parameters, strict=True):
            mean.lerp_(parameter, 1 / self._count)

    @th.no_grad()
    def adopt(self) -> None:
        """Replace the weights by their mean."""
        for mean, parameter in zip(self._means, self._parameters, strict=True):
            parameter.copy_(mean)
