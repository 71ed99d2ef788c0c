"""Cloning: the policy's first updates, on the action term alone."""

import math
from collections.abc import Iterator
from contextlib import contextmanager

import torch as th
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.preprocessing import preprocess_obs
from stable_baselines3.common.utils import update_learning_rate
from torch import nn
from tqdm.auto import trange

from sb3_sail.common.observations import has_images
from sb3_sail.common.schedules import Decay
from sb3_sail.common.weights import Weights
from sb3_sail.imitation.landmarks import gap_matrix
from sb3_sail.imitation.policy_loss import PolicyLoss
from sb3_sail.imitation.reference import Reference
from sb3_sail.policies import SB3_EXTRACTORS

LEARNING_RATE = 1e-3
# The weight sets the balance with the prior, as it will later. If it is zero, this stands in.
FALLBACK_ACTION_COEF = 0.06
# A CNN's last weights play far worse than their mean over this last share of cloning.
AVERAGE_LAST = 0.5
# Where the whole image changes, as in a scrolling game, full steps at the start leave a CNN blind for good.
WARM_UP = 0.2
# Among so few inputs none is to spare, and the prior on sparsity would only blur the fit.
FEW_INPUTS = 3
# The prior counts against at least so many steps. It would outweigh a handful, and the clone would ignore every input.
FEW_STEPS = 100


def clone(loss: PolicyLoss, reference: Reference, n_updates: int, sparsity: float, progress_bar: bool) -> float:
    """Fit the policy to the demonstrated actions, and return the last value of the action term.

    :param sparsity: Weight of a group lasso on the first layer's inputs, without which a few episodes are fitted on
        inputs that do not matter. As a prior it counts once against all steps, and fades where those are plentiful.
    """
    assert loss.action_term is not None
    policy, parameters = loss.policy, list(loss.parameters.values())
    optimizer = th.optim.Adam(parameters, LEARNING_RATE, fused=True)
    average = Weights(parameters)
    sees_images = has_images(policy.observation_space)
    n_unaveraged = int((1 - AVERAGE_LAST) * n_updates) if sees_images else n_updates - 1
    learning_rate = Decay(LEARNING_RATE, half_life=math.inf, warm_up=WARM_UP * n_updates if sees_images else 0)
    coef = loss.action_coef or FALLBACK_ACTION_COEF
    n_steps = max(len(loss.action_term), FEW_STEPS)
    first_layer = next(policy.mlp_extractor.policy_net.children(), None)
    policy.set_training_mode(True)
    with _seeing_gaps(policy, first_layer, reference):
        for update in trange(1, 1 + n_updates, desc="Cloning", disable=not progress_bar):
            update_learning_rate(optimizer, learning_rate(update))
            error = loss.action_term.loss(policy)
            terms = {"action": coef * error}
            if sparsity and isinstance(first_layer, nn.Linear) and first_layer.in_features > FEW_INPUTS:
                terms["sparsity"] = coef * sparsity / n_steps * first_layer.weight.norm(dim=0).sum()
            loss.descend(optimizer, terms)
            if update > n_unaveraged:
                average.blend(parameters, 1 / (update - n_unaveraged))
        average.install()
    policy.set_training_mode(False)
    return error.item()


@contextmanager
def _seeing_gaps(policy: ActorCriticPolicy, layer: nn.Module | None, reference: Reference) -> Iterator[None]:
    """Show the first layer the gaps to landmarks. They are linear in its inputs, so its weights then take them in."""
    is_direct = reference.encoder.extractor is None and getattr(policy, "standardize_inputs", False)
    if not (is_direct and isinstance(layer, nn.Linear) and type(policy.pi_features_extractor) in SB3_EXTRACTORS):
        yield
        return
    episodes = (
        preprocess_obs(reference.observations(rows)[0], policy.observation_space) for rows in reference.episodes()
    )
    matrix = gap_matrix([policy.pi_features_extractor(episode) for episode in episodes])
    try:
        with layer.register_forward_pre_hook(lambda _, inputs: inputs[0] @ matrix):
            yield
    finally:
        layer.weight.data.copy_(layer.weight.data @ matrix.T)
