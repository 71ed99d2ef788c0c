"""The demonstrations, and how the states that the policy visits compare with them."""

import inspect
from typing import Any

import numpy as np
import torch as th
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.type_aliases import PyTorchObs
from stable_baselines3.common.vec_env import VecEnv
from torch import Tensor

from sb3_sail.common.arguments import require_arguments
from sb3_sail.common.observations import has_images, leaves, random_rows, spread_out, tabulate, to_tensors
from sb3_sail.demonstrations import Demonstrations
from sb3_sail.demonstrations.fitting import FittedDemonstrations
from sb3_sail.imitation.encoder import StateEncoder
from sb3_sail.imitation.features import CachedFeatures, Features
from sb3_sail.imitation.input_map import InputMap
from sb3_sail.imitation.ratio import EncodedStates, RatioModel, demonstration_distance

# Longer demonstrations are sampled, so that an iteration's cost does not grow with them.
MAX_STATES = 2048
MAX_IMAGES = 32_768
# The map is fitted to so many episodes at most, spread over all, and play is compared with them.
MAX_EPISODES = 32
MAP_ARGUMENTS = list(inspect.signature(InputMap).parameters)[1:]


class Comparison:
    """Owns the demonstrations, the encoder in which states are compared, and the ratio model that compares them.

    :param absorbing: If false, as at gamma = 1, an episode's end leads to the next start.
    """

    saved = ("encoder", "ratio_model", "ratio_model.optimizer")

    def __init__(self, features: Features, ratio_input: str, ratio_kwargs: dict[str, Any], absorbing: bool) -> None:
        self._features, policy = features, features.policy
        self._space, self._device, self._absorbing = policy.observation_space, policy.device, absorbing
        map_kwargs = {name: value for name, value in ratio_kwargs.items() if name in MAP_ARGUMENTS}
        model_kwargs = {name: value for name, value in ratio_kwargs.items() if name not in MAP_ARGUMENTS}
        require_arguments("ratio_kwargs", model_kwargs, RatioModel)
        self.encoder = StateEncoder(policy, ratio_input, map_kwargs).to(self._device)
        self.ratio_model = RatioModel(self.encoder.input_map, **model_kwargs).to(self._device)
        self.demonstrations: FittedDemonstrations | None = None
        self._fitted_to: tuple[Any, Any] = (None, None)
        self.forget()

    def use(self, demonstrations: Demonstrations | None, env: VecEnv | None) -> None:
        """Check the demonstrations against the environment, unless both are the ones from before."""
        if self._fitted_to[0] is not demonstrations or self._fitted_to[1] is not env:
            is_ready = demonstrations is not None and env is not None
            self.demonstrations = FittedDemonstrations(demonstrations, env) if is_ready else None  # type: ignore[arg-type]
            self._fitted_to = (demonstrations, env)
            self.forget()

    def forget(self) -> None:
        """Drop what was worked out from the demonstrations, for a policy whose weights have been replaced."""
        self._encoded: EncodedStates | None = None
        self._features.demonstrations = self.demonstrations
        self._features.forget()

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
        if self.encoder.is_policys_own or not has_images(self._space):
            return self.encode(self.sample_rows())
        if self._encoded is None:  # The encoder is fixed, so an image need pass through it only once.
            rows = spread_out(self.demonstrations.useful_steps, MAX_IMAGES)
            self._encoded = EncodedStates(*tabulate(lambda part: self.encode(rows[part]), len(rows)))
        return self._encoded.sample(MAX_STATES) if len(self._encoded.terminal) > MAX_STATES else self._encoded

    def episodes(self) -> list[np.ndarray]:
        """Return the steps of each demonstration, or of some if there are many."""
        assert self.demonstrations is not None
        return self.demonstrations.episodes(MAX_EPISODES)

    def sample_rows(self) -> np.ndarray:
        assert self.demonstrations is not None
        rows = self.demonstrations.useful_steps
        return rows[random_rows(len(rows), MAX_STATES)] if len(rows) > MAX_STATES else rows

    def encode(self, rows: np.ndarray) -> EncodedStates:
        """Return the states that these demonstrated steps reached."""
        steps = self.demonstrations
        assert steps is not None
        if not (self.encoder.is_policys_own and self._absorbing):
            observations, terminal = self.observations(rows)
            return EncodedStates(self.encoder(observations), terminal)
        # A step reaches the state before the next one, unless it is an episode's last.
        following = (rows + 1) % steps.n_steps
        assert isinstance(self._features, CachedFeatures)
        encoded = self._features.finish(self._features.demonstrated(following))
        if len(last := np.flatnonzero(steps.episode_starts[following])):
            encoded[last] = self.encoder(self.observations(rows[last])[0])
        return EncodedStates(encoded, th.as_tensor(steps.terminals[rows], device=self._device))

    def fit_encoder(self, visited: PyTorchObs | None = None) -> None:
        """Fix the encoder and the map, once: on the demonstrations, or without any on the first visited states."""
        if self.encoder.fitted:
            return
        if self.demonstrations is not None:
            # The map has a meaning for measured quantities, and none for symbols or a network's features.
            is_measured = self.encoder.extractor is None and any(p.dtype.kind == "f" for p in leaves(self._space))
            unpadded = (steps[min(self.demonstrations.n_padded, len(steps) - 1) :] for steps in self.episodes())
            episodes = [self.observations(steps)[0] for steps in unpadded] if is_measured else []
            self.encoder.fit(self._features.policy, self.observations()[0], episodes)
            self.fit_endings()
        elif visited is not None:
            self.encoder.fit(self._features.policy, visited)

    def fit_endings(self) -> None:
        """Take in which demonstrations end in a terminal state."""
        last, terminal = self.encode(np.array([steps[-1] for steps in self.episodes()]))
        self.ratio_model.fit_endings(last[terminal])
        self._encoded = None

    def log_closeness(self, logger: Logger, visited: EncodedStates, demonstrated: EncodedStates) -> None:
        logger.record("sail/ratio_accuracy", self.ratio_model.accuracy(visited, demonstrated))
        logger.record("sail/demonstration_distance", demonstration_distance(visited.encoded, demonstrated.encoded))
