import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorWrapper
from stable_baselines3.common.evaluation import evaluate_policy

from sb3_sail import SAIL, Demonstrations, ReplaySAIL
from sb3_sail.demonstrations.fitting import time_limit_of
from sb3_sail.envs.vector import VecFromGymnasium


class Counter(gym.Env):
    """It counts its steps, and terminates at `end`."""

    observation_space = spaces.Dict(count=spaces.Box(0, 10, (1,)))
    action_space = spaces.Discrete(2)

    def __init__(self, end):
        self.end = end

    def reset(self, *, seed=None, options=None):
        self.count = 0
        return {"count": np.float32([0])}, {}

    def step(self, action):
        self.count += 1
        is_over = self.count == self.end
        return {"count": np.float32([self.count])}, 2.0, is_over, False, {"is_success": True} if is_over else {}


def counters(mode, cls=SyncVectorEnv):
    makers = [lambda end=end: gym.wrappers.TimeLimit(Counter(end), 3) for end in (2, 9)]
    return cls(makers, autoreset_mode=mode, copy=False)


def play(env, n_steps):
    env.reset()
    steps = [env.step(np.zeros(2, int)) for _ in range(n_steps)]
    counts = np.array([step[0]["count"][:, 0] for step in steps]).T.tolist()
    ends = [[(time, step[3][index]) for time, step in enumerate(steps) if step[2][index]] for index in range(2)]
    return counts, ends, np.array([step[1] for step in steps]).T.tolist()


def check_endings(ends):
    for (_, info), length in zip((ends[0][-1], ends[1][-1]), (2, 3), strict=True):
        assert info["terminal_observation"]["count"] == length
        assert info["TimeLimit.truncated"] == (length == 3) and info.get("is_success", False) == (length == 2)
        assert (info["episode"]["l"], info["episode"]["r"]) == (length, 2 * length)


@pytest.mark.parametrize("cls", [SyncVectorEnv, AsyncVectorEnv])
@pytest.mark.parametrize("mode", AutoresetMode)
def test_every_autoreset_mode_gives_sb3s_steps(mode, cls):
    env = VecFromGymnasium(counters(mode, cls))
    assert not env.has_attr("nothing") and env.get_attr("end") == [2, 9] and time_limit_of(env) == 3
    counts, ends, _ = play(env, 6)
    env.close()
    assert counts == [[1, 0, 1, 0, 1, 0], [1, 2, 0, 1, 2, 0]]
    assert [[time for time, _ in each] for each in ends] == [[1, 3, 5], [2, 5]]
    check_endings(ends)


def test_an_environment_that_resets_only_itself_rests_in_its_last_state_for_a_step():
    counts, ends, rewards = play(VecFromGymnasium(VectorWrapper(counters(AutoresetMode.NEXT_STEP))), 8)
    assert counts == [[1, 2, 0, 1, 2, 0, 1, 2], [1, 2, 3, 0, 1, 2, 3, 0]]
    assert rewards[0] == [2, 2, 0, 2, 2, 0, 2, 2]
    check_endings(ends)


@pytest.mark.parametrize("algorithm", [SAIL, ReplaySAIL])
@pytest.mark.parametrize("vectorization", ["sync", "vector_entry_point"])
def test_both_classes_take_a_vector_env(algorithm, vectorization, tmp_path):
    demos = Demonstrations.record(lambda seen: int(seen[2] + 0.5 * seen[3] > 0), "CartPole-v1", 1, seed=0)

    def make():
        return gym.make_vec("CartPole-v1", 4, vectorization, max_episode_steps=100)

    model = algorithm("MlpPolicy", make(), demonstrations=demos, pretrain_steps=300, seed=0).learn(1000)
    assert max(episode["l"] for episode in model.ep_info_buffer) == 100
    model.save(tmp_path / "model")
    loaded = algorithm.load(tmp_path / "model", make(), demonstrations=demos)
    loaded.set_env(make())
    assert evaluate_policy(loaded, loaded.get_env(), 4)[0] > 90
