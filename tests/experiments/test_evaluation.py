import gymnasium as gym

from sb3_sail.experiments.evaluation import EVALUATION_SEED, evaluate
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
    assert result.returns == result.lengths == expected
    assert len(set(expected)) > 1
    assert (max(policy.batch_sizes), sum(policy.batch_sizes)) == (10, sum(expected))
