"""The vectors in which the ratio model, the heads and the critic see observations."""

from collections.abc import Iterable, Sequence
from copy import deepcopy
from itertools import accumulate

import torch as th
from gymnasium import spaces
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.preprocessing import preprocess_obs
from stable_baselines3.common.type_aliases import PyTorchObs
from torch import Tensor, nn

from sb3_sail.common.extractors import Extractor, preprocess
from sb3_sail.common.layers import Standardizer
from sb3_sail.common.observations import chunks, example, has_images
from sb3_sail.imitation.landmarks import find_partners
from sb3_sail.imitation.motion import N_MOTION_FEATURES, motion, require_frame_stack
from sb3_sail.policies import has_fixed_features


def _policy_features(policy: ActorCriticPolicy) -> nn.Sequential:
    return nn.Sequential(getattr(policy, "standardizer", nn.Identity()), policy.pi_features_extractor)


class StateEncoder(nn.Module):
    """Turns observations into flat, standardised vectors, by a map that is fixed once it is fitted.

    Inputs that meet at a landmark are measured from each other. Images, and the inputs of an ``Extractor``, go
    through a frozen copy of the policy's features extractor. Being fixed, the encodings can be kept from batch to
    batch, and the policy cannot raise the ratio by changing features.

    :param ratio_input: As ``SAIL``'s. With ``"motion"``, an encoding begins with that.
    """

    fitted: Tensor
    partners: Tensor  # For each input, the one that it is measured from, or -1.

    def __init__(self, policy: ActorCriticPolicy, ratio_input: str = "features") -> None:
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
        self.register_buffer("partners", th.full((self.n_features,), -1))

    def columns_of(self, inputs: Iterable[str | int]) -> list[int]:
        """Return the entries of an encoding that hold these keys of a Dict, or these columns."""
        by_name: dict[str | int, Sequence[int]] = {column: [column] for column in range(self.n_ratio_inputs)}
        if isinstance(self.space, spaces.Dict) and self.extractor is None:
            keys = sorted(self.space.keys())
            stops = list(accumulate(spaces.flatdim(self.space[key]) for key in keys))
            by_name |= {key: range(start, stop) for key, start, stop in zip(keys, [0, *stops], stops, strict=False)}
        inputs = [inputs] if isinstance(inputs, str) else list(inputs)
        if not inputs or any(name not in by_name for name in inputs):
            keys = [name for name in by_name if isinstance(name, str)]
            raise ValueError(
                f"`ratio_kwargs['inputs']` must list columns from 0 to {self.n_ratio_inputs - 1}"
                f"{f' or keys among {keys}' if keys else ''}, not {inputs}."
            )
        return [column for name in inputs for column in by_name[name]]

    def find_landmarks(self, episodes: Sequence[PyTorchObs], mask: Tensor) -> None:
        """Pair up the inputs that meet in these episodes, among those that the mask lets through."""
        columns = mask.nonzero()[:, 0]
        for later, earlier in find_partners([self._flatten(episode)[:, columns] for episode in episodes]).items():
            self.partners[columns[later]] = columns[earlier]

    def fit(self, policy: ActorCriticPolicy, observations: PyTorchObs) -> None:
        """Take the policy's present features, and standardise on these observations."""
        if self.extractor is not None:
            self.extractor.load_state_dict(_policy_features(policy).state_dict())
        if not self.is_policys_own:
            self.standardizer.fit(self._measure(observations))
        self.fitted.fill_(True)

    @property
    def device(self) -> th.device:
        return self.fitted.device

    def forward(self, observations: PyTorchObs) -> Tensor:
        return self.standardizer(self._measure(observations))

    def _measure(self, observations: PyTorchObs) -> Tensor:
        flat, has_partner = self._flatten(observations), self.partners >= 0
        return flat - flat[:, self.partners] * has_partner if has_partner.any() else flat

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
