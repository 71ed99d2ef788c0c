"""The losses that turn the head's weights into a step of the policy, and the steps they are computed on."""

import math

import numpy as np
import pytest
import torch as th
from gymnasium import spaces

from sb3_sail.heads.scores import Scores
from sb3_sail.heads.solvers import Gradient
from sb3_sail.policies import SailPolicy
from sb3_sail.sail.steps import MAX_IMPORTANCE, RecentSteps, Steps
from sb3_sail.sail.surrogate import CHANGE_PER_CLIP_RANGE, SURROGATES

N = 400


@pytest.fixture(autouse=True)
def _seed():
    th.manual_seed(0)


def loss_of(name, weights, log_change, importance, clip_range):
    steps = Steps(th.zeros(N, 1), th.zeros(N), th.zeros(N), importance)
    terms = {f"term {index}": Gradient(weights=part) for index, part in enumerate(weights)}
    return sum(SURROGATES[name](steps, terms, [], clip_range).evaluate(th.arange(N), log_change).values())


@pytest.mark.parametrize("name", SURROGATES)
def test_the_first_step_follows_the_weighted_scores(name):
    scores, weights, move = th.randn(N, 5), th.randn(2, N), th.zeros(5, requires_grad=True)
    loss_of(name, weights, scores @ move, th.ones(N), 0.2).backward()
    th.testing.assert_close(-move.grad, weights.sum(0) @ scores / N)


@pytest.mark.parametrize(("size", "clip_range"), [(1, 0.2), (100, 0.2), (1, 0.05)])
def test_least_squares_comes_to_rest_at_the_natural_gradient_whatever_the_weights_size(size, clip_range):
    scores, weights, importance = th.randn(N, 5) @ th.randn(5, 5), th.randn(N), 2 * th.rand(N)
    weights /= weights.square().mean().sqrt()
    fisher, gradient = scores.T @ (importance[:, None] * scores), scores.T @ (importance * weights)
    move = (CHANGE_PER_CLIP_RANGE * clip_range * th.linalg.solve(fisher, gradient)).requires_grad_()
    loss_of("least-squares", [size * weights], scores @ move, importance, clip_range).backward()
    assert move.grad.norm() < 1e-3 * size * gradient.norm() / N


def test_clipping_stops_paying_beyond_the_range_but_goes_on_charging():
    weights, log_change = th.tensor([1.0, -1.0]).repeat(N // 2), th.full((N,), math.log(1.5))
    assert loss_of("clipped", [weights], log_change, th.ones(N), 0.2) == pytest.approx((1.5 - 1.2) / 2)


def two_armed_policy():
    policy = SailPolicy(spaces.Box(-1, 1, (1,), np.float32), spaces.Discrete(2), lambda _: 0, net_arch=[])
    th.nn.init.zeros_(policy.action_net.weight)
    return policy


def batch_from(policy, chance, n=10):
    """Set the chance of arm 1, and return steps that pull it exactly that often."""
    policy.action_net.bias.data = th.tensor([1 - chance, chance]).log()
    actions = (th.arange(n) < round(chance * n)).long()
    return Scores(policy, [], th.zeros(n, 1), actions, th.tensor([1 - chance, chance]).log()[actions])


def test_old_steps_count_as_if_todays_policy_had_taken_them():
    policy, recent = two_armed_policy(), RecentSteps(3)
    for chance in (0.1, 0.4, 0.5, 0.7):
        steps = recent.add(batch_from(policy, chance))
    assert steps.actions.sum() == 4 + 5 + 7
    assert (steps.importance * steps.actions).mean() == pytest.approx(0.7)
    th.testing.assert_close(steps.log_prob.exp(), th.where(steps.actions == 1, 0.7, 0.3))


def test_a_step_that_was_once_unlikely_cannot_outweigh_the_rest():
    policy, recent = two_armed_policy(), RecentSteps(2)
    recent.add(batch_from(policy, 0.1))
    importance = recent.add(batch_from(policy, 0.9)).importance
    assert importance[0] / importance[-1] == pytest.approx(MAX_IMPORTANCE)
