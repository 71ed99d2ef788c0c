from copy import deepcopy

import pytest
import torch as th

from sb3_sail.common.soap import MAX_SIDE, Soap


def fit(optimizer, layer, inputs, targets, n_steps):
    decay = th.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.01, n_steps)
    for step in range(n_steps):
        optimizer.zero_grad()
        rows = slice(step * 32 % len(inputs), step * 32 % len(inputs) + 32)
        (layer(inputs[rows]) - targets[rows]).square().mean().backward()
        optimizer.step()
        decay.step()
    return (layer(inputs) - targets).square().mean().item()


def adam(layer, lr):
    return th.optim.Adam(layer.parameters(), lr, betas=(0.9, 0.99), fused=True)


@pytest.fixture(autouse=True)
def _seed():
    th.manual_seed(0)


def test_on_correlated_inputs_it_learns_far_faster_than_adam():
    mixing = th.logspace(0, -1.7, 12)[:, None] * th.linalg.qr(th.randn(12, 12)).Q
    causes = th.randn(256, 12)
    inputs, targets = causes @ mixing, 0.01 * causes @ th.randn(12, 3)
    first = th.nn.Linear(12, 3, bias=False)
    second = deepcopy(first)
    with_soap = fit(Soap(first.parameters(), 1e-2), first, inputs, targets, 600)
    assert with_soap < fit(adam(second, 1e-2), second, inputs, targets, 600) / 10


def test_where_both_sides_are_too_long_it_is_adam():
    first = th.nn.Linear(MAX_SIDE + 1, MAX_SIDE + 1)
    second, data = deepcopy(first), th.randn(2, 8, MAX_SIDE + 1)
    fit(Soap(first.parameters(), 1e-3), first, *data, 6)
    fit(adam(second, 1e-3), second, *data, 6)
    th.testing.assert_close(first.state_dict(), second.state_dict(), atol=1e-4, rtol=0)


@pytest.mark.parametrize("layout", [th.contiguous_format, th.channels_last])
def test_a_convolution_learns_as_the_matrix_that_it_is(layout):
    convolution, linear = th.nn.Conv2d(2, 8, 2).to(memory_format=layout), th.nn.Linear(8, 8)
    linear.load_state_dict({"weight": convolution.weight.flatten(1), "bias": convolution.bias})
    images, targets = th.randn(32, 2, 2, 2), th.randn(32, 8)
    first = fit(Soap(convolution.parameters(), 1e-2), convolution, images, targets[..., None, None], 20)
    assert first == pytest.approx(
        fit(Soap(linear.parameters(), 1e-2), linear, images.flatten(1), targets, 20), rel=0.02
    )


def test_it_goes_on_from_adams_state_with_the_step_that_adam_would_take():
    first, data = th.nn.Linear(4, 4), th.randn(2, 16, 4)
    old = adam(first, 1e-2)
    fit(old, first, *data, 5)
    second = deepcopy(first)
    new = Soap(second.parameters(), 1e-2)
    new.load_state_dict(deepcopy(old.state_dict()))
    fit(old, first, *data, 1)
    fit(new, second, *data, 1)
    th.testing.assert_close(first.state_dict(), second.state_dict())
    th.testing.assert_close(first.weight.grad, second.weight.grad)
