import subprocess
import sys

import gymnasium as gym
import numpy as np
import pytest
from stable_baselines3.common.vec_env import DummyVecEnv

from sb3_sail.envs.parallel import ParallelVecEnv
from tests.toys import DictReach


def test_it_gives_what_one_process_would():
    both = DummyVecEnv([DictReach] * 5), ParallelVecEnv([DictReach] * 5, 3)
    actions = np.random.default_rng(0).uniform(-1, 1, (25, 5, 2))
    results = []
    for env in both:
        env.seed(3)
        results.append([env.reset(), *map(env.step, actions)])
        env.set_attr("n_steps", 11, [1, 4])
        results[-1] += [env.get_attr("n_steps", [4, 0, 1]), env.env_method("expert", None, indices=3)]
        env.close()
    np.testing.assert_equal(results[1], results[0])
    assert results[1][-2] == [11, 5, 11]


def test_a_workers_failure_comes_with_its_traceback_and_the_rest_go_on():
    env = ParallelVecEnv([lambda: gym.make("CartPole-v1")] * 2, 2)
    env.reset()
    with pytest.raises(RuntimeError, match=r"(?s)cartpole\.py.*invalid"):
        env.step(np.array([0, 7]))
    assert env.step(np.array([0, 1]))[1].tolist() == [1, 1]
    env.close()


def test_a_program_that_never_closes_it_still_ends():
    program = """
import gymnasium as gym
from sb3_sail.envs.parallel import ParallelVecEnv
env = ParallelVecEnv([lambda: gym.make("CartPole-v1")] * 3, 3)
print(len(env.reset()))
"""
    assert subprocess.run([sys.executable, "-c", program], capture_output=True, timeout=120).stdout.split() == [b"3"]
