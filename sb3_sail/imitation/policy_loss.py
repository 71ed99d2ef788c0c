"""The loss on which both algorithms' policies descend."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import torch as th
from gymnasium import spaces
from stable_baselines3.common.distributions import Distribution
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.type_aliases import PyTorchObs
from torch import Tensor, nn

from sb3_sail.common.observations import concatenate
from sb3_sail.imitation.action_term import ActionTerm, ActionUnits

Named = dict[str, Tensor]
# Returns the weighted state and reward terms, from a distribution and actions whose first rows are the visited steps.
ReturnTerms = Callable[[Distribution, Tensor], Named]


@dataclass
class PolicyLoss:
    """Adds the action term and the regularisers to an algorithm's own terms, and descends on the sum.

    :param parameters: Those that actions depend on.
    :param bounds_coef: Weight of the penalty on Box actions that aim far outside their bounds.
    """

    policy: ActorCriticPolicy
    parameters: dict[str, nn.Parameter]
    action_term: ActionTerm | None
    action_coef: float
    ent_coef: float
    bounds_coef: float
    weight_decay: float
    max_grad_norm: float

    def terms(self, observations: PyTorchObs, actions: Tensor, return_terms: ReturnTerms) -> Named:
        """Return the weighted terms on these visited steps, and on a fresh sample of demonstrated ones."""
        n = len(actions)
        action_term = self.action_term if self.action_coef else None
        if action_term is not None:  # One forward pass serves both kinds of step.
            demonstrated_observations, demonstrated_actions = action_term.sample()
            observations, actions = (
                concatenate(observations, demonstrated_observations),
                th.cat([actions, demonstrated_actions]),
            )
        distribution = self.policy.get_distribution(observations)
        terms = return_terms(distribution, actions)
        if action_term is not None:
            terms["action"] = self.action_coef * action_term.losses(distribution, actions)[n:].mean()
        if self.ent_coef:
            entropy = distribution.entropy()
            if entropy is None:  # Squashed gSDE has no closed form, so the entropy before squashing stands in.
                entropy = distribution.distribution.entropy().sum(1)  # type: ignore[union-attr]
            terms["entropy"] = -self.ent_coef * entropy[:n].mean()
        if self.action_units is not None:
            terms["bounds"] = self.bounds_coef * self.action_units.overshoot(distribution)[:n].mean()
        return terms

    @cached_property
    def action_units(self) -> ActionUnits | None:
        return ActionUnits(self.policy) if isinstance(self.policy.action_space, spaces.Box) else None

    @cached_property
    def decayed(self) -> list[Tensor]:
        # Decay would pull the log of the noise to 0, which means more noise, not a simpler policy.
        return [parameter for name, parameter in self.parameters.items() if name != "log_std"]

    def descend(self, optimizer: th.optim.Optimizer, terms: Named) -> None:
        """Take one step down the sum of the terms and of the prior on the weights."""
        if not terms:
            return
        optimizer.zero_grad()
        th.stack(list(terms.values())).sum().backward()
        if self.weight_decay and (decayed := [p for p in self.decayed if p.grad is not None]):
            th._foreach_add_([p.grad for p in decayed], [p.detach() for p in decayed], alpha=self.weight_decay)  # type: ignore[misc]
        # `clip_grad_norm_` takes seven times as long on a small network.
        gradients = [parameter.grad for parameter in self.parameters.values() if parameter.grad is not None]
        size = float(th.stack(th._foreach_norm(gradients)).norm())
        if not math.isfinite(size):
            raise FloatingPointError("The policy's gradient holds NaN or infinity. The policy was left as it was.")
        if size > self.max_grad_norm:
            th._foreach_mul_(gradients, self.max_grad_norm / size)
        optimizer.step()

    def log(self, logger: Logger, terms: Named) -> None:
        """Log each term, the size of its gradient, and how far the state and action terms agree."""
        logger.record("train/loss", sum(term.item() for term in terms.values()))
        gradients, unfrozen = {}, [parameter for parameter in self.parameters.values() if parameter.requires_grad]
        for name in terms.keys() & {"state", "action", "reward"}:
            parts = th.autograd.grad(terms[name], unfrozen, retain_graph=True, materialize_grads=True)
            gradients[name] = th.cat([part.flatten() for part in parts])
            logger.record(f"sail/{name}_loss", terms[name].item() / (self.action_coef if name == "action" else 1))
            logger.record(f"sail/{name}_gradient_norm", gradients[name].norm().item())
        if gradients.keys() >= {"state", "action"}:
            logger.record(
                "sail/gradient_cosine", th.cosine_similarity(gradients["state"], gradients["action"], 0).item()
            )
        size = th.cat([parameter.detach().flatten() for parameter in self.decayed]).norm().item()
        logger.record("sail/prior_loss", self.weight_decay * size**2 / 2)
        logger.record("sail/prior_gradient_norm", self.weight_decay * size)
        if hasattr(self.policy, "log_std"):
            logger.record("train/std", self.policy.log_std.exp().mean().item())
