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
from stable_baselines3.common.torch_layers import (
    BaseFeaturesExtractor,
    CombinedExtractor,
    FlattenExtractor,
    NatureCNN,
)
from stable_baselines3.common.type_aliases import PyTorchObs, Schedule
from torch import Tensor, nn

from sb3_sail.common.distributions import ClippedGaussian, unchecked
from sb3_sail.common.extractors import Extractor, preprocess
from sb3_sail.common.layers import Rescaler, Standardizer, is_unbounded
from sb3_sail.common.migration import upgrade_policy_weights
from sb3_sail.common.observations import example, has_images, is_finite, is_image

__all__ = ["Extractor", "SailCnnPolicy", "SailMultiInputPolicy", "SailPolicy"]

# Exploration noise, as a share of half the action range.
ACTION_STD = 0.2
# gSDE sums one noise term per hidden unit, so each must be smaller.
SDE_STD = 0.03
MAX_SMALL_WIDTH = 512
SB3_EXTRACTORS = (FlattenExtractor, NatureCNN, CombinedExtractor)
# The buffer that says how much of `log_std` is due to an algorithm's `noise_scale`.
NOISE_SCALE = "log_noise_scale"


class ObservationStandardizer(nn.Module):
    """Standardises each Box part of preprocessed observations. Images only lose their mean frame."""

    def __init__(self, space: spaces.Space) -> None:
        super().__init__()
        parts = space.spaces if isinstance(space, spaces.Dict) else {"observation": space}
        boxes = {key: part for key, part in parts.items() if isinstance(part, spaces.Box)}
        self._sizes = {key: spaces.flatdim(part) for key, part in parts.items()}
        self._indices = {key: index for index, key in enumerate(boxes)}
        self.parts = nn.ModuleList(Standardizer(box.shape, not is_image(box), tail=1.0) for box in boxes.values())

    def fit(self, observations: PyTorchObs) -> None:
        for key, index in self._indices.items():
            self.parts[index].fit(observations[key] if isinstance(observations, dict) else observations)  # type: ignore[operator]

    def ignore(self, columns: Tensor) -> None:
        """From now on, give 0 for the Box inputs that this mask marks among all the parts, flat and joined."""
        for key, mask in zip(self._sizes, columns.split(list(self._sizes.values())), strict=True):
            if key in self._indices:
                self.parts[self._indices[key]].spread.view(-1)[mask] = math.inf  # type: ignore[operator]

    def forward(self, observations: PyTorchObs) -> PyTorchObs:
        if isinstance(observations, dict):
            return observations | {key: self.parts[index](observations[key]) for key, index in self._indices.items()}
        return self.parts[0](observations) if self._indices else observations


class _StandardizingPolicy(BasePolicy):
    """Sits below ``ActorCriticPolicy``, where every one of its paths to the features passes."""

    standardizer: ObservationStandardizer

    def extract_features(self, obs: PyTorchObs, features_extractor: BaseFeaturesExtractor) -> Tensor:
        return features_extractor(self.scaled(obs, features_extractor))

    def scaled(self, obs: PyTorchObs, extractor: nn.Module) -> PyTorchObs:
        """Return observations as this extractor takes them."""
        return self.standardizer(preprocess(obs, extractor, self.observation_space, self.normalize_images))


class SailPolicy(ActorCriticPolicy, _StandardizingPolicy):  # type: ignore[misc]
    """``MlpPolicy``. It takes every argument of SB3's ``ActorCriticPolicy``; those below differ.

    :param net_arch: By default two layers of 128 units, none after ``NatureCNN``, or those that an ``Extractor`` names.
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
        is_own = isinstance(extractor, type) and issubclass(extractor, Extractor)
        if net_arch is None and extractor is not NatureCNN:
            net_arch = list((extractor if is_own else Extractor).net_arch)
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
            standardize_inputs = extractor.standardize_inputs if is_own else extractor in SB3_EXTRACTORS
        self.standardize_inputs = standardize_inputs
        self.standardizer = ObservationStandardizer(observation_space)
        self.rescaler = None
        if self.squash_output and is_unbounded(*flat_bounds(action_space)).any():
            raise ValueError(f"`squash_output` needs real bounds on the actions, and {action_space} is too wide.")
        if isinstance(action_space, spaces.Box) and not self.squash_output:
            self.rescaler = Rescaler(*action_bounds(self))
            if not self.use_sde:
                self.action_dist = ClippedGaussian(self.rescaler)
        self._has_relative_noise = log_std_init is None
        self._scale_noise_by_range(1)
        self.register_buffer(NOISE_SCALE, th.tensor(0.0))

    def _scale_noise_by_range(self, power: int) -> None:
        if self.rescaler is not None and self._has_relative_noise:
            half_range = self.rescaler.half_range.where(self.rescaler.half_range > 0, 1.0)
            self.log_std.data += power * (half_range if self.log_std.shape[-1] > 1 else half_range.mean()).log()

    def fit_actions(self, actions: Tensor) -> None:
        """Measure Box actions, and their default noise, by these demonstrated ones if the bounds are far wider."""
        if self.rescaler is not None:
            self._scale_noise_by_range(-1)
            self.rescaler.fit(actions)
            self._scale_noise_by_range(1)

    def fit_inputs(self, observations: PyTorchObs) -> None:
        """Standardise the inputs on these observations, and fit any ``Extractor`` to them."""
        if self.standardize_inputs:
            self.standardizer.fit(preprocess(observations, self, self.observation_space, self.normalize_images))
        for extractor in self.children():
            if isinstance(extractor, Extractor):
                extractor.fit(self.scaled(observations, extractor))

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any) -> None:
        # The whole weights of one of SB3's policies were trained with no scaling.
        scalers = [(name, part) for name, part in self.named_modules() if isinstance(part, Standardizer | Rescaler)]
        identity = {f"{prefix}{name}.{key}": value for name, part in scalers for key, value in part.identity().items()}
        missing = self.state_dict(prefix=prefix).keys() - state_dict.keys()
        identity[prefix + NOISE_SCALE] = th.tensor(0.0)
        if missing == identity.keys():
            state_dict |= identity
        else:
            upgrade_policy_weights(state_dict, missing)
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)

    def obs_to_tensor(self, observation: np.ndarray | dict[str, np.ndarray]) -> tuple[PyTorchObs, bool]:
        # Nothing further on would notice, and `predict` would return NaN as an action.
        if not is_finite(observation):
            raise ValueError("The observation holds NaN or infinity.")
        return super().obs_to_tensor(observation)

    def predict(
        self,
        observation: np.ndarray | dict[str, np.ndarray],
        state: tuple[np.ndarray, ...] | None = None,
        episode_start: np.ndarray | None = None,
        deterministic: bool = False,
    ) -> tuple[np.ndarray, tuple[np.ndarray, ...] | None]:
        """As in SB3, but the actions of an integer Box are rounded."""
        actions, state = super().predict(observation, state, episode_start, deterministic)
        return rounded_for(self.action_space, actions), state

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


def is_small(space: spaces.Space, policy_kwargs: dict[str, Any]) -> bool:
    """Whether a policy does so little arithmetic that a GPU's launches would cost more than a CPU's sums."""
    layers = policy_kwargs.get("net_arch") or []
    widths = layers.get("pi", []) if isinstance(layers, dict) else layers
    extractor = policy_kwargs.get("features_extractor_class")
    is_plain = not has_images(space) and (extractor is None or extractor in SB3_EXTRACTORS)
    return is_plain and all(isinstance(width, int) and width <= MAX_SMALL_WIDTH for width in widths)


def actor_parameters(policy: ActorCriticPolicy) -> dict[str, nn.Parameter]:
    """Return the parameters that actions depend on: a shared features extractor's, and not the value network's."""
    named = {name: parameter for name, parameter in policy.named_parameters() if parameter.requires_grad}
    policy.set_training_mode(False)
    with th.enable_grad():
        distribution = policy.get_distribution(example(policy.observation_space, policy.device))
        log_prob = distribution.log_prob(distribution.mode().detach()).sum()
    gradients = th.autograd.grad(log_prob, list(named.values()), allow_unused=True)
    return {name: named[name] for name, gradient in zip(named, gradients, strict=True) if gradient is not None}


def rounded_for(space: spaces.Space, actions: np.ndarray) -> np.ndarray:
    """Return the nearest actions of an integer Box, and others as they are. A cast alone would turn 0.99 into 0."""
    is_whole = isinstance(space, spaces.Box) and not np.issubdtype(space.dtype, np.floating)
    return actions.round().astype(space.dtype) if is_whole else actions


def flat_bounds(space: spaces.Space, device: th.device | str = "cpu") -> tuple[Tensor, Tensor]:
    assert isinstance(space, spaces.Box)
    # float64's largest number is infinite as a float32.
    low, high = (th.tensor(x, dtype=th.float32, device=device).flatten().nan_to_num() for x in (space.low, space.high))
    return low, high


def action_bounds(policy: BasePolicy) -> tuple[Tensor, Tensor]:
    """Return the flat bounds of a policy's Box actions, in the units of its distribution."""
    low, high = flat_bounds(policy.action_space, policy.device)
    return (-th.ones_like(low), th.ones_like(high)) if policy.squash_output else (low, high)
