"""The three versions of a policy that learning needs, and the one that the user holds."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from copy import deepcopy
from typing import Any

import numpy as np
import torch as th
from stable_baselines3.common.policies import ActorCriticPolicy
from torch import Tensor

from sb3_sail.policies import NOISE_SCALE, actor_parameters

VERSIONS = ("learner", "average", "clone")
FIELDS = (
    "has_started",
    "has_clone",
    "averaged_at",
    "cloned_at",
    "gives_average",
    "log_noise_scale",
    "was_handed_weights",
)
FITTED_TYPES = (Tensor, np.ndarray, np.generic, int, float)


class Versions:
    """The ``learner`` explores and is updated, ``average`` is its running mean, and ``clone`` is where it began.

    Each is a module of its own. ``policy``, which the user holds, has a copy of the average's or the clone's weights.
    """

    def __init__(self, policy: ActorCriticPolicy) -> None:
        self.policy = policy
        self.learner, self.average, self.clone = (_copy_of(policy) for _ in VERSIONS)
        policy.register_load_state_dict_post_hook(_note_handed_weights)
        #: The learner's parameters that actions depend on.
        self.actor = actor_parameters(self.learner)
        self._find_tensors()
        self._own_parameters = {policy.get_parameter(name) for name in self.actor}
        for module in (policy, self.average, self.clone):
            module.set_training_mode(False)
        self.has_started = self.has_clone = self.gives_average = False
        self.averaged_at = self.cloned_at = 0
        self.log_noise_scale = 0.0  # How much of the learner's `log_std` is due to `noise_scale`.

    def _find_tensors(self) -> None:
        self._tensors = {name: self._tensors_of(getattr(self, name)) for name in (*VERSIONS, "policy")}
        self._given = [tensor.clone() for tensor in self._values("policy")]  # To notice the user's edits by.

    def _tensors_of(self, module: ActorCriticPolicy) -> dict[str, Tensor]:
        return {name: module.get_parameter(name).detach() for name in self.actor} | dict(module.named_buffers())

    def _values(self, version: str) -> list[Tensor]:
        return list(self._tensors[version].values())

    def belong_to(self, policy: ActorCriticPolicy) -> bool:
        """Whether this is still the policy that they were made from, perhaps compiled, with the same layers."""
        return self._own_parameters <= set(policy.parameters())

    def give(self, average: bool) -> None:
        """Put the average's weights in the user's policy, or else the clone's."""
        self.gives_average = average
        pairs = list(zip(self._values("policy") + self._given, 2 * self._values(self._given_version), strict=True))
        for dtype in {source.dtype for _, source in pairs}:  # All weights in one call, which Ctrl-C cannot cut in two.
            targets, sources = zip(*(pair for pair in pairs if pair[1].dtype == dtype), strict=True)
            th._foreach_copy_(targets, sources)
        _redraw_noise(self.policy)

    @property
    def _given_version(self) -> str:
        return "average" if self.gives_average else "clone"

    def take_fixed_parameters(self) -> None:
        """Pass on the parameters that learning leaves alone, such as a frozen backbone's."""
        for name, parameter in self.policy.named_parameters():
            for version in VERSIONS if name not in self.actor else ():
                getattr(self, version).get_parameter(name).detach().copy_(parameter.detach())

    def take_edits(self) -> bool:
        """Pass on to all versions what the user changed in the policy, and return whether there was anything."""
        for name, parameter in self.actor.items():
            parameter.requires_grad_(self.policy.get_parameter(name).requires_grad)
        self._tensors["policy"] = self._tensors_of(self.policy)  # A parameter may have been given new storage.
        pairs = zip(self._tensors["policy"].items(), self._given, strict=True)
        edits = [(name, value, given) for (name, value), given in pairs if not value.equal(given)]
        for name, value, given in edits:
            for target in (*(self._tensors[version][name] for version in VERSIONS), given):
                target.copy_(value.where(value != given, target))
        self.was_handed_weights = False
        return bool(edits)

    def restart_from(self, version: str) -> None:
        """Make ``"policy"`` or ``"learner"`` the clone, from which learning begins."""
        self._copy_whole(version)
        self.log_noise_scale = float(getattr(self.learner, NOISE_SCALE, 0.0))
        self.averaged_at = self.cloned_at = 0
        self.give(average=False)

    def _copy_whole(self, version: str) -> None:
        source = getattr(self, version)
        for target in (getattr(self, name) for name in (*VERSIONS, "policy") if name != version):
            # An extractor's `fit` may have replaced a buffer, or set a plain attribute.
            for mine, theirs in list(zip(target.modules(), source.modules(), strict=False))[1:]:
                plain = {name: value for name, value in vars(theirs).items() if isinstance(value, FITTED_TYPES)}
                for name, value in (plain | dict(theirs.named_buffers(recurse=False))).items():
                    setattr(mine, name, value.detach().clone() if isinstance(value, Tensor) else value)
            target.load_state_dict(source.state_dict())
            target.set_training_mode(False)
        self._find_tensors()
        self.was_handed_weights = False

    @property
    def was_handed_weights(self) -> bool:
        """Whether the user has loaded another policy's weights into theirs."""
        return getattr(self.policy, "_was_handed_weights", False)

    @was_handed_weights.setter
    def was_handed_weights(self, value: bool) -> None:
        self.policy._was_handed_weights = value  # type: ignore[assignment]

    def scale_noise(self, scale: float) -> None:
        """Multiply the learner's noise by this, in place of the factor from before."""
        self.learner.log_std.data += math.log(scale) - self.log_noise_scale
        self.log_noise_scale = math.log(scale)

    def update_average(self, steps: int, last_share: float) -> None:
        """Count the learner in. The average lags as far as a plain mean over this last share of all steps would."""
        elapsed, span, self.averaged_at = steps - self.averaged_at, last_share * steps / 2, steps
        share = elapsed / (elapsed + span) if span else 1.0
        average, learner = self._tensors["average"], self._tensors["learner"]
        for name, value in learner.items():
            if name in self.actor:
                average[name].lerp_(value, share)
            elif name != NOISE_SCALE:
                average[name].copy_(value)
        # Weights that are handed to a new model must not have their noise scaled twice.
        if NOISE_SCALE in average:
            average[NOISE_SCALE] += share * (self.log_noise_scale - average[NOISE_SCALE])
        elif "log_std" in self.actor:
            average["log_std"] -= share * self.log_noise_scale

    @contextmanager
    def optimizing_learner(self) -> Iterator[None]:
        """Within the block, ``policy.optimizer`` steps the learner's parameters in place of the policy's own."""
        self._redirect(self.policy, self.learner)
        try:
            yield
        finally:
            self._redirect(self.learner, self.policy)

    def _redirect(self, source: ActorCriticPolicy, target: ActorCriticPolicy) -> None:
        optimizer, targets = self.policy.optimizer, dict(target.named_parameters())
        twins = {parameter: targets[name] for name, parameter in source.named_parameters() if name in targets}
        for group in optimizer.param_groups:
            group["params"] = [twins.get(parameter, parameter) for parameter in group["params"]]
        for parameter in twins.keys() & optimizer.state.keys():
            optimizer.state[twins[parameter]] = optimizer.state.pop(parameter)

    def state_dict(self) -> dict[str, Any]:
        return {name: self._tensors[name] for name in VERSIONS} | {name: getattr(self, name) for name in FIELDS}

    def load_state_dict(self, state: dict[str, Any], strict: bool = True) -> None:
        self._copy_whole("policy")
        for version in VERSIONS:
            for name, tensor in self._tensors[version].items():
                tensor.copy_(state[version].get(name, tensor))
        for name in FIELDS:
            setattr(self, name, state[name])
        self._given = [tensor.clone() for tensor in self._values(self._given_version)]


def _note_handed_weights(policy: Any, mismatch: Any) -> None:
    # An extractor's weights alone are a start for cloning, and no policy yet.
    policy._was_handed_weights = not any("action_net." in key for key in mismatch.missing_keys)


def _copy_of(policy: ActorCriticPolicy) -> ActorCriticPolicy:
    _redraw_noise(policy)
    # A tensor that was computed with a gradient, as by `weight_norm`, cannot be copied with it.
    computed = (value for part in policy.modules() for value in vars(part).values() if isinstance(value, Tensor))
    return deepcopy(policy, {id(policy.optimizer): None} | {id(value): value.detach().clone() for value in computed})


@th.no_grad()
def _redraw_noise(policy: ActorCriticPolicy) -> None:
    if policy.use_sde:
        policy.reset_noise()
