"""`random_steps`: the states of random play, and what the ratio model and the policy make of them."""

from itertools import pairwise

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.env_util import make_vec_env

from sb3_sail import SAIL, Demonstrations
from sb3_sail.imitation.input_map import InputMap
from sb3_sail.imitation.ratio import EncodedStates, RatioModel
from tests.toys import IMAGE, TORQUE, VECTOR, Noise, learns, quick, weights

BATCH = 32


class Catch(gym.Env):
    """One action of four catches, and the observation says whether the last one missed."""

    observation_space = spaces.Discrete(2)
    action_space = spaces.Discrete(4)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.n_steps = 0
        return 0, {}

    def step(self, action):
        self.n_steps += 1
        return int(action != 0), 0.0, False, self.n_steps == 100, {}


class Watch(BaseCallback):
    """Keeps the actions of each step, and the weights at the start of each batch."""

    def __init__(self):
        super().__init__()
        self.actions, self.weights = [], []

    def _on_rollout_start(self):
        self.weights.append(weights(self.model.policy))

    def _on_step(self):
        self.actions.append(self.locals["clipped_actions"][0])
        return True

    @property
    def idle_batches(self):
        return [index for index, pair in enumerate(pairwise(self.weights)) if th.equal(*pair)]


def one_hot_states(counts):
    return EncodedStates(th.eye(len(counts)).repeat_interleave(th.tensor(counts), 0), th.zeros(sum(counts), dtype=bool))


def test_the_ratio_is_taken_against_the_mixture_and_has_a_mean_of_one_where_the_policy_goes():
    th.manual_seed(0)
    visited, shown, random = [5, 4, 1], [4, 4, 2], [1, 2, 7]
    model = RatioModel(InputMap(["x"] * 3), gradient_penalty=0.0, ceiling=10.0)
    estimates = []
    for _ in range(800):
        model.update(*map(one_hot_states, (visited, shown, random)))
        estimates.append(model.ratio(one_hot_states([1, 1, 1])))
    expected = np.array(shown) / (0.2 * np.array(visited) + 0.8 * np.array(random))
    expected /= np.average(expected, weights=visited)
    np.testing.assert_allclose(th.stack(estimates[300:]).mean(0), expected, rtol=0.05)


@pytest.mark.parametrize(("random_steps", "fewest", "most"), [(0, 0.15, 0.45), (512, 0.0, 0.05)])
def test_the_policy_copies_a_demonstrators_misses_unless_it_has_seen_random_play(random_steps, fewest, most):
    shown_actions = iter(([0] * 7 + [1, 2, 3]) * 20)  # It misses 30%.
    demonstrations = Demonstrations.record(lambda _: next(shown_actions), Catch(), 2)
    arguments = {"n_steps": 64, "n_epochs": 1, "learning_rate": 5e-4, "ent_coef": 0, "gamma": 0.5}
    arguments |= {
        "pretrain_steps": 100,
        "random_steps": random_steps,
        "keep_best": False,
        "sparsity": 0,
        "seed": 0,
        "device": "cpu",
    }
    watch = Watch()
    SAIL("MlpPolicy", make_vec_env(Catch, 4), demonstrations=demonstrations, **arguments).learn(24_000, watch)
    assert fewest <= np.mean(np.array(watch.actions[1500:]) != 0) < most


def test_every_second_batch_at_the_start_has_uniform_actions_counts_as_steps_and_leaves_the_policy_alone():
    watch = Watch()
    model = quick(SAIL, random_steps=BATCH + 1, noise_scale=1).learn(8 * BATCH, watch)
    assert (watch.idle_batches, len(watch.actions), model.num_timesteps) == ([1, 3], 8 * BATCH, 8 * BATCH)
    actions = np.reshape(watch.actions, (8, -1))
    assert actions[[1, 3]].std() == pytest.approx(4 / 12**0.5, rel=0.15)
    assert actions[[0, 2]].std() < 0.7
    assert model._random_states.read().terminal.sum() == len([42, 56, 98, 112, 126])  # Every 14th step falls.


def test_there_is_none_without_the_state_term():
    watch = Watch()
    quick(SAIL, random_steps=10_000, state_coef=0).learn(3 * BATCH, watch)
    assert watch.idle_batches == []


def test_a_loaded_model_has_the_states_and_does_not_play_randomly_again(tmp_path):
    model = quick(SAIL, random_steps=BATCH).learn(3 * BATCH)
    model.save(tmp_path / "model")
    loaded = SAIL.load(tmp_path / "model", Noise(), "cpu", demonstrations=model.demonstrations)
    watch = Watch()
    loaded.learn(4 * BATCH, watch)
    assert watch.idle_batches == []
    th.testing.assert_close(loaded._random_states.read(), model._random_states.read())


@pytest.mark.parametrize(
    ("policy", "observations", "actions", "arguments"),
    [
        ("MlpPolicy", VECTOR, spaces.MultiDiscrete([2, 3]), {}),
        ("MlpPolicy", spaces.Discrete(5), spaces.MultiBinary(2), {"gamma": 1.0, "head": "linear"}),
        ("MlpPolicy", VECTOR, TORQUE, {"use_sde": True, "policy_kwargs": {"squash_output": True}}),
        ("MultiInputPolicy", spaces.Dict(image=IMAGE, vector=VECTOR), spaces.Discrete(3), {}),
    ],
)
def test_it_works_on_other_spaces(policy, observations, actions, arguments):
    model = quick(SAIL, Noise(observations, actions), policy, random_steps=BATCH, **arguments)
    assert learns(model, 4 * BATCH)
    assert len(model._random_states) == BATCH


def test_a_negative_count_is_refused():
    with pytest.raises(ValueError, match="`random_steps` must be an integer of at least 0"):
        quick(SAIL, random_steps=-1)
