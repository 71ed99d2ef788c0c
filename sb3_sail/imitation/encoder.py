"""The vectors in which the ratio model, the heads and the critic see observations."""

from copy import deepcopy

import torch as th
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.preprocessing import preprocess_obs
from stable_baselines3.common.type_aliases import PyTorchObs
from torch import Tensor, nn

from sb3_sail.common.extractors import Extractor, preprocess
from sb3_sail.common.layers import Standardizer
from sb3_sail.common.observations import chunks, example, has_images
from sb3_sail.imitation.motion import N_MOTION_FEATURES, motion, require_frame_stack
from sb3_sail.policies import has_fixed_features


def _policy_features(policy: ActorCriticPolicy) -> nn.Sequential:
    return nn.Sequential(getattr(policy, "standardizer", nn.Identity()), policy.pi_features_extractor)


class StateEncoder(nn.Module):
    """Turns observations into flat, standardised vectors, by a map that is fixed once it is fitted.

    Images, and the inputs of an ``Extractor``, go through a frozen copy of the policy's features extractor. Being
    fixed, the encodings can be kept from batch to batch, and the policy cannot raise the ratio by changing features.

    :param with_motion: Whether an encoding begins with the frames' ``motion``, and the ratio model sees that alone.
    """

    fitted: Tensor

    def __init__(self, policy: ActorCriticPolicy, with_motion: bool = False) -> None:
        super().__init__()
        self.space, self.normalize_images = policy.observation_space, policy.normalize_images
        self.with_motion = with_motion
        if with_motion:
            require_frame_stack(self.space)
        extractor = policy.pi_features_extractor
        self.extractor = None
        if has_images(self.space) or isinstance(extractor, Extractor):
            self.extractor = deepcopy(_policy_features(policy)).requires_grad_(False).eval()
        # Fixed features are used as their extractor scaled them, so the policy's can serve as encodings.
        self.is_policys_own = has_fixed_features(policy) and not with_motion
        self.n_features = self._flatten(example(self.space, policy.device)).shape[1]
        own_choice = extractor.n_ratio_features if isinstance(extractor, Extractor) else self.n_features
        self.n_ratio_inputs = N_MOTION_FEATURES if with_motion else own_choice
        self.standardizer = Standardizer((self.n_features,))
        self.register_buffer("fitted", th.tensor(False))

    def fit(self, policy: ActorCriticPolicy, observations: PyTorchObs) -> None:
        if self.extractor is not None:
            self.extractor.load_state_dict(_policy_features(policy).state_dict())
        if not self.is_policys_own:
            self.standardizer.fit(self._flatten(observations))
        self.fitted.fill_(True)

    def forward(self, observations: PyTorchObs) -> Tensor:
        return self.standardizer(self._flatten(observations))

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
