"""Learning above fixed convolutions, which then see a frame once and not in every epoch."""

from functools import cached_property

import numpy as np
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.type_aliases import PyTorchObs
from torch import Tensor, nn

from sb3_sail.cnn import SmallCNN
from sb3_sail.common.observations import tabulate, take
from sb3_sail.demonstrations.fitting import FittedDemonstrations
from sb3_sail.imitation.cloning import ActionTerm
from sb3_sail.policies import CONVOLVED, SailPolicy, sees_sprites


def convolution_parameters(policy: ActorCriticPolicy) -> set[nn.Parameter]:
    if sees_sprites(policy):
        return set()
    extractor = policy.pi_features_extractor
    if not (isinstance(policy, SailPolicy) and isinstance(extractor, SmallCNN)):
        raise ValueError(
            "`freeze_convolutions` needs SAIL's own CnnPolicy, with sb3_sail.cnn.SmallCNN as "
            f"`policy_kwargs['features_extractor_class']`, not {type(policy).__name__} on {type(extractor).__name__}."
        )
    return set(extractor.convolutions.parameters())


class ConvolvedActionTerm(ActionTerm):
    """Serves demonstrated steps as ``SailPolicy.convolve`` gives them. It holds while the convolutions stay put."""

    def __init__(self, policy: SailPolicy, demonstrations: FittedDemonstrations) -> None:
        super().__init__(policy, demonstrations)
        self._policy = policy

    @cached_property
    def _table(self) -> Tensor:
        frames = super()._observations
        # Half precision keeps it smaller than the frames themselves.
        return tabulate(lambda rows: [self._policy.convolve(frames(rows))[CONVOLVED].half()], len(self._actions))[0]

    def _observations(self, rows: np.ndarray) -> PyTorchObs:
        return {CONVOLVED: take(self._table, rows).float()}
