"""What a features extractor can tell the algorithms about itself."""

from typing import ClassVar

import torch as th
from gymnasium import spaces
from stable_baselines3.common.preprocessing import is_image_space, preprocess_obs
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from stable_baselines3.common.type_aliases import PyTorchObs
from torch import Tensor, nn

from sb3_sail.common.observations import is_image


class Extractor(BaseFeaturesExtractor):
    """An SB3 features extractor that the ratio model and the head see through too. Every member below is optional."""

    #: The policy's default hidden layers after it.
    net_arch: ClassVar[list[int]] = [128, 128]
    #: Whether, by default, the policy standardises its inputs for it.
    standardize_inputs: ClassVar[bool] = False

    def fit(self, observations: PyTorchObs) -> None:
        """Adapt to a sample of demonstrated observations, given as ``forward`` takes them. Called before cloning."""

    def stages(self) -> tuple[nn.Module, nn.Module]:
        """Return two modules that together compute ``forward``.

        If the first has no parameters, or ``freeze_convolutions`` fixes them, ``SAIL`` runs it once an observation.
        """
        return self, nn.Identity()

    @property
    def n_ratio_features(self) -> int:
        """The ratio model sees this many of the first features."""
        return self.features_dim

    def to_float(self, images: Tensor) -> Tensor:
        """Return a copy of a batch of images as floats, in the memory layout that ``forward`` reads fastest."""
        return images.contiguous().to(th.float32, copy=True)


def is_fixed(module: nn.Module) -> bool:
    return next(module.parameters(), None) is None


def preprocess(observations: PyTorchObs, extractor: nn.Module, space: spaces.Space, normalize: bool) -> PyTorchObs:
    """SB3's ``preprocess_obs``. For images that makes more copies, which cost a third of a small CNN's update."""
    if isinstance(extractor, Extractor) and isinstance(observations, Tensor) and is_image(space):
        images = extractor.to_float(observations)
        return images.div_(255) if normalize and is_image_space(space) else images
    return preprocess_obs(observations, space, normalize)
