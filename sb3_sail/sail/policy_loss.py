"""The loss on which ``SAIL``'s policy descends, and the figures that it logs."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field

import torch as th
from stable_baselines3.common.distributions import Distribution
from stable_baselines3.common.policies import ActorCriticPolicy
from torch import Tensor

from sb3_sail.common.observations import take
from sb3_sail.imitation.cloning import ActionTerm
from sb3_sail.sail.surrogate import Surrogate

Named = dict[str, Tensor]


@dataclass
class PolicyLoss:
    """The sum of one update's terms, for any policy.

    :param regularizers: Returns the terms that depend only on a distribution's first ``n`` rows.
    """

    policy: ActorCriticPolicy
    objective: Surrogate
    action_term: ActionTerm | None
    action_coef: float
    regularizers: Callable[[Distribution, int], Named]
    history: dict[str, list[Tensor]] = field(default_factory=lambda: defaultdict(list), init=False)

    def terms(self, rows: Tensor) -> Named:
        """Return the weighted terms on these steps, and on a fresh sample of demonstrated ones."""
        return self._evaluate(rows, *self._minibatch(rows))[0]

    def backward(self, rows: Tensor) -> None:
        """Make the gradient of their sum the parameters' ``grad``."""
        self.policy.optimizer.zero_grad()
        losses, figures = self._evaluate(rows, *self._minibatch(rows))
        for name, value in figures.items():
            self.history[name].append(value.detach())
        if losses:
            figures["train/loss"].backward()

    def figures(self) -> Named:
        """Return each figure's mean over the calls to ``backward``."""
        return {name: th.stack(values).mean() for name, values in self.history.items()}

    def _minibatch(self, rows: Tensor) -> tuple[Distribution, Tensor]:
        observations, actions = take(self.objective.steps.observations, rows), self.objective.steps.actions[rows]
        if self.action_term is not None:
            observations, actions = self.action_term.append_sample(observations, actions)
        return self.policy.get_distribution(observations), actions

    def _evaluate(self, rows: Tensor, distribution: Distribution, actions: Tensor) -> tuple[Named, Named]:
        n = len(rows)
        log_prob = distribution.log_prob(actions)[:n]
        losses, figures = self.objective.evaluate(rows, log_prob)
        figures["train/policy_gradient_loss"] = sum(losses.values(), log_prob.new_zeros(()))
        if self.action_term is not None:
            figures["sail/action_loss"] = self.action_term.losses(distribution, actions)[n:].mean()
            losses["action"] = self.action_coef * figures["sail/action_loss"]
        losses |= self.regularizers(distribution, n)
        figures["train/loss"] = sum(losses.values(), log_prob.new_zeros(()))
        return losses, figures
