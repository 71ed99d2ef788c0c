"""Keeping the best policy: the decision, and what the user gets at any moment."""

import io

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.logger import Logger

from sb3_sail import SAIL, Demonstrations, ReplaySAIL
from sb3_sail.common.schedules import Decay
from sb3_sail.imitation.keeper import Keeper
from tests.toys import Log, Reach, quick, weights

SCATTER = [-0.01, 0.01, -0.02, 0.02]


def kept_after(*rounds, reward_coef=0.0):
    return keeper_after(*rounds, reward_coef=reward_coef).kept_at


def keeper_after(*rounds, reward_coef=0.0):
    """Play rounds of (distance, return), the clone's first. The weights of each are its number."""
    place = th.nn.Parameter(th.zeros(()))
    keeper = Keeper([place])
    for index, (distance, paid) in enumerate(rounds):
        keeper.steps = index
        keeper.average.assign([th.tensor(float(index))])
        keeper.nominate()
        keeper.records["candidate"] = [(distance + noise, paid + noise) for noise in SCATTER]
        keeper.decide(1.0, reward_coef, Logger(None, []))
    assert keeper.kept_at == place.item()
    return keeper


@pytest.mark.parametrize(
    ("distances", "expected"),
    [
        ([1.0, 1.2, 1.5], 0),
        ([1.0, 0.999], 0),  # Within the noise.
        ([1.0, 0.95], 0),  # Beyond the noise, but too little to matter.
        ([1.0, 0.85], 1),
        ([1.0, 0.5, 0.3, 0.9], 2),
        ([1.0, 0.3, 1.8, 0.31], 3),  # As good as the best, and it has learned for longer.
        ([1.0, 0.3, 0.33, 0.36, 0.39, 0.42], 2),  # Small losses do not add up.
    ],
)
def test_it_keeps_the_latest_candidate_that_is_as_good_as_the_best(distances, expected):
    assert kept_after(*((distance, 0.0) for distance in distances)) == expected


@pytest.mark.parametrize(("reward_coef", "expected"), [(0.0, 2), (1.0, 1)])
def test_the_reward_takes_part_only_with_a_weight(reward_coef, expected):
    assert kept_after((1.0, 5.0), (1.2, 9.0), (0.8, 1.0), reward_coef=reward_coef) == expected


def test_a_clone_whose_few_episodes_leave_doubt_plays_again():
    keeper = Keeper([th.nn.Parameter(th.zeros(()))])
    players = []
    for keeper.steps in (0, 10, 20, 30):
        keeper.nominate()
        players.append(keeper.candidate_at)
        keeper.records["candidate"] = [(1 + noise, 0.0) for noise in SCATTER]
        keeper.decide(1.0, 0.0, Logger(None, []))
    assert players == [0, 10, 0, 30]


def test_the_average_lags_as_a_mean_over_the_last_share_does():
    keeper = Keeper([th.nn.Parameter(th.zeros(()))])
    for keeper.steps in range(1, 1001):
        keeper.learner.assign([th.tensor(float(keeper.steps))])
        keeper.update_average(0.2)
    assert keeper.average.values[0].item() == pytest.approx(np.mean(range(800, 1001)), rel=0.015)


def reacher(algorithm, n_envs=4, **arguments):
    env = Reach()
    arguments = {"demonstrations": Demonstrations.record(env.expert, env, 10, seed=0), "keep_best": True} | arguments
    return quick(algorithm, make_vec_env(Reach, n_envs), **arguments)


def seldom(algorithm):
    return {"n_steps": 96, "batch_size": 96} if algorithm is SAIL else {"train_freq": 96, "gradient_steps": 16}


def reloaded(model, **arguments):
    model.save(file := io.BytesIO())
    return type(model).load(io.BytesIO(file.getvalue()), device="cpu", **arguments)


@pytest.mark.parametrize("n_envs", [1, 4])
def test_updates_that_wreck_the_learner_never_reach_the_user(algorithm, n_envs):
    model = reacher(algorithm, n_envs, pretrain_steps=300, learning_rate=0.3, action_coef=0, **seldom(algorithm)).learn(
        0
    )
    cloned, log = weights(model.policy), Log(model)
    assert model.learn(5000, lambda *_: th.equal(weights(model.policy), cloned), log_interval=1).num_timesteps >= 5000
    assert th.equal(weights(reloaded(model).policy), cloned)
    assert max(log["sail/candidate_distance"]) > 1.3 * log["sail/clone_distance"][-1]
    assert set(log["sail/kept_at"]) == {model.kept_at} == {0}


def test_judged_steps_count_are_free_of_noise_and_teach_nothing():
    model = reacher(SAIL, learning_rate=0.0, n_steps=256, batch_size=256).learn(0)
    steady = []

    def watch(scope, _):
        expected = model.predict(scope["obs_tensor"].numpy(), deterministic=True)[0]
        steady.append(np.isclose(scope["clipped_actions"], expected, atol=1e-5).all(1))
        return True

    model.learn(8192, watch)
    assert np.size(steady) == model.num_timesteps == 8192
    assert np.sum(steady) == model.keeper.judged_steps
    assert 0.13 < np.mean(steady) < 0.23
    assert np.array_equal(model._estimator.batch.explored, ~np.array(steady[-256:]))


class Endless(Reach):
    def step(self, action):
        return *super().step(action)[:3], False, {}


def test_an_environment_whose_episodes_never_end_is_judged_too():
    env = Reach()
    model = quick(SAIL, Endless(), demonstrations=Demonstrations.record(env.expert, env, 2, seed=0), keep_best=True)
    assert len(model.learn(2048).keeper.records["clone"]) >= 4


@pytest.mark.parametrize("algorithm", [SAIL, ReplaySAIL])
def test_ten_calls_equal_one(algorithm, short_warm_up, monkeypatch):
    monkeypatch.setattr(algorithm, "judged_share", 0.35)
    monkeypatch.setattr("sb3_sail.imitation.keeper.MIN_GAIN", 0)  # So short a run gains little.
    defaults = {"average_last": None, "action_coef": 100, "pretrain_steps": 0, **seldom(algorithm)}
    defaults["learning_rate"] = Decay(3e-3, half_life=2000, warm_up=500)
    once, in_parts = (reacher(algorithm, **defaults) for _ in range(2))
    once.learn(10 * 384)
    for _ in range(10):
        in_parts.learn(384, reset_num_timesteps=False)
    assert once.kept_at > 0
    th.testing.assert_close(in_parts.keeper.state_dict(), once.keeper.state_dict(), rtol=0, atol=0)


def test_calls_that_each_reset_and_are_shorter_than_an_episode_still_beat_the_clone():
    model = reacher(SAIL, n_envs=16, n_steps=12, batch_size=96, action_coef=100, pretrain_steps=0)
    for _ in range(36):
        model.learn(16 * 12)
    assert model.kept_at > 0


@pytest.mark.parametrize(("steps", "each"), [(100_000, 98), (20_000, 20)])
def test_a_run_spread_over_too_many_environments_says_so_at_the_start(steps, each):
    with pytest.warns(UserWarning, match=f"1,024 environments gets only {each} steps.*at least 184,320"):
        reacher(SAIL, n_envs=1024).learn(steps, lambda *_: False)


def test_a_round_that_a_reset_cuts_short_ends_on_the_episodes_that_it_has():
    model = reacher(SAIL, **seldom(SAIL)).learn(384)
    model.keeper.round_steps = 10_000
    assert len(model.keeper.records["candidate"]) >= 4 and not model.keeper.records["clone"]
    assert len(model.learn(0).keeper.records["clone"]) >= 4


def test_one_short_call_after_loading_keeps_the_records():
    model = reacher(SAIL, **seldom(SAIL)).learn(1536)
    loaded = reloaded(model, env=model.env, demonstrations=model.demonstrations).learn(20, reset_num_timesteps=False)
    assert loaded.keeper.records["clone"] == model.keeper.records["clone"] != []


def test_turning_judging_on_makes_the_present_policy_the_one_to_beat():
    model = reacher(SAIL, keep_best=False).learn(128)
    loaded = reloaded(model, env=model.env, demonstrations=model.demonstrations, keep_best=True).learn(0)
    assert loaded.keeper.clone.are_installed() and not model.keeper.clone.are_installed()


def test_weights_set_in_the_middle_of_a_round_are_judged_afresh_and_keep_their_noise():
    model = reacher(SAIL, noise_scale=3, learning_rate=1e-9, **seldom(SAIL))
    model.learn(10_000, lambda *_: not model.keeper.candidate_at)
    model.policy.action_net.bias.data += 0.1
    model.learn(1536, reset_num_timesteps=False)
    assert model.keeper.records["clone"] and model.keeper.clone.are_installed()
    with model.keeper.learner.worn():
        assert model.policy.log_std.exp().tolist() == pytest.approx([0.6, 0.6])


def test_a_loaded_model_has_the_learner_the_average_and_the_records(algorithm):
    model = reacher(algorithm, average_last=0.25, **seldom(algorithm)).learn(1536)
    loaded = reloaded(model, env=model.env, demonstrations=model.demonstrations).learn(0)
    assert model.keeper.records["clone"] and not model.keeper.learner.are_installed()
    th.testing.assert_close(loaded.keeper.state_dict(), model.keeper.state_dict(), rtol=0, atol=0)


def test_weights_that_the_user_sets_are_the_new_start(algorithm):
    model, other = reacher(algorithm, **seldom(algorithm)).learn(1536), reacher(algorithm, seed=1).learn(0)
    model.policy.load_state_dict(other.policy.state_dict())
    keeper = model.learn(0).keeper
    assert keeper.learner.are_installed() and keeper.clone.are_installed() and not keeper.records["clone"]


def test_short_rounds_of_loading_and_learning_add_up():
    model = quick(ReplaySAIL, gym.make("Pendulum-v1"), learning_starts=200)
    for _ in range(4):
        model = reloaded(model.learn(160), env=model.env, demonstrations=model.demonstrations)
    # Each round waits for one minibatch of steps, and the first two for `learning_starts`.
    assert model._n_updates == (120 + 2 * (160 - 15)) // 8


@pytest.mark.parametrize(
    ("distances", "expected"),
    [([1.5, 0.3], False), ([1.5, 0.3, 0.31], True), ([1.5, 0.3, 0.31, 0.8], False), ([1.5, 1.6, 1.6], False)],
)
def test_it_has_settled_when_rounds_in_a_row_are_all_as_good_as_the_best(distances, expected):
    assert keeper_after(*((distance, 0.0) for distance in distances)).has_settled() == expected


def test_a_lucky_clone_plays_again_until_its_record_is_as_long_as_the_candidates():
    keeper = keeper_after((0.2, 0.0), (1.0, 0.0), (1.0, 0.0))
    keeper.nominate()
    assert keeper.candidate_at == 0


@pytest.mark.filterwarnings("ignore:Each of the 32 environments")
def test_environments_beyond_a_limit_add_no_updates_and_no_age(algorithm, monkeypatch):
    monkeypatch.setattr("sb3_sail.base.MAX_COUNTED_ENVS", 4)
    shape = {"n_steps": None, "rollout_size": 32} if algorithm is SAIL else {"learning_starts": 0, "batch_size": 4}
    models = [reacher(algorithm, n_envs, keep_best=False, **shape).learn(16 * n_envs) for n_envs in (4, 32)]
    few, many = ([model.keeper.age, *(s["step"] for s in model.policy.optimizer.state.values())] for model in models)
    assert few == many and few[0] == 64 and few[1] > 0


def test_where_an_episode_spans_much_learning_it_is_cut_short_and_newer_weights_take_over(monkeypatch):
    monkeypatch.setattr("sb3_sail.imitation.horizon.LONGEST_ROUND", 80)
    monkeypatch.setattr("sb3_sail.imitation.horizon.MIN_CUT_OFF", 1)
    monkeypatch.setattr("sb3_sail.imitation.trials.CHEAP_STEPS", 0)
    monkeypatch.setattr("sb3_sail.imitation.keeper.STALE_AGE", 40)
    model, played = reacher(SAIL, 8, n_steps=2), []
    model.learn(8 * 200, lambda *_: played.append((model._trials.distance.horizon, model.keeper.candidate_at)) or True)
    assert list(dict.fromkeys(horizon for horizon, _ in played)) == [10, 20, 40]
    assert any(at % (8 * 20) for _, at in played)  # Episodes, and so rounds, begin every 20 steps.


def test_where_no_episode_ends_within_the_run_candidates_take_over_from_the_learner_in_mid_play(monkeypatch):
    monkeypatch.setattr("sb3_sail.imitation.horizon.LONGEST_ROUND", 1)
    monkeypatch.setattr("sb3_sail.imitation.horizon.MIN_CUT_OFF", 30)
    monkeypatch.setattr("sb3_sail.imitation.trials.CHEAP_STEPS", 0)
    model = quick(SAIL, make_vec_env("Pendulum-v1", 32), n_steps=2, keep_best=True).learn(32 * 62)
    assert model.keeper.records["clone"] and model.keeper.records["recent"]  # Its episodes take 200 steps.


class Drifting(Reach):
    def velocity(self, action):
        return action + 0.9


@pytest.mark.parametrize("change", ["set_env", "load", "demonstrations"])
def test_records_of_an_easier_task_do_not_stand_on_a_new_one(change):
    model = reacher(SAIL, pretrain_steps=300, learning_rate=0.0, **seldom(SAIL)).learn(1536)
    before = np.mean(model.keeper.records["clone"], 0)[0]
    if change == "set_env":
        model.set_env(make_vec_env(Drifting, 4))
    elif change == "load":
        model = reloaded(model, env=make_vec_env(Drifting, 4), demonstrations=model.demonstrations)
    else:
        model.demonstrations = Demonstrations.record((env := Drifting()).expert, env, 10, seed=0)
    assert np.mean(model.learn(7000).keeper.records["clone"], 0)[0] > 1.5 * before


def test_numpy_arguments_leave_a_model_that_loads(algorithm):
    model = reacher(algorithm, reward_coef=np.float64(0.5), keep_best=np.True_).learn(0)
    assert reloaded(model).keeper.conditions == model.keeper.conditions != {}
