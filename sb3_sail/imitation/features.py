"""What the policy learns from: observations, or what an extractor's fixed first stage has made of them, once each."""

from copy import copy
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.type_aliases import PyTorchObs
from torch import Tensor, nn

from sb3_sail.common.extractors import Extractor, is_fixed
from sb3_sail.common.observations import chunks, has_images, tabulate, to_tensors
from sb3_sail.demonstrations.fitting import FittedDemonstrations
from sb3_sail.policies import SailPolicy


class Features:
    """Hands observations on as they are."""

    def __init__(self, policy: ActorCriticPolicy, demonstrations: FittedDemonstrations | None = None) -> None:
        self.policy, self.demonstrations = policy, demonstrations
        #: The parameters that only cloning trains.
        self.frozen: set[Tensor] = set()
        self.shows_progress = False

    def __call__(self, observations: PyTorchObs) -> PyTorchObs:
        return observations

    def reader(self, policy: ActorCriticPolicy) -> ActorCriticPolicy:
        """Return the part of this version of the policy that takes these features. It shares its weights."""
        return policy

    def demonstrated(self, rows: np.ndarray) -> PyTorchObs:
        """Return the features before these demonstrated steps."""
        assert self.demonstrations is not None
        return to_tensors(self.demonstrations.observations(rows), self.policy.observation_space, self.policy.device)

    def forget(self) -> None:
        """Drop what was worked out from the demonstrations: they, or the policy's weights, have changed."""


class CachedFeatures(Features):
    """Runs an ``Extractor``'s first stage, and keeps its outputs on the demonstrations."""

    policy: SailPolicy
    _table: Tensor | None

    def __init__(self, policy: SailPolicy) -> None:
        super().__init__(policy)
        self.frozen = set(_stages(policy)[0].parameters())
        self.forget()

    @th.no_grad()
    def __call__(self, observations: PyTorchObs) -> Tensor:
        policy, stage = self.policy, _stages(self.policy)[0]
        return th.cat([stage(policy.scaled(part, policy.pi_features_extractor)) for part in chunks(observations)])

    def reader(self, policy: ActorCriticPolicy) -> ActorCriticPolicy:
        rest = copy(policy)
        rest._modules = policy._modules | {"standardizer": nn.Identity(), "pi_features_extractor": _stages(policy)[1]}
        rest.observation_space = spaces.Box(-np.inf, np.inf, ())
        return rest

    def finish(self, features: Any) -> Tensor:
        """Return the whole extractor's output."""
        return _stages(self.policy)[1](features)

    def demonstrated(self, rows: np.ndarray) -> Tensor:
        assert self.demonstrations is not None
        if self._table is None:
            # Half precision keeps the table smaller than the images themselves.
            dtype, observed = th.half if has_images(self.policy.observation_space) else th.float, super().demonstrated
            n_steps = self.demonstrations.n_steps
            (self._table,) = tabulate(lambda part: [self(observed(part)).to(dtype)], n_steps, self.shows_progress)
        return self._table[rows].float()

    def forget(self) -> None:
        self._table = None


def _stages(policy: Any) -> tuple[nn.Module, nn.Module]:
    return policy.pi_features_extractor.stages()


def has_fixed_features(policy: ActorCriticPolicy) -> bool:
    """Whether it is this package's policy, on an ``Extractor`` without weights."""
    extractor = policy.pi_features_extractor
    return isinstance(policy, SailPolicy) and isinstance(extractor, Extractor) and is_fixed(extractor)


def features_for(policy: ActorCriticPolicy, freeze: bool) -> Features:
    """Cache a first stage that has no weights, or that is to be frozen after cloning."""
    extractor = policy.pi_features_extractor
    if isinstance(policy, SailPolicy) and isinstance(extractor, Extractor):
        return CachedFeatures(policy) if freeze or is_fixed(extractor.stages()[0]) else Features(policy)
    if freeze:
        raise ValueError(
            "`freeze_convolutions` needs SAIL's own policy on an Extractor, such as sb3_sail.cnn.SmallCNN, "
            f"not {type(policy).__name__} on {type(extractor).__name__}."
        )
    return Features(policy)
