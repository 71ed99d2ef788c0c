"""The public class, against exact gradients."""

import numpy as np
import pytest
import torch as th
from stable_baselines3.common.vec_env import DummyVecEnv
from torch.autograd.functional import jacobian

from sb3_sail import SAIL, Demonstrations, ReplaySAIL
from sb3_sail.envs.tabular import TabularEnv
from tests.mdp import MDP, relative_error

N_ENVS = 50


def tabular_model(mdp, n_steps=50_000, **kwargs):
    """A model whose policy is the MDP's own and stays so, after one batch."""
    kwargs.setdefault("demonstrations", Demonstrations.from_arrays(np.array([0, 1, 1, 3, 2, 1, 3, 3])))
    model = SAIL(
        "MlpPolicy",
        DummyVecEnv([lambda: TabularEnv(mdp)] * N_ENVS),
        n_steps=n_steps // N_ENVS,
        batch_size=n_steps,
        n_epochs=1,
        pretrain_steps=0,
        keep_best=False,
        average_last=0,
        policy_kwargs={"net_arch": [], "optimizer_class": th.optim.SGD},
        seed=0,
        device="cpu",
        **{"gamma": 1.0, "gae_lambda": 0.0, "learning_rate": 0.0, **kwargs},
    )
    return with_policy_of(mdp, model).learn(n_steps)


def with_policy_of(mdp, model):
    model.policy.action_net.weight.data.copy_(mdp.logits.T)
    model.policy.action_net.bias.data.zero_()
    return model


def estimate(model, n_states):
    return model.state_distribution_gradient(np.arange(n_states))["action_net.weight"].mT.flatten(1)


def step_taken(mdp, **kwargs):
    """With plain gradient ascent at a step of 1, the policy moves by exactly the gradient that SAIL estimated."""
    model = tabular_model(mdp, learning_rate=1.0, normalize_advantage=False, **kwargs)
    return (model.policy.action_net.weight.detach().T - mdp.logits).flatten()


@pytest.mark.parametrize(
    ("head", "head_kwargs", "tolerance"), [("linear", {}, 0.08), ("linear", {"solver": "td"}, 0.08), ("mlp", {}, 0.15)]
)
def test_each_head_approaches_the_exact_gradient(head, head_kwargs, tolerance):
    mdp = MDP.random(0)
    model = tabular_model(mdp, head=head, head_kwargs=head_kwargs)
    assert relative_error(estimate(model, 6), mdp.log_distribution_gradient()) < tolerance
    gradients = model.state_distribution_gradient(np.arange(2))
    assert {name: g.shape for name, g in gradients.items()} == {
        "action_net.weight": (2, 3, 6),
        "action_net.bias": (2, 3),
    }


def test_at_gamma_one_an_episodes_end_leads_to_the_next_start():
    mdp = MDP.random(1, episodic=True)
    model = tabular_model(mdp, head="linear")
    assert relative_error(estimate(model, 5), mdp.log_distribution_gradient()) < 0.08


def test_both_solvers_agree_with_fewer_features_than_states():
    mdp = MDP.random(0)
    table = th.eye(3)[[0, 0, 1, 1, 2, 2]]
    by_solver = [
        estimate(tabular_model(mdp, head="linear", head_kwargs={"solver": solver, "features": lambda s: table[s]}), 6)
        for solver in ("td", "lstd")
    ]
    assert relative_error(*by_solver) < 0.1
    assert relative_error(by_solver[1], mdp.log_distribution_gradient()) > 0.3


@pytest.mark.parametrize(("solver", "readout"), [("lstd", "demonstrations"), ("td", "demonstrations")])
def test_the_policy_ascends_the_demonstrated_states_likelihood(solver, readout):
    mdp = MDP.random(0)
    states = np.array([0, 3, 3, 1, 3, 3, 0, 3])
    step = step_taken(
        mdp,
        demonstrations=Demonstrations.from_arrays(states),
        head="linear",
        head_kwargs={"solver": solver, "readout": readout},
    )
    exact = jacobian(lambda logits: mdp.stationary(logits)[states].log().mean(), mdp.logits).flatten()
    assert relative_error(step, exact) < 0.1


@pytest.fixture
def episodic(monkeypatch):
    """An MDP, one episode of it, and the exact gradient at gamma = 0.8. The ratio model is made exact."""
    mdp = MDP.random(1, episodic=True)
    shown = th.tensor([1, 1, 2, 1, 5])
    visited = mdp.visits(mdp.logits) @ mdp.chain(mdp.logits)[:-1]
    ratio = (shown.bincount() / len(shown) / (visited / visited.sum())).nan_to_num()
    monkeypatch.setattr(
        "sb3_sail.imitation.ratio.RatioModel.ratio", lambda _, states: ratio.float()[states.encoded.argmax(1)]
    )
    episode = {"observations": np.array([0, *shown]), "actions": np.zeros(5, int), "terminated": True}
    return mdp, {"demonstrations": [episode], "action_coef": 0, "gamma": 0.8}, mdp.episodic_gradient(0.8, ratio)


@pytest.mark.parametrize("readout", ["ratio", "demonstrations"])
def test_weighted_scores_approach_the_exact_gradient_on_an_episodic_mdp(readout, episodic):
    mdp, objective, exact = episodic
    step = step_taken(mdp, **objective, gae_lambda=0.7, head="linear", head_kwargs={"readout": readout})
    assert relative_error(step, exact) < 0.12


def test_replay_follows_the_backward_heads_gradient(episodic):
    mdp, objective, exact = episodic
    model = ReplaySAIL(
        "MlpPolicy",
        DummyVecEnv([lambda: TabularEnv(mdp)] * N_ENVS),
        learning_rate=1e-4,  # The policy barely moves, so its steps add up to the gradient where it started.
        learning_starts=40_000,
        pretrain_steps=0,
        keep_best=False,
        average_last=0,
        policy_kwargs={"net_arch": [], "optimizer_class": th.optim.SGD},
        seed=0,
        device="cpu",
        **objective,
    )
    with_policy_of(mdp, model).learn(52_000)
    forward = (model.policy.action_net.weight.detach().T - mdp.logits).flatten()
    backward = step_taken(mdp, **objective, gae_lambda=0.7, head="linear")
    # ReplaySAIL scales its step to unit size, so the directions are compared.
    assert relative_error(forward / forward.norm(), exact / exact.norm()) < 0.1
    assert relative_error(forward / forward.norm(), backward / backward.norm()) < 0.15


@pytest.mark.parametrize(("head", "head_kwargs"), [("mlp", {}), ("linear", {"solver": "td"})])
def test_reward_coef_gives_the_policy_gradient(head, head_kwargs):
    mdp = MDP.random(1, episodic=True)
    mdp.rewards += 1  # So that the length of an episode matters, and with it the terminal state.
    step = step_taken(
        mdp, demonstrations=None, reward_coef=2.0, gamma=0.9, gae_lambda=0.5, head=head, head_kwargs=head_kwargs
    )
    assert relative_error(step, 2 * mdp.episodic_gradient(0.9)) < 0.1


def test_the_discounted_reference_tends_to_the_gradient_of_the_return():
    mdp = MDP.random(1, episodic=True)
    exact = jacobian(lambda logits: mdp.visits(logits) @ (logits.softmax(1) * mdp.rewards).sum(1)[:-1], mdp.logits)
    assert relative_error(mdp.visits(mdp.logits).sum() * mdp.episodic_gradient(0.9999), exact.flatten()) < 1e-2
