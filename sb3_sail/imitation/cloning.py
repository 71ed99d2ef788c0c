"""Cloning: the policy's first updates, on the action term alone."""

import torch as th
from tqdm.auto import trange

from sb3_sail.common.averaging import WeightAverage
from sb3_sail.common.observations import has_images
from sb3_sail.imitation.policy_loss import PolicyLoss

LEARNING_RATE = 1e-3
# The weight sets the balance with the prior, as it will later. If it is zero, this stands in.
FALLBACK_ACTION_COEF = 0.06
# A CNN's last weights play far worse than their mean over this last share of cloning.
AVERAGE_LAST = 0.5


def clone(loss: PolicyLoss, n_updates: int, progress_bar: bool) -> float:
    """Fit the policy to the demonstrated actions, and return the last value of the action term."""
    assert loss.action_term is not None
    policy, parameters = loss.policy, list(loss.parameters.values())
    optimizer = th.optim.Adam(parameters, LEARNING_RATE, fused=True)
    average = WeightAverage(parameters) if has_images(policy.observation_space) else None
    policy.set_training_mode(True)
    for update in trange(1, 1 + n_updates, desc="Cloning", disable=not progress_bar):
        error = loss.action_term.loss(policy)
        loss.descend(optimizer, {"action": (loss.action_coef or FALLBACK_ACTION_COEF) * error})
        if average is not None and update > (1 - AVERAGE_LAST) * n_updates:
            average.add()
    if average is not None:
        average.adopt()
    policy.set_training_mode(False)
    return error.item()
