"""Gradients worked out without autograd, against autograd on the losses themselves."""

from copy import deepcopy

import pytest
import torch as th
from torch import nn
from torch.nn import functional as F

from sb3_sail.common.backprop import PerceptronBackprop, backprop_through
from sb3_sail.common.layers import mlp
from sb3_sail.imitation.ratio import BATCH_SIZE, TERMINAL_WEIGHT, EncodedStates, RatioModel


@pytest.fixture(autouse=True)
def _seed():
    th.manual_seed(0)


def gradients(network):
    return {name: parameter.grad for name, parameter in network.named_parameters()}


def layers(first, second=None):
    return nn.Sequential(nn.Linear(3, 9), first, nn.Linear(9, 5), second or first, nn.Linear(5, 2))


def with_hook():
    network = layers(nn.ReLU())
    network[2].register_forward_hook(lambda module, inputs, outputs: 2 * outputs)
    return network


def with_frozen_layer():
    network = layers(nn.ReLU())
    network[0].requires_grad_(False)
    return network


def with_weight_norm():
    network = layers(nn.ReLU())
    nn.utils.parametrizations.weight_norm(network[0])
    return network


@pytest.mark.parametrize(
    ("build", "is_plain"),
    [
        (lambda: layers(nn.ReLU()), True),
        (lambda: layers(nn.SiLU()), True),
        (lambda: layers(nn.Tanh()), True),
        (lambda: nn.Sequential(nn.Linear(3, 2)), True),
        (lambda: layers(nn.ELU()), False),
        (lambda: layers(nn.ReLU(), nn.Tanh()), False),
        (lambda: nn.Sequential(nn.Linear(3, 2), nn.Tanh()), False),
        (lambda: nn.Sequential(nn.Linear(3, 2, bias=False)), False),
        (with_hook, False),
        (with_frozen_layer, False),
        (with_weight_norm, False),
    ],
)
def test_any_network_gets_autograds_outputs_and_gradients(build, is_plain):
    network, inputs, slope = build(), th.randn(7, 3), th.randn(7, 2)
    reference = deepcopy(network)
    expected = reference(inputs)
    expected.backward(slope)

    backprop = backprop_through(network)
    assert isinstance(backprop, PerceptronBackprop) == is_plain
    with th.no_grad():
        for _ in range(2):  # The second gradient replaces the first.
            outputs = backprop.forward(inputs)
            backprop.backward(slope)
    th.testing.assert_close(outputs, expected.detach())
    th.testing.assert_close(gradients(network), gradients(reference))


@pytest.mark.parametrize("net_arch", [(), (6,), (9, 5, 7)])
def test_the_penalty_has_the_gradient_that_differentiating_twice_gives(net_arch):
    network, inputs, slope, coefs = mlp(3, 1, net_arch), th.randn(11, 3), th.randn(7, 1), th.rand(3)
    reference, penalized = deepcopy(network), inputs[7:].clone().requires_grad_()
    (derivative,) = th.autograd.grad(reference(penalized).sum(), penalized, create_graph=True)
    ((slope * reference(inputs[:7])).sum() + (coefs * derivative.square()).sum()).backward()

    backprop = PerceptronBackprop(network)
    with th.no_grad():
        backprop.forward(inputs)
        backprop.backward_with_penalty(slope, coefs)
    th.testing.assert_close(gradients(network), gradients(reference))


def test_the_ratio_model_descends_on_weighted_cross_entropy_plus_the_penalty():
    model = RatioModel(4, gradient_penalty=3.0, ending_cost=0.0)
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
