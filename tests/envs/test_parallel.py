import multiprocessing
import subprocess
import sys
from contextlib import closing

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


def test_an_environment_may_start_processes_of_its_own():
    def make():
        child = multiprocessing.Process(target=int)
        child.start()
        child.join()
        return DictReach()

    with closing(ParallelVecEnv([make] * 2, 2)) as env:
        assert len(env.reset()["offset"]) == 2


def test_an_environment_that_only_this_process_can_make_says_so():
    def make():
        assert multiprocessing.parent_process() is None, "the licence is taken"
        return DictReach()

    with pytest.raises(RuntimeError, match=r"(?s)--threads 1.*the licence is taken"):
        ParallelVecEnv([make] * 2, 2)


def test_it_renders_every_environment():
    makers = [lambda: gym.make("CartPole-v1", render_mode="rgb_array")] * 3
    pictures = []
    for env in DummyVecEnv(makers), ParallelVecEnv(makers, 2):
        env.seed(0)
        env.reset()
        pictures.append(env.render())
        env.close()
    np.testing.assert_array_equal(*pictures)
