import numpy as np
import pytest
import torch as th
from gymnasium import spaces

from sb3_sail import SAIL, Demonstrations
from sb3_sail.envs.racetrack import RacetrackExpert
from sb3_sail.imitation.policy_loss import PolicyLoss
from tests.toys import IMAGE, Noise, quick


def input_weights(n_inputs, **arguments):
    """The size of each input's weights, in the clone of a demonstrator who heeds only the first."""
    states = np.random.default_rng(0).uniform(-1, 1, (41, n_inputs))
    env = Noise(spaces.Box(-1, 1, (n_inputs,)), spaces.Box(-1, 1, (1,)))
    shown = Demonstrations.from_arrays(states, states[:-1, :1])
    model = quick(SAIL, env, demonstrations=shown, pretrain_steps=400, **arguments).learn(0)
    return model.policy.mlp_extractor.policy_net[0].weight.norm(dim=0)


def test_the_clone_drops_the_inputs_that_do_not_matter():
    sparse, plain = input_weights(8), input_weights(8, sparsity=0)
    assert sparse[1:].max() < 0.05 * sparse[0] and plain[1:].min() > 0.5 * plain[0]


def test_among_very_few_inputs_it_drops_none():
    assert th.equal(input_weights(3), input_weights(3, sparsity=0))


@pytest.mark.parametrize(("env", "shares"), [(Noise(IMAGE), [0.25, 0.5, 0.75] + [1] * 17), (Noise(), [1] * 20)])
def test_only_on_images_do_its_steps_start_small(env, shares, monkeypatch):
    rates = []
    monkeypatch.setattr(PolicyLoss, "descend", lambda _, optimizer, __: rates.append(optimizer.param_groups[0]["lr"]))
    quick(SAIL, env, pretrain_steps=20).learn(0)
    assert rates == pytest.approx(1e-3 * np.array(shares))


def test_the_prior_does_not_outweigh_a_demonstration_of_a_few_steps():
    shown = Demonstrations.record(RacetrackExpert(), "Racetrack-v0", 1, seed=0)
    model = SAIL("MlpPolicy", "Racetrack-v0", demonstrations=shown, seed=0).learn(0)
    predicted = model.predict(shown[0].observations[:-1], deterministic=True)[0]
    assert shown.n_steps < 12 and np.mean(predicted == shown[0].actions) > 0.8
