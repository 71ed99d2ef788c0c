"""Cloning: the policy's first updates, on the action term alone."""

import math
from collections.abc import Iterator
from contextlib import contextmanager

import torch as th
from gymnasium import spaces
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.preprocessing import preprocess_obs
from stable_baselines3.common.utils import update_learning_rate
from torch import Tensor, nn
from tqdm.auto import trange

from sb3_sail.common.observations import has_images
from sb3_sail.common.schedules import Decay
from sb3_sail.imitation.comparison import Comparison
from sb3_sail.imitation.policy_loss import PolicyLoss
from sb3_sail.policies import SB3_EXTRACTORS, SailPolicy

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
# The prior weighs so many times more on an input that the map suspects.
HIDDEN_INPUT_COST = 20.0
UNUSED = 0.05  # An input's weights, as a share of the largest ones.


def clone(loss: PolicyLoss, comparison: Comparison, n_updates: int, sparsity: float, progress_bar: bool) -> float:
    """Fit the policy to the demonstrated actions, and return the last value of the action term.

    :param sparsity: Weight of a group lasso on the first layer's inputs, without which a few episodes are fitted on
        inputs that do not matter. As a prior it counts once against all steps, and fades where those are plentiful.
    """
    assert loss.action_term is not None
    policy, parameters = loss.policy, list(loss.parameters.values())
    optimizer = th.optim.Adam(parameters, LEARNING_RATE, fused=True)
    current = [parameter.detach() for parameter in parameters]
    average = [parameter.clone() for parameter in current]
    sees_images = has_images(comparison.encoder.space)
    n_unaveraged = int((1 - AVERAGE_LAST) * n_updates) if sees_images else n_updates - 1
    learning_rate = Decay(LEARNING_RATE, half_life=math.inf, warm_up=WARM_UP * n_updates if sees_images else 0)
    coef = loss.action_coef or FALLBACK_ACTION_COEF
    n_steps = max(len(loss.action_term), FEW_STEPS)
    first_layer = next(policy.mlp_extractor.policy_net.children(), None)
    policy.set_training_mode(True)
    with _seeing_gaps(policy, first_layer, comparison) as costs:
        for update in trange(1, 1 + n_updates, desc="Cloning", disable=not progress_bar):
            update_learning_rate(optimizer, learning_rate(update))
            error = loss.action_term.loss(policy)
            terms = {"action": coef * error}
            if sparsity and isinstance(first_layer, nn.Linear) and first_layer.in_features > FEW_INPUTS:
                terms["sparsity"] = coef * sparsity / n_steps * (costs * first_layer.weight.norm(dim=0)).sum()
            loss.descend(optimizer, terms)
            if update > n_unaveraged:
                th._foreach_lerp_(average, current, 1 / (update - n_unaveraged))
        th._foreach_copy_(current, average)
    policy.set_training_mode(False)
    return error.item()


@contextmanager
def _seeing_gaps(
    policy: ActorCriticPolicy, layer: nn.Module | None, comparison: Comparison
) -> Iterator[Tensor | float]:
    """Show the first layer the map's gaps, and give each input's cost under the prior.

    The gaps are linear in the layer's inputs, so afterwards its weights take them in.
    """
    encoder, space = comparison.encoder, policy.observation_space
    is_direct = encoder.extractor is None and type(policy.pi_features_extractor) in SB3_EXTRACTORS
    is_direct &= getattr(policy, "standardize_inputs", False)
    if not (is_direct and isinstance(policy, SailPolicy) and isinstance(layer, nn.Linear)):
        yield 1.0
        return
    # The policy joins a Dict in the space's order, and the encoder in that of the alphabet.
    columns = encoder.input_map.columns_of(list(space) if isinstance(space, spaces.Dict) else ["observations"])
    order, observations = th.tensor(columns, device=encoder.device), comparison.observations()[0]
    partners = encoder.input_map.partners[order]
    has_partner, partners = partners >= 0, order.argsort()[partners]
    spreads = policy.pi_features_extractor(preprocess_obs(observations, space)).std(0, correction=0)
    own = (spreads / encoder.standardizer.spread[order]).where(has_partner, 1.0)
    other = has_partner * -spreads[partners] / encoder.standardizer.spread[order]
    try:
        with layer.register_forward_pre_hook(lambda _, inputs: own * inputs[0] + other * inputs[0][:, partners]):
            yield th.where(encoder.input_map.suspects[order], HIDDEN_INPUT_COST, 1.0)
    finally:
        weight = layer.weight.detach()
        weight.copy_((own * weight).index_add(1, partners, other * weight))
    # Learning's noise would grow their weights again, and bring back what the prior has removed.
    sizes, input_map = weight.norm(dim=0)[order.argsort()], encoder.input_map
    input_map.unread.copy_(input_map.suspects & (sizes < UNUSED * sizes.max()))
    input_map.unread[input_map.partners[input_map.partners >= 0]] = False
    policy.standardizer.ignore(input_map.unread[order])
