import numpy as np
import torch as th
from gymnasium import spaces

from sb3_sail import SAIL, Demonstrations
from sb3_sail.common.distributions import clipped_mean
from tests.toys import Noise

BOUNDS = spaces.Box(np.float32([-1, 10]), np.float32([1, 14]))


def test_the_clipped_mean_is_that_of_clipped_samples():
    mean, std = th.tensor([-9.0, -1.0, 0.3, 1.9, 2.0, 2.4]), th.tensor([0.2, 0.2, 3.0, 0.5, 1e-9, 0.3])
    samples = mean + std * th.randn(400_000, 6, generator=th.Generator().manual_seed(0))
    exact = clipped_mean(mean, std, th.tensor(-1.0), th.tensor(2.0))
    th.testing.assert_close(exact, samples.clamp(-1, 2).mean(0), atol=5e-3, rtol=0)


def clone_of_actions_at_the_bounds():
    demonstrations = Demonstrations.from_arrays(np.zeros((9, 3)), np.tile([1.0, 10.0], (8, 1)))
    env = Noise(action_space=BOUNDS)
    return SAIL("MlpPolicy", env, demonstrations=demonstrations, pretrain_steps=300, seed=0).learn(0)


def test_the_deterministic_action_is_the_mean_of_the_sampled_ones_and_of_the_demonstrated_ones():
    model = clone_of_actions_at_the_bounds()
    steady = model.predict(np.zeros(3), deterministic=True)[0]
    np.testing.assert_allclose(steady, model.predict(np.zeros((20_000, 3)))[0].mean(0, dtype=float), atol=2e-3)
    np.testing.assert_allclose(steady, [1, 10], atol=0.02)
