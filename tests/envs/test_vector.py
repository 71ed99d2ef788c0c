import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv
from gymnasium.wrappers.vector import DictInfoToList, RecordEpisodeStatistics
from stable_baselines3.common.evaluation import evaluate_policy

from sb3_sail import SAIL, Demonstrations, ReplaySAIL
from sb3_sail.demonstrations.fitting import time_limit_of
from sb3_sail.envs.vector import VecFromGymnasium
from tests.toys import quick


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


def counters(mode, cls=SyncVectorEnv, **kwargs):
    makers = [lambda end=end: gym.wrappers.TimeLimit(Counter(end), 3) for end in (2, 9)]
    return cls(makers, autoreset_mode=mode, copy=False, **kwargs)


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


class Batched(VectorEnv):
    """The counters as ManiSkill would run them: in tensors, reset in the same step, with no declared mode."""

    num_envs, single_action_space = 2, Counter.action_space

    def __init__(self, as_dict=True, final_key="final_observation"):
        self._env, self.as_dict, self.final_key = gym.wrappers.TimeLimit(Counter(2), 3), as_dict, final_key
        self.single_observation_space = Counter.observation_space if as_dict else Counter.observation_space["count"]

    def observe(self, counts):
        return {"count": counts} if self.as_dict else counts

    def reset(self, *, seed=None, options=None):
        self.counts = th.zeros(2, 1, requires_grad=True).clone()  # As on a GPU, NumPy cannot read it.
        return self.observe(self.counts), {"reconfigure": False}

    def step(self, actions):
        assert isinstance(actions, th.Tensor)
        self.counts += 1
        terminated, truncated = self.counts[:, 0] == th.tensor([2, 9]), self.counts[:, 0] == 3
        info = {"is_success": terminated, "episode": {"return": 2 * self.counts[:, 0]}, "gravity": th.ones(1)}
        if (dones := terminated | truncated).any():
            final = {self.final_key: self.observe(self.counts.clone()), "final_info": info}
            info = final | {f"_{key}": dones for key in final}
            self.counts[dones] = 0
        return self.observe(self.counts), th.full((2,), 2.0), terminated, truncated, info


@pytest.mark.parametrize(
    "make",
    [
        Batched,
        lambda: DictInfoToList(counters(AutoresetMode.SAME_STEP)),
        lambda: DictInfoToList(counters(AutoresetMode.DISABLED)),
        lambda: counters(AutoresetMode.SAME_STEP, AsyncVectorEnv, shared_memory=False),
        lambda: counters(AutoresetMode.DISABLED, AsyncVectorEnv, shared_memory=False),
    ],
)
def test_tensors_and_other_forms_of_info_give_the_same_steps(make):
    env = VecFromGymnasium(make())
    assert time_limit_of(env) == 3
    counts, ends, _ = play(env, 6)
    env.close()
    assert counts == [[1, 0, 1, 0, 1, 0], [1, 2, 0, 1, 2, 0]]
    check_endings(ends)


@pytest.mark.parametrize("as_dict", [True, False])
def test_both_classes_learn_in_tensors(algorithm, as_dict):
    counts = np.float32([[0], [1], [2]])
    demos = Demonstrations.from_arrays({"count": counts} if as_dict else counts, np.array([0, 1]))
    model = quick(algorithm, Batched(as_dict), "MultiInputPolicy" if as_dict else "MlpPolicy", demonstrations=demos)
    assert {(episode["l"], episode["r"]) for episode in model.learn(64).ep_info_buffer} == {(2, 4), (3, 6)}


def test_what_cannot_give_true_endings_is_refused():
    env = Batched(final_key="last")
    env.metadata = {"autoreset_mode": AutoresetMode.SAME_STEP}
    with pytest.raises(ValueError, match="must hold the episode's last observation"):
        play(VecFromGymnasium(env), 2)
    env.auto_reset = False
    with pytest.raises(ValueError, match="auto_reset=True"):
        VecFromGymnasium(env)


@pytest.mark.parametrize(("arguments", "limit"), [({}, 500), ({"max_episode_steps": 20}, 20)])
def test_a_natively_vectorised_environment_keeps_its_time_limit(arguments, limit):
    env = gym.make_vec("CartPole-v1", 2, **arguments)
    assert time_limit_of(VecFromGymnasium(DictInfoToList(env))) == limit
    del env.max_episode_steps
    assert time_limit_of(VecFromGymnasium(env)) == limit


@pytest.mark.parametrize(
    "make",
    [
        lambda mode: RecordEpisodeStatistics(counters(mode)),
        lambda mode: DictInfoToList(counters(mode)),
        lambda mode: counters(mode, AsyncVectorEnv, shared_memory=False),
    ],
)
def test_an_environment_that_resets_only_itself_rests_in_its_last_state_for_a_step(make):
    env = VecFromGymnasium(make(AutoresetMode.NEXT_STEP))
    counts, ends, rewards = play(env, 8)
    env.close()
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
