"""The ratio model."""

from copy import deepcopy

import pytest
import torch as th
from torch.nn import functional as F

from sb3_sail.imitation.input_map import InputMap
from sb3_sail.imitation.ratio import BATCH_SIZE, TERMINAL_WEIGHT, EncodedStates, RatioModel


@pytest.fixture(autouse=True)
def _seed():
    th.manual_seed(0)


def gradients(network):
    return {name: parameter.grad for name, parameter in network.named_parameters()}


def test_the_ratio_model_descends_on_weighted_cross_entropy_plus_the_penalty():
    model = RatioModel(InputMap(list("abcd")), gradient_penalty=3.0)
    reference = deepcopy(model)
    visited, shown = (EncodedStates(th.randn(50, 4), th.rand(50) < 0.2) for _ in range(2))
    th.manual_seed(1)
    model.update(visited, shown)

    th.manual_seed(1)
    samples = [states.sample(BATCH_SIZE) for states in (visited, shown)]
    loss = 0
    for label, states in enumerate(samples):
        weights = 1 + (TERMINAL_WEIGHT - 1) * states.terminal
        loss += F.binary_cross_entropy_with_logits(reference(states), th.full_like(weights, label), weights)
    between = th.lerp(*map(reference._inputs, samples), th.rand(BATCH_SIZE, 1)).requires_grad_()
    (derivative,) = th.autograd.grad(reference.network(between).sum(), between, create_graph=True)
    (loss + 3.0 * derivative[:, :4].square().sum(1).mean()).backward()
    th.testing.assert_close(gradients(model), gradients(reference))


def test_the_ratio_is_cut_off_at_its_ceiling():
    model = RatioModel(InputMap(["a"]), 0.1, ceiling=1.5)
    model.network = th.nn.Linear(2, 1, bias=False)
    model.network.weight.data = th.tensor([[1.0, 0.0]])
    states = EncodedStates(th.tensor([[0.1], [1.0], [40.0]]).log(), th.zeros(3, dtype=th.bool))
    th.testing.assert_close(model.ratio(states), th.tensor([0.1, 1.0, 1.5]))
