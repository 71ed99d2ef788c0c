"""The head of the paper's convergence proof: linear in fixed features."""

import math
from collections.abc import Callable

import torch as th
from gymnasium import spaces
from stable_baselines3.common.type_aliases import PyTorchObs
from torch import Tensor, nn
from torch.nn import functional as F

from sb3_sail.common.arguments import require_choice, require_range
from sb3_sail.common.observations import example
from sb3_sail.heads.base import Head, HeadContext
from sb3_sail.heads.solvers import TemporalDifferenceSolver
from sb3_sail.heads.transitions import States

N_FOURIER_FEATURES = 255
MAX_BYTES = 2**30


class FourierFeatures(nn.Module):
    """A constant, and random Fourier features (Rahimi and Recht, 2007) of several widths, on standardised inputs."""

    frequencies: Tensor
    phases: Tensor

    def __init__(self, n_inputs: int) -> None:
        super().__init__()
        # Wide features carry a trend to states far from the demonstrations, and narrow ones resolve those near them.
        sharpness = th.logspace(-2, 1, N_FOURIER_FEATURES, base=2) / math.sqrt(n_inputs)
        self.register_buffer("frequencies", F.pad(sharpness * th.randn(n_inputs, N_FOURIER_FEATURES), (1, 0)))
        self.register_buffer("phases", F.pad(2 * math.pi * th.rand(N_FOURIER_FEATURES), (1, 0)))

    def forward(self, inputs: Tensor) -> Tensor:
        return th.addmm(self.phases, inputs, self.frequencies).cos_()


class LinearHead(Head):
    """A linear function of fixed features, and of a flag for terminal states.

    :param features: Maps a batch of observations, as tensors, to shape (n, k). By default one-hot for Discrete
        observations, and otherwise random Fourier features.
    :param solver: ``"lstd"`` solves for the fixed point. ``"td"`` is the appendix's own update, which stores one
        weight for each feature and policy parameter.
    :param max_bytes: A head that would need more memory than this is refused.
    """

    def __init__(
        self,
        context: HeadContext,
        readout: str = "ratio",
        features: Callable[[PyTorchObs], Tensor] | None = None,
        solver: str = "lstd",
        max_bytes: int = MAX_BYTES,
    ) -> None:
        super().__init__(context, readout)
        require_choice("head_kwargs['solver']", solver, ("lstd", "td"))
        require_range("head_kwargs['max_bytes']", max_bytes, 1)
        if features is not None and not callable(features):
            raise ValueError(f"`head_kwargs['features']` must be a callable, not {features!r}.")
        self._custom_features = features
        self._space = context.observation_space
        self.fourier = None
        if features is None and not isinstance(self._space, spaces.Discrete):
            self.fourier = FourierFeatures(context.n_inputs).to(context.device)
        # Random features cannot express the ratio that the read-out weighs by. It changes, so `td` cannot use it.
        self._with_ratio = self.fourier is not None and solver == "lstd"

        observations = example(self._space, context.device)
        n_features = self.embed(observations, th.zeros(2, context.n_inputs, device=context.device)).shape[1] + 1
        _check_memory(solver, n_features, context.n_parameters, max_bytes)
        if solver == "td":
            self.solver = TemporalDifferenceSolver(n_features, context.n_parameters)

    @th.no_grad()
    def embed(self, observations: PyTorchObs, encoded: Tensor) -> Tensor:
        if self.fourier is not None:
            return self.fourier(encoded)
        if self._custom_features is None:
            assert isinstance(self._space, spaces.Discrete) and isinstance(observations, Tensor)
            return F.one_hot(observations.long(), int(self._space.n)).float()
        features = th.as_tensor(self._custom_features(observations)).to(encoded)
        if features.ndim != 2 or len(features) != len(encoded):
            raise ValueError(
                f"`head_kwargs['features']` must return shape ({len(encoded)}, k) for {len(encoded)} observations, "
                f"not {tuple(features.shape)}."
            )
        return features

    def features(self, states: States) -> Tensor:
        ratio = [states.ratio[:, None]] if self._with_ratio else []
        return th.cat([states.embedded, states.terminal[:, None], *ratio], 1)

    def feature_scale(self, features: Tensor) -> Tensor:
        if isinstance(self.solver, TemporalDifferenceSolver):
            return features.new_ones(())  # Stored weights must keep their meaning.
        return super().feature_scale(features)


def _check_memory(solver: str, n_features: int, n_parameters: int, max_bytes: int) -> None:
    if solver == "td":
        needed, alternative = 4 * n_features * n_parameters, "solver='lstd', which stores nothing per parameter"
    else:
        # The decomposition holds about four square matrices in double precision.
        needed, alternative = 32 * n_features**2, "fewer `features`"
    if needed > max_bytes:
        raise ValueError(
            f"The linear head with solver={solver!r} needs {needed / 2**20:,.0f} MiB for {n_features:,} features and "
            f"{n_parameters:,} policy parameters, over the limit of {max_bytes / 2**20:,.0f} MiB. "
            f"Use head='mlp' or {alternative}, or raise `head_kwargs['max_bytes']`."
        )
