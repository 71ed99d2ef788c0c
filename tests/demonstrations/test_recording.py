import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from sb3_contrib import MaskablePPO
from stable_baselines3.common.vec_env import DummyVecEnv, VecFrameStack

from sb3_sail import Demonstrations
from sb3_sail.demonstrations import recording
from sb3_sail.envs.atari import make_atari
from tests.toys import VECTOR, Noise

PAIR = spaces.Tuple([VECTOR, spaces.Discrete(2)])


class Clock(gym.Env):
    """Shows the step, and allows only the action of that number. It terminates at `end`."""

    observation_space, action_space = spaces.Box(0, np.inf, (1,)), spaces.Discrete(9)

    def __init__(self, end=None):
        self.end = end

    def reset(self, *, seed=None, options=None):
        self.time = 0
        return np.float32([0]), {}

    def step(self, action):
        self.time += 1
        return np.float32([self.time]), 0.0, self.time == self.end, False, {}

    def action_masks(self):
        return np.arange(9) == self.time


@pytest.mark.parametrize(
    ("env", "cause"),
    [
        ("Blackjack-v1", "observation space Tuple.*FlattenObservation"),
        (DummyVecEnv([lambda: Noise(PAIR)]), "observation space Tuple"),
        (Noise(spaces.Dict(pair=PAIR)), "observation space Tuple"),
        (Noise(spaces.Dict(mission=spaces.Text(3))), "observation space Text"),
        (Noise(action_space=PAIR), "action space Tuple"),
        (Noise(action_space=spaces.Dict(move=VECTOR)), "action space Dict"),
    ],
)
def test_spaces_that_are_not_arrays_are_refused(env, cause):
    with pytest.raises(ValueError, match=cause):
        Demonstrations.record(lambda _: 0, env, 1)


def test_actions_for_an_integer_box_are_rounded():
    (episode,) = Demonstrations.record(lambda _: [-0.99, 1.2], Noise(action_space=spaces.Box(-2, 2, (2,), int)), 1)
    assert episode.actions.tolist() == [[-1, 1]] * 7


def test_a_maskable_policy_gets_its_masks():
    env = VecFrameStack(DummyVecEnv([lambda: Clock(3), lambda: Clock(5)]), 2)
    episodes = Demonstrations.record(MaskablePPO("MlpPolicy", env, device="cpu"), env, 2)
    assert [episode.actions.tolist() for episode in episodes] == [[0, 1, 2], [0, 1, 2, 3, 4]]
    with pytest.warns(UserWarning, match="no `action_masks` method"):
        Demonstrations.record(MaskablePPO("MlpPolicy", "CartPole-v1", device="cpu"), "CartPole-v1", 1)


@pytest.mark.parametrize(("ends", "lengths"), [([None], [4] * 4), ([None, 3], [3, 4, 3, 4]), ([4], [4] * 4)])
def test_episodes_are_cut_where_there_is_no_time_limit(ends, lengths, monkeypatch, recwarn):
    monkeypatch.setattr(recording, "FALLBACK_TIME_LIMIT", 4)
    episodes = Demonstrations.record(lambda _: 0, DummyVecEnv([lambda end=end: Clock(end) for end in ends]), 4)
    assert [episode.observations[:, 0].tolist() for episode in episodes] == [list(range(n + 1)) for n in lengths]
    assert [episode.terminated for episode in episodes] == [length in ends for length in lengths]
    assert any("cut at 4 steps" in str(warning.message) for warning in recwarn) == (None in ends)


def test_an_environments_own_limit_may_be_longer(monkeypatch):
    monkeypatch.setattr(recording, "FALLBACK_TIME_LIMIT", 4)
    assert Demonstrations.record(lambda _: 0, gym.wrappers.TimeLimit(Clock(), 6), 1)[0].n_steps == 6
    assert (
        Demonstrations.record(lambda _: 0, make_atari("ALE/Pong-v5", max_num_frames_per_episode=120), 1)[0].n_steps > 4
    )
