"""The settings of the default head's hidden layers."""

import math

import pytest
import torch as th
from gymnasium import spaces

from sb3_sail import SAIL
from sb3_sail.heads import NeuralHead
from tests.toys import VECTOR, Noise, quick, weights

BOX, DISCRETE = spaces.Box(-1, 1, (2,)), spaces.Discrete(3)


class OwnHead(NeuralHead):
    pass


def settings(model):
    """Return the step, the momentum, and the updates that one batch of 200 brings."""
    optimizer = model.head.optimizer
    model.learn(200)
    group = optimizer.param_groups[0]
    return group["lr"], group["betas"][0], int(optimizer.state[group["params"][0]]["step"])


@pytest.mark.parametrize(
    ("actions", "arguments", "expected"),
    [
        (BOX, {}, (2.5e-3, 0.5, 5)),
        (BOX, {"head_kwargs": {"learning_rate": 1e-4, "transitions_per_update": 100}}, (1e-4, 0.5, 2)),
        (BOX, {"head": OwnHead}, (2.5e-3, 0.5, 5)),
        (DISCRETE, {}, (1e-3, 0.9, 5)),
    ],
)
def test_they_follow_the_demonstrations_and_survive_saving(actions, arguments, expected, tmp_path):
    env = Noise(VECTOR, actions)
    model = quick(SAIL, env, n_steps=200, **arguments)
    model.save(tmp_path / "saved")
    loaded = SAIL.load(tmp_path / "saved", env, "cpu", demonstrations=model.demonstrations)
    assert settings(model) == settings(loaded) == expected
    assert loaded.head._weight_decay == model.head._weight_decay


def test_weight_decay_shrinks_the_layers_by_the_sum_of_their_steps():
    plain, decayed = (
        quick(SAIL, Noise(VECTOR, BOX), n_steps=120, head_kwargs={"learning_rate": 0.01, "weight_decay": decay})
        .learn(120)
        .head
        for decay in (0, 10)
    )
    th.testing.assert_close(weights(decayed), math.exp(-3 * 0.01 * 10) * weights(plain))
