"""A pull towards earlier weights, which undoes noise but yields to a gradient that keeps its direction."""

from collections.abc import Sequence

import torch as th
from torch import Tensor


class WeightAnchor:
    """Remembers the parameters as they are now (Li et al., 2018)."""

    def __init__(self, parameters: Sequence[Tensor]) -> None:
        self._parameters = list(parameters)
        self._remembered = [parameter.detach().clone() for parameter in parameters]

    @th.no_grad()
    def pull(self, share: float) -> None:
        """Move the parameters this share of the way back."""
        if share:
            th._foreach_lerp_(self._parameters, self._remembered, min(share, 1.0))
