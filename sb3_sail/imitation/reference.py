"""The demonstrations, and how the states that the policy visits compare with them."""

from typing import Any

import numpy as np
import torch as th
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.type_aliases import PyTorchObs
from stable_baselines3.common.vec_env import VecEnv
from torch import Tensor

from sb3_sail.common.arguments import require_arguments
from sb3_sail.common.observations import has_images, random_rows, tabulate, to_tensors
from sb3_sail.demonstrations import Demonstrations
from sb3_sail.demonstrations.fitting import FittedDemonstrations
from sb3_sail.imitation.encoder import StateEncoder
from sb3_sail.imitation.ratio import EncodedStates, RatioModel, demonstration_distance

# Longer demonstrations are sampled, so that an iteration's cost does not grow with them.
MAX_STATES = 2048


class Reference:
    """Owns the demonstrations, the encoder in which states are compared, and the ratio model that compares them.

    :param absorbing: If false, as at gamma = 1, an episode's end leads to the next start.
    """

    saved = ("encoder", "ratio_model", "ratio_model.optimizer")

    def __init__(self, policy: ActorCriticPolicy, with_motion: bool, ratio_kwargs: dict[str, Any], absorbing: bool):
        require_arguments("ratio_kwargs", ratio_kwargs, RatioModel)
        self._space, self._device, self._absorbing = policy.observation_space, policy.device, absorbing
        self.encoder = StateEncoder(policy, with_motion).to(self._device)
        self.ratio_model = RatioModel(self.encoder.n_ratio_inputs, **ratio_kwargs).to(self._device)
        self.demonstrations: FittedDemonstrations | None = None
        self._fitted_to: tuple[Any, Any] = (None, None)
        self._encoded: EncodedStates | None = None

    def show(self, demonstrations: Demonstrations | None, env: VecEnv | None) -> None:
        """Check the demonstrations against the environment, unless both are the ones from before."""
        self._encoded = None
        if self._fitted_to[0] is not demonstrations or self._fitted_to[1] is not env:
            is_ready = demonstrations is not None and env is not None
            self.demonstrations = FittedDemonstrations(demonstrations, env) if is_ready else None  # type: ignore[arg-type]
            self._fitted_to = (demonstrations, env)

    def observations(self, rows: np.ndarray | None = None) -> tuple[PyTorchObs, Tensor]:
        """Return the states that these demonstrated steps reached, or a sample of all, and which are terminal."""
        steps = self.demonstrations
        assert steps is not None
        rows = self.sample_rows() if rows is None else rows
        # Where nothing absorbs, start states take the place of last ones.
        observations = steps.next_observations(rows) if self._absorbing else steps.observations(rows)
        terminal = th.as_tensor(steps.terminals[rows] & self._absorbing, device=self._device)
        return to_tensors(observations, self._space, self._device), terminal

    def states(self) -> EncodedStates:
        """Return a sample of the demonstrated states, encoded."""
        assert self.demonstrations is not None
        if not has_images(self._space):
            return self._encode(self.sample_rows())
        if self._encoded is None:  # The encoder is fixed, so each image passes through it once.
            self._encoded = EncodedStates(*tabulate(self._encode, self.demonstrations.n_steps))
        return self._encoded.take(th.as_tensor(self.sample_rows(), device=self._device))

    def sample_rows(self) -> np.ndarray:
        assert self.demonstrations is not None
        n_steps = self.demonstrations.n_steps
        return random_rows(n_steps, MAX_STATES) if n_steps > MAX_STATES else np.arange(n_steps)

    def _encode(self, rows: np.ndarray) -> EncodedStates:
        observations, terminal = self.observations(rows)
        return EncodedStates(self.encoder(observations), terminal)

    def fit_encoder(self, policy: ActorCriticPolicy, visited: PyTorchObs) -> None:
        """Fix the encoder, on the first call."""
        if not self.encoder.fitted:
            self.encoder.fit(policy, visited if self.demonstrations is None else self.observations()[0])

    def log_closeness(self, logger: Logger, visited: EncodedStates, shown: EncodedStates) -> None:
        logger.record("sail/ratio_accuracy", self.ratio_model.accuracy(visited, shown))
        logger.record("sail/demonstration_distance", demonstration_distance(visited.encoded, shown.encoded))
