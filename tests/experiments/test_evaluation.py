import math

import gymnasium as gym
import pytest

from sb3_sail.experiments.evaluation import EVALUATION_SEED, evaluate, format_mean
from sb3_sail.experiments.tasks import Task


class Leaner:
    """Pushes CartPole the way that it leans, and notes the size of each batch."""

    def __init__(self):
        self.batch_sizes = []

    def predict(self, observations, deterministic):
        self.batch_sizes.append(len(observations))
        return (observations[:, 2] > 0).astype(int), None


def test_side_by_side_equals_one_after_another():
    env, expected = gym.make("CartPole-v1"), []
    for episode in range(12):
        observation, _ = env.reset(seed=EVALUATION_SEED + episode)
        expected.append(0)
        ended = False
        while not ended:
            observation, reward, ended, _, _ = env.step(int(observation[2] > 0))
            expected[-1] += reward
    policy = Leaner()
    result = evaluate(policy, Task("CartPole-v1"), 12)
    assert result["returns"] == result["lengths"] == expected and result["success_rate"] is None
    assert len(set(expected)) > 1
    assert (max(policy.batch_sizes), sum(policy.batch_sizes)) == (10, sum(expected))


class Passing(gym.Wrapper):
    """Every episode touches its goal at the first step. Only every fourth is there at the last."""

    def __init__(self, env, key):
        super().__init__(env)
        self.key = key

    def reset(self, *, seed=None, options=None):
        self.stays, self.n_steps = seed is not None and seed % 4 == 0, 0
        return self.env.reset(seed=seed)

    def step(self, action):
        self.n_steps += 1
        return *self.env.step(action)[:4], {self.key: float(self.stays or self.n_steps == 1)}


@pytest.mark.parametrize("key", ["is_success", "success"])
def test_success_is_judged_at_the_last_step(key, monkeypatch):
    monkeypatch.setattr(Task, "make_env", lambda *_: Passing(gym.make("CartPole-v1", max_episode_steps=3), key))
    result = evaluate(Leaner(), Task("CartPole-v1"), 4, seed=0)
    assert result["successes"] == [True, False, False, False]
    assert (result["success_rate"], result["success_standard_error"]) == (0.25, 0.25)


@pytest.mark.parametrize(
    ("values", "text"),
    [
        ([1] * 113 + [0] * 87, "0.565 +/- 0.035"),
        ([3650, 3660], "3655.0 +/- 5.0"),
        ([-0.001, -0.003], "-0.00200 +/- 0.00100"),
        ([0, 0], "0.0 +/- 0.0"),
        ([7.25], "7.25"),
        ([math.nan, 1], "nan +/- nan"),
    ],
)
def test_a_mean_has_three_digits_and_its_standard_error(values, text):
    assert format_mean(values) == text
