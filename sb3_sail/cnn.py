"""A convolutional network that is small enough to train on a CPU."""

from typing import ClassVar

import torch as th
from gymnasium import spaces
from torch import Tensor, nn

from sb3_sail.common.extractors import Extractor
from sb3_sail.common.observations import is_image


class SmallCNN(Extractor):
    """SB3's ``NatureCNN`` with half the channels, and in the memory layout that CPUs convolve fastest.

    :param observation_space: Images with the channels first, at least 36 x 36.
    :param features_dim: The size of the output.
    """

    net_arch: ClassVar[list[int]] = [64, 64]
    standardize_inputs = True

    def __init__(self, observation_space: spaces.Box, features_dim: int = 256) -> None:
        super().__init__(observation_space, features_dim)
        if not is_image(observation_space):
            raise ValueError(f"SmallCNN takes images, not {observation_space}.")
        self.convolutions = nn.Sequential(
            nn.Conv2d(observation_space.shape[0], 16, 8, stride=4),
            nn.ReLU(inplace=True),
            nn.Conv2d(16, 32, 4, stride=2),
            nn.ReLU(inplace=True),
            nn.Conv2d(32, 32, 3),
            nn.ReLU(inplace=True),
            nn.Flatten(),
        )
        with th.no_grad():
            n_flat = self.convolutions(th.zeros(1, *observation_space.shape)).shape[1]
        self.linear = nn.Sequential(nn.Linear(n_flat, features_dim), nn.ReLU())

    def stages(self) -> tuple[nn.Module, nn.Module]:
        return self.convolutions, self.linear

    def to_float(self, images: Tensor) -> Tensor:
        # Stacking puts the channels last four times as fast as `to(memory_format=...)` does.
        return th.stack(images.unbind(1), -1).permute(0, 3, 1, 2).float()

    def forward(self, observations: Tensor) -> Tensor:
        return self.linear(self.convolutions(observations.contiguous(memory_format=th.channels_last)))
