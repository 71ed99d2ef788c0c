"""The vectors in which the ratio model, the heads and the critic see observations."""

from collections.abc import Sequence
from copy import deepcopy
from typing import Any

import torch as th
from gymnasium import spaces
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.preprocessing import preprocess_obs
from stable_baselines3.common.type_aliases import PyTorchObs
from torch import Tensor, nn

from sb3_sail.common.extractors import Extractor, preprocess
from sb3_sail.common.layers import Standardizer
from sb3_sail.common.observations import chunks, example, has_images
from sb3_sail.imitation.features import has_fixed_features
from sb3_sail.imitation.input_map import InputMap
from sb3_sail.imitation.motion import N_MOTION_FEATURES, motion, require_frame_stack


def _policy_features(policy: ActorCriticPolicy) -> nn.Sequential:
    return nn.Sequential(getattr(policy, "standardizer", nn.Identity()), policy.pi_features_extractor)


class StateEncoder(nn.Module):
    """Turns observations into flat, standardised vectors, by a map that is fixed once it is fitted.

    Inputs that meet at a landmark are measured from each other. Images, and the inputs of an ``Extractor``, go
    through a frozen copy of the policy's features extractor. Being fixed, the encodings can be kept from batch to
    batch, and the policy cannot raise the ratio by changing features.

    :param ratio_input: As ``SAIL``'s. With ``"motion"``, an encoding begins with that.
    :param map_kwargs: Arguments for the ``InputMap``.
    """

    fitted: Tensor

    def __init__(self, policy: ActorCriticPolicy, ratio_input: str, map_kwargs: dict[str, Any]) -> None:
        super().__init__()
        self.space, self.normalize_images = policy.observation_space, policy.normalize_images
        self.with_motion = ratio_input == "motion"
        if self.with_motion:
            require_frame_stack(self.space)
        extractor = policy.pi_features_extractor
        self.extractor = None
        if has_images(self.space) or isinstance(extractor, Extractor):
            self.extractor = deepcopy(_policy_features(policy)).requires_grad_(False).eval()
        # Fixed features are used as their extractor scaled them, so the policy's can serve as encodings.
        self.is_policys_own = has_fixed_features(policy) and ratio_input == "features"
        self.n_features = self._flatten(example(self.space, policy.device)).shape[1]
        self.n_ratio_inputs = N_MOTION_FEATURES if self.with_motion else self.n_features
        if isinstance(extractor, Extractor) and ratio_input == "features":
            self.n_ratio_inputs = extractor.n_ratio_features
        # Scaling up a network's nearly dead unit would only add noise. Observations may be in any units.
        self.standardizer = Standardizer((self.n_features,), min_spread=0.0 if self.extractor is None else 1e-2)
        self.register_buffer("fitted", th.tensor(False))
        self.input_map = InputMap(self._input_names(), **map_kwargs)

    def _input_names(self) -> list[str]:
        if self.extractor is not None:
            return [f"features[{column}]" for column in range(self.n_ratio_inputs)]
        parts = self.space.spaces if isinstance(self.space, spaces.Dict) else {"observations": self.space}
        return [f"{key}[{column}]" for key in sorted(parts) for column in range(spaces.flatdim(parts[key]))]

    def fit(self, policy: ActorCriticPolicy, observations: PyTorchObs, episodes: Sequence[PyTorchObs] = ()) -> None:
        """Take the policy's present features, standardise on these observations, and fit the map to the episodes."""
        if self.extractor is not None:
            self.extractor.load_state_dict(_policy_features(policy).state_dict())
        self.input_map.fit_gaps([self._flatten(episode) for episode in episodes])
        if not self.is_policys_own:
            self.standardizer.fit(self._measure(observations))
        self.input_map.fit_view([self(episode) for episode in episodes])
        self.fitted.fill_(True)

    @property
    def device(self) -> th.device:
        return self.fitted.device

    def forward(self, observations: PyTorchObs) -> Tensor:
        return self.standardizer(self._measure(observations))

    def _measure(self, observations: PyTorchObs) -> Tensor:
        flat = self._flatten(observations)
        return self.input_map.gaps(flat) if self.extractor is None else flat

    @th.no_grad()
    def _flatten(self, observations: PyTorchObs) -> Tensor:
        if self.extractor is not None:
            return th.cat([self._extract(self.extractor, chunk) for chunk in chunks(observations)])
        inputs = preprocess_obs(observations, self.space)
        parts = [inputs[key] for key in sorted(inputs)] if isinstance(inputs, dict) else [inputs]
        return th.cat([part.reshape(len(part), -1) for part in parts], 1)

    def _extract(self, extractor: nn.Sequential, observations: PyTorchObs) -> Tensor:
        features = extractor(preprocess(observations, extractor[1], self.space, self.normalize_images))
        return th.cat([motion(observations), features], 1) if self.with_motion else features  # type: ignore[arg-type]
