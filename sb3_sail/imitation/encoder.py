"""The vectors in which the ratio model, the heads and the critic see observations."""

from copy import deepcopy
from typing import Any, cast

import torch as th
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.preprocessing import preprocess_obs
from stable_baselines3.common.type_aliases import PyTorchObs
from torch import Tensor, nn

from sb3_sail.common.layers import Standardizer
from sb3_sail.common.observations import chunks, example, has_images
from sb3_sail.imitation.motion import N_MOTION_FEATURES, motion
from sb3_sail.policies import extract, sees_sprites
from sb3_sail.sprites import SpriteFeatures


def _policy_features(policy: ActorCriticPolicy) -> nn.Sequential:
    return nn.Sequential(getattr(policy, "standardizer", nn.Identity()), policy.pi_features_extractor)


class StateEncoder(nn.Module):
    """Turns observations into flat, standardised vectors, by a map that is fixed once it is fitted.

    Images go through a frozen copy of the policy's features extractor. Being fixed, the encodings can be kept from
    batch to batch, and the policy cannot please the ratio model by changing its features.

    :param with_motion: Whether an encoding begins with the frames' ``motion``, and the ratio model sees that alone.
    """

    fitted: Tensor

    def __init__(self, policy: ActorCriticPolicy, with_motion: bool = False) -> None:
        super().__init__()
        self.space = policy.observation_space
        self.normalize_images = policy.normalize_images
        self.with_motion = with_motion
        self.is_policys_own = sees_sprites(policy) and not with_motion  # They are fixed and standardised already.
        self.extractor = None
        if has_images(self.space):
            self.extractor = deepcopy(_policy_features(policy)).requires_grad_(False).eval()
        self.n_features = self._flatten(example(self.space, policy.device)).shape[1]
        self.n_ratio_inputs = N_MOTION_FEATURES if with_motion else self.n_features
        if self.is_policys_own:
            # A policy can please a ratio that sees its paddle at once, and then never learns what takes longer.
            self.n_ratio_inputs = cast(SpriteFeatures, policy.pi_features_extractor).n_roaming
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

    def _extract(self, extractor: nn.Sequential, images: Any) -> Tensor:
        standardizer, cnn = extractor
        features = extract(standardizer, cnn, images, self.space, self.normalize_images)
        return th.cat([motion(images), features], 1) if self.with_motion else features
