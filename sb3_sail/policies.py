"""SB3's actor-critic policies, with the input and output scaling that learning from a few demonstrations needs.

The scaling lives inside the policy, so a saved, exported or handed-on policy acts as the trained one does.
The value network is there for PPO to take over. SAIL never runs it.
"""

import math
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.distributions import Distribution
from stable_baselines3.common.policies import ActorCriticPolicy, BasePolicy
from stable_baselines3.common.preprocessing import is_image_space, preprocess_obs
from stable_baselines3.common.torch_layers import (
    BaseFeaturesExtractor,
    CombinedExtractor,
    FlattenExtractor,
    NatureCNN,
)
from stable_baselines3.common.type_aliases import PyTorchObs, Schedule
from torch import Tensor, nn

from sb3_sail.cnn import SmallCNN
from sb3_sail.common.distributions import ClippedGaussian, unchecked
from sb3_sail.common.layers import Rescaler, Standardizer
from sb3_sail.common.observations import chunks, is_finite, is_image
from sb3_sail.sprites import SpriteFeatures

# Exploration noise, as a share of half the action range.
ACTION_STD = 0.2
# gSDE sums one noise term per hidden unit, so each must be smaller.
SDE_STD = 0.03
# The key under which frames that have passed the convolutions stand in for observations.
CONVOLVED = "convolved"


class ObservationStandardizer(nn.Module):
    """Standardises each Box part of preprocessed observations. Images only lose their mean frame."""

    def __init__(self, space: spaces.Space) -> None:
        super().__init__()
        parts = space.spaces if isinstance(space, spaces.Dict) else {"observation": space}
        boxes = {key: part for key, part in parts.items() if isinstance(part, spaces.Box)}
        self._indices = {key: index for index, key in enumerate(boxes)}
        self.parts = nn.ModuleList(Standardizer(box.shape, rescale=not is_image(box)) for box in boxes.values())

    def fit(self, observations: PyTorchObs) -> None:
        for key, index in self._indices.items():
            self.parts[index].fit(observations[key] if isinstance(observations, dict) else observations)  # type: ignore[operator]

    def forward(self, observations: PyTorchObs) -> PyTorchObs:
        if isinstance(observations, dict):
            return observations | {key: self.parts[index](observations[key]) for key, index in self._indices.items()}
        return self.parts[0](observations) if self._indices else observations

    def centre_frames(self, frames: Tensor, divide_by_255: bool) -> Tensor:
        """Preprocess and standardise for ``SmallCNN``. A copy for each operation costs a third of its update."""
        # Stacking puts the channels last four times as fast as `to(memory_format=...)` does.
        frames = th.stack(frames.unbind(1), -1).permute(0, 3, 1, 2).float()
        if divide_by_255:
            frames.div_(255)
        return frames.sub_(self.get_buffer("parts.0.mean")[None].contiguous(memory_format=th.channels_last))


class _StandardizingPolicy(BasePolicy):
    """Sits below ``ActorCriticPolicy``, where every one of its paths to the features passes."""

    standardizer: ObservationStandardizer
    pi_features_extractor: BaseFeaturesExtractor

    def extract_features(self, obs: PyTorchObs, features_extractor: BaseFeaturesExtractor) -> Tensor:
        if isinstance(obs, dict) and isinstance(features_extractor, SmallCNN):
            return features_extractor.linear(obs[CONVOLVED])
        if isinstance(obs, dict) and isinstance(features_extractor, SpriteFeatures):
            return obs[CONVOLVED]
        return extract(self.standardizer, features_extractor, obs, self.observation_space, self.normalize_images)

    def actor_features(self, obs: PyTorchObs) -> Tensor:
        """Return what the actor's own layers take."""
        return _StandardizingPolicy.extract_features(self, obs, self.pi_features_extractor)

    def _centre_frames(self, frames: Tensor) -> Tensor:
        return self.standardizer.centre_frames(frames, _divides_by_255(self.observation_space, self.normalize_images))


class SailPolicy(ActorCriticPolicy, _StandardizingPolicy):  # type: ignore[misc]
    """``MlpPolicy``. It takes every argument of SB3's ``ActorCriticPolicy``; those below differ.

    :param net_arch: By default two layers of 128 units, two of 64 after ``SmallCNN``, none after ``NatureCNN``,
        and 256 and 128 after ``SpriteFeatures``.
    :param activation_fn: By default SiLU: a smooth policy, cloned from one episode, falls far less often.
    :param ortho_init: By default off: cloning generalises better from PyTorch's smaller initial weights.
    :param log_std_init: By default, noise of 0.2 of half the action range.
    :param standardize_inputs: Whether cloning first standardises Box observations on the demonstrations.
        By default it does, except before a custom features extractor, which may rely on the raw values.
    """

    default_extractor: type[BaseFeaturesExtractor] = FlattenExtractor

    def __init__(
        self,
        observation_space: spaces.Space,
        action_space: spaces.Space,
        lr_schedule: Schedule,
        net_arch: list[int] | dict[str, list[int]] | None = None,
        activation_fn: type[nn.Module] = nn.SiLU,
        ortho_init: bool = False,
        *,
        log_std_init: float | None = None,
        standardize_inputs: bool | None = None,
        **kwargs: Any,
    ) -> None:
        extractor = kwargs.setdefault("features_extractor_class", self.default_extractor)
        if net_arch is None and extractor not in (NatureCNN, SmallCNN):
            net_arch = [256, 128] if extractor is SpriteFeatures else [128, 128]
        if kwargs.get("optimizer_class", th.optim.Adam) is th.optim.Adam and kwargs.get("optimizer_kwargs") is None:
            kwargs["optimizer_kwargs"] = {"fused": True}
        default_log_std = math.log(SDE_STD if kwargs.get("use_sde") else ACTION_STD)
        super().__init__(
            observation_space,
            action_space,
            lr_schedule,
            net_arch,
            activation_fn,
            ortho_init,
            log_std_init=default_log_std if log_std_init is None else log_std_init,
            **kwargs,
        )
        self.action_dist = unchecked(self.action_dist)
        if standardize_inputs is None:
            standardize_inputs = extractor in (FlattenExtractor, NatureCNN, SmallCNN, CombinedExtractor)
        self.standardize_inputs = standardize_inputs
        self.standardizer = ObservationStandardizer(observation_space)
        self.rescaler = None
        if isinstance(action_space, spaces.Box) and not self.squash_output:
            self.rescaler = Rescaler(*action_bounds(self))
            if not self.use_sde:
                self.action_dist = ClippedGaussian(self.rescaler)
            if log_std_init is None:
                half_range = self.rescaler.half_range.where(self.rescaler.half_range > 0, 1.0)
                self.log_std.data += (half_range if self.log_std.shape[-1] > 1 else half_range.mean()).log()

    def fit_inputs(self, observations: PyTorchObs) -> None:
        """Standardise the inputs on these observations, or fit ``SpriteFeatures`` to them."""
        parts: list[SpriteFeatures | ObservationStandardizer]
        parts = [module for module in self.children() if isinstance(module, SpriteFeatures)]
        for part in parts or ([self.standardizer] if self.standardize_inputs else []):
            part.fit(preprocess_obs(observations, self.observation_space, self.normalize_images))  # type: ignore[arg-type]

    @th.no_grad()
    def convolve(self, frames: PyTorchObs) -> dict[str, Tensor]:
        """Apply ``SmallCNN``'s convolutions or ``SpriteFeatures``. ``get_distribution`` takes this for the frames."""
        if sees_sprites(self):
            return {CONVOLVED: th.cat([self.actor_features(part) for part in chunks(frames)])}
        convolutions = self.pi_features_extractor.get_submodule("convolutions")
        return {CONVOLVED: th.cat([convolutions(self._centre_frames(part)) for part in chunks(frames)])}  # type: ignore[arg-type]

    def obs_to_tensor(self, observation: np.ndarray | dict[str, np.ndarray]) -> tuple[PyTorchObs, bool]:
        # Nothing further on would notice, and `predict` would return NaN as an action.
        if not is_finite(observation):
            raise ValueError("The observation holds NaN or infinity.")
        return super().obs_to_tensor(observation)

    def _get_action_dist_from_latent(self, latent_pi: Tensor) -> Distribution:
        if self.rescaler is None:
            return super()._get_action_dist_from_latent(latent_pi)
        mean = self.rescaler(self.action_net(latent_pi))
        return self.action_dist.proba_distribution(mean, self.log_std, *([latent_pi] if self.use_sde else []))

    def _get_constructor_parameters(self) -> dict[str, Any]:
        return super()._get_constructor_parameters() | {
            "standardize_inputs": self.standardize_inputs,
            "share_features_extractor": self.share_features_extractor,
        }


class SailCnnPolicy(SailPolicy):
    """``CnnPolicy``: :class:`SailPolicy` on SB3's ``NatureCNN``."""

    default_extractor = NatureCNN


class SailMultiInputPolicy(SailPolicy):
    """``MultiInputPolicy``: :class:`SailPolicy` on SB3's ``CombinedExtractor``."""

    default_extractor = CombinedExtractor


def extract(
    standardizer: nn.Module, extractor: nn.Module, observations: Any, space: spaces.Space, normalize_images: bool
) -> Tensor:
    """Return the features of raw observations, by the cheapest preprocessing that suits the extractor."""
    if isinstance(extractor, SmallCNN) and isinstance(standardizer, ObservationStandardizer):
        return extractor(standardizer.centre_frames(observations, _divides_by_255(space, normalize_images)))
    if isinstance(extractor, SpriteFeatures):  # It removes the background itself.
        # `preprocess_obs` makes one more copy, in a slower layout. Frames that are floats already are the caller's.
        divides = _divides_by_255(space, normalize_images)
        frames = observations.contiguous().to(th.float32, copy=divides)
        return extractor(frames.div_(255) if divides else frames)
    return extractor(standardizer(preprocess_obs(observations, space, normalize_images)))


def _divides_by_255(space: spaces.Space, normalize_images: bool) -> bool:
    return normalize_images and is_image_space(space)


def sees_sprites(policy: BasePolicy) -> bool:
    """Whether a policy's features never change with learning. Those of a subclass of ``SpriteFeatures`` might."""
    return isinstance(policy, SailPolicy) and type(policy.pi_features_extractor) is SpriteFeatures


def action_bounds(policy: BasePolicy) -> tuple[Tensor, Tensor]:
    """Return the flat bounds of a policy's Box actions, in the units of its distribution."""
    space = policy.action_space
    assert isinstance(space, spaces.Box)
    low, high = (th.tensor(x, dtype=th.float32, device=policy.device).flatten() for x in (space.low, space.high))
    return (-th.ones_like(low), th.ones_like(high)) if policy.squash_output else (low, high)
