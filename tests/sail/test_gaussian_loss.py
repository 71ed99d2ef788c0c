"""The closed-form gradient of the policy's loss, against autograd on the loss itself."""

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from stable_baselines3.common.torch_layers import FlattenExtractor

from sb3_sail import SAIL, Demonstrations
from sb3_sail.heads.solvers import Gradient
from sb3_sail.policies import SailPolicy
from sb3_sail.sail.gaussian_loss import GaussianLoss
from sb3_sail.sail.plain_actor import PlainActor
from sb3_sail.sail.policy_loss import PolicyLoss
from sb3_sail.sail.steps import Steps
from sb3_sail.sail.surrogate import SURROGATES
from tests.toys import STEPS, VECTOR, Noise, quick

N = 60
# Off centre, narrow, and of no width.
ACTIONS = spaces.Box(np.float32([-1, 2, -0.1, 0.5]), np.float32([1, 7, 0.1, 0.5]), seed=0)
NETWORKS = [{"activation_fn": th.nn.ELU}, {"net_arch": []}, {"share_features_extractor": False}]


class Still(gym.Env):
    observation_space, action_space = spaces.Box(-np.inf, np.inf, (3,)), ACTIONS

    def reset(self, *, seed=None, options=None):
        return np.zeros(3, np.float32), {}


def prepared(policy="MlpPolicy", **settings):
    """Return a model with many means beyond the bounds, and steps from which its policy has moved on."""
    observations = np.random.default_rng(0).normal(size=(N + 1, 3)).astype(np.float32)
    shown = Demonstrations.from_arrays(observations, np.stack([ACTIONS.sample() for _ in range(N)]))
    model = SAIL(policy, Still(), demonstrations=shown, pretrain_steps=0, seed=0, device="cpu", **settings).learn(0)
    model.policy.action_net.weight.data *= 25
    seen = th.randn(N, 3)
    with th.no_grad():
        actions, _, log_prob = model.policy(seen)
    return model, Steps(seen, actions, log_prob + 0.3 * th.randn(N), 2 * th.rand(N))


def gradients_and_figures(loss):
    th.manual_seed(1)
    gradients = []
    for rows in th.randperm(N).split(N // 3):
        loss.backward(rows)
        gradients.append({name: p.grad for name, p in loss.policy.named_parameters() if p.grad is not None})
    return gradients, loss.figures()


@pytest.mark.parametrize("bounded", [True, False])
@pytest.mark.parametrize(
    "settings", [{}, {"ent_coef": 0.3}, {"action_coef": 0}, *({"policy_kwargs": kwargs} for kwargs in NETWORKS)]
)
def test_it_gives_autograds_gradients_and_figures(settings, bounded):
    model, steps = prepared(**settings)
    model.policy.rescaler.bounded.fill_(bounded)
    terms = {name: Gradient(weights=th.randn(N)) for name in ("state", "reward")}
    fast = model._policy_loss(SURROGATES["least-squares"](steps, terms, [], 0.2))
    plain = PolicyLoss(model.policy, fast.objective, fast.action_term, fast.action_coef, fast.regularizers)
    assert isinstance(fast, GaussianLoss)
    assert plain.terms(th.arange(N))["bounds"] > 0.01
    th.testing.assert_close(gradients_and_figures(fast), gradients_and_figures(plain), rtol=1e-4, atol=1e-5)


class OwnPolicy(SailPolicy):
    pass


class OwnExtractor(FlattenExtractor):
    pass


@pytest.mark.parametrize(
    ("settings", "term"),
    [
        ({"policy": OwnPolicy}, "weights"),
        ({"policy_kwargs": {"features_extractor_class": OwnExtractor}}, "weights"),
        ({"use_sde": True}, "weights"),
        ({"surrogate": "clipped"}, "weights"),
        ({"target_kl": 0.1}, "weights"),
        ({}, "vector"),
    ],
)
def test_autograd_keeps_every_other_case(settings, term):
    model, steps = prepared(**settings)
    objective = SURROGATES[model.surrogate](steps, {"state": Gradient(**{term: th.randn(N)})}, [], 0.2)
    assert type(model._policy_loss(objective)) is PolicyLoss


@pytest.mark.parametrize("name", ["log_std", "action_net.weight"])
def test_a_hook_that_masks_a_gradient_holds(name):
    model = quick(SAIL, Noise(VECTOR, spaces.Box(-1, 1, (2,)))).learn(0)
    parameter = model.policy.get_parameter(name)
    parameter.register_hook(th.zeros_like)
    before, bias = parameter.detach().clone(), model.policy.action_net.bias.detach().clone()
    model.learn(STEPS)
    assert th.equal(parameter, before) and not th.equal(model.policy.action_net.bias, bias)


def test_autograd_keeps_a_policy_with_frozen_noise():
    model, steps = prepared()
    model.policy.log_std.requires_grad_(False)
    objective = SURROGATES["least-squares"](steps, {"state": Gradient(weights=th.randn(N))}, [], 0.2)
    assert type(model._policy_loss(objective)) is PolicyLoss


@pytest.mark.parametrize("policy_kwargs", [{}, *NETWORKS])
def test_actions_are_drawn_as_the_policys_own_distribution_draws_them(policy_kwargs):
    model, steps = prepared(policy_kwargs=policy_kwargs)
    model.policy.fit_inputs(3 * steps.observations + 1)
    model.policy.log_std.data += th.randn(4)
    with th.no_grad():
        th.manual_seed(1)
        actions, log_prob = PlainActor(model.policy).draw(steps.observations)
        th.manual_seed(1)
        expected_actions, _, expected_log_prob = model.policy(steps.observations)
    th.testing.assert_close((actions, log_prob), (expected_actions, expected_log_prob), rtol=1e-4, atol=1e-4)
