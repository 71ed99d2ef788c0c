"""The guard: its measure, its decision, and the steps that it takes."""

from itertools import permutations

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from scipy.stats import ttest_ind
from stable_baselines3.common.env_util import make_vec_env

from sb3_sail import SAIL, Demonstrations
from sb3_sail.common.schedules import Decay
from sb3_sail.envs import gantry
from sb3_sail.imitation.distance import Played, mistimed_share, transport_cost
from sb3_sail.imitation.guard import lead, prefers_average
from tests.toys import Log, Reach, quick, reacher, reloaded, seldom, weights

pytestmark = pytest.mark.filterwarnings("ignore:The policy is still")


def test_the_lead_is_welchs_statistic():
    first, second = np.random.default_rng(0).normal(size=5), np.random.default_rng(1).normal(size=9)
    assert lead(first, second) == pytest.approx(ttest_ind(first, second, equal_var=False).statistic, rel=0.01)


def test_a_gain_too_small_to_say_anything_of_skill_is_no_lead():
    assert 0 < lead(np.array([0.020, 0.021]), np.array([0.001, 0.002])) < 1


def record(failures, distance):
    return np.column_stack([np.arange(20) < failures, distance + np.linspace(-0.05, 0.05, 20)])


@pytest.mark.parametrize(
    ("clone", "average", "has_goal", "expected"),
    [
        (record(10, 0.5), record(2, 0.9), True, True),
        (record(10, 0.5), record(2, 0.9), False, True),
        (record(0, 0.9), record(5, 0.2), False, False),  # No style makes up for falls.
        (record(0, 0.9), record(0, 0.2), True, False),  # The clone already does the task.
        (record(0, 0.9), record(0, 0.2), False, True),  # Where nothing ends, style is the task.
        (record(0, 0.2), record(0, 0.9), False, False),
    ],
)
def test_how_episodes_end_counts_above_style(clone, average, has_goal, expected):
    assert prefers_average(clone, average, has_goal, has_average=False) == expected


def test_a_small_lead_keeps_the_average_in_its_place_but_does_not_win_it():
    clone, average = record(6, 0.5), record(5, 0.5)
    assert [prefers_average(clone, average, True, has_average) for has_average in (False, True)] == [False, True]


def test_the_transport_cost_is_that_of_the_best_pairing():
    first, second = 0.3 * th.randn(2, 5, 2, generator=th.Generator().manual_seed(0))
    best = min((first - second[list(order)]).norm(dim=1).mean().item() for order in permutations(range(5)))
    assert transport_cost(first, second) == pytest.approx(best, rel=1e-5)


@pytest.mark.parametrize(
    ("end", "demonstrated", "unlike", "expected"),
    [
        (0.3, [1.0], 1, 0.7),  # A fall forfeits the rest.
        (1.0, [0.2, 0.4], 1, 0.6),  # It never reaches the goal.
        (0.5, [0.2, 0.4], 0, 0.1),  # It is late.
        (0.1, [0.2, 0.4], 1, 0.9),  # It crashes on the way.
    ],
)
def test_an_outcome_costs_the_time_in_which_it_differs(end, demonstrated, unlike, expected):
    cost = mistimed_share(np.array([end]), np.array(demonstrated), np.full((1, len(demonstrated)), unlike))
    assert cost == pytest.approx([expected])


@pytest.mark.parametrize("gamma", [0.99, 1.0])
def test_on_a_goal_task_every_success_costs_less_than_every_near_miss(gamma):
    demos = Demonstrations.record(gantry.expert, "Gantry-v0", 8, seed=0)
    arguments = {"demonstrations": demos, "gamma": gamma, "keep_best": True}
    measure = quick(SAIL, gym.make("Gantry-v0"), "MultiInputPolicy", **arguments).learn(0).guard.measure

    def outcomes(policy):
        episodes = Demonstrations.record(policy, "Gantry-v0", 10, seed=100)
        return measure.costs([measure([e.observations], e.n_steps, e.terminated, 0.0, 0) for e in episodes])[:, 0]

    assert measure.has_goal
    assert max(outcomes(gantry.expert)) < min(outcomes(lambda seen: gantry.expert(seen) + 0.2))


def test_with_a_reward_the_return_is_the_outcome():
    measure = reacher(SAIL, reward_coef=1.0).learn(0).guard.measure
    assert measure.costs([Played(0, 20, [], 0.5, 7.0)]).tolist() == [[-7.0, 0.5]]


@pytest.mark.parametrize("n_envs", [1, 4])
def test_updates_that_wreck_the_learner_never_reach_the_user(algorithm, n_envs):
    wrecking = {"pretrain_steps": 300, "learning_rate": 0.3, "action_coef": 0, **seldom(algorithm)}
    model = reacher(algorithm, n_envs, **wrecking).learn(0)
    cloned, log = weights(model.policy), Log(model)
    with pytest.warns(UserWarning, match="no later one has played better"):
        model.learn(5000, lambda *_: th.equal(weights(model.policy), cloned), log_interval=1)
    assert model.num_timesteps >= 5000 and th.equal(weights(reloaded(model).policy), cloned)
    assert max(log["sail/candidate_distance"]) > 1.3 * log["sail/clone_distance"][-1]
    assert set(log["sail/kept_at"]) == {model.kept_at} == {0}


def improving(algorithm, n_envs=4, **arguments):
    """Its clone is barely begun, and the action term goes on with it."""
    return reacher(algorithm, n_envs, **{"action_coef": 100, "pretrain_steps": 1, **seldom(algorithm), **arguments})


def test_an_average_that_plays_better_is_handed_over_without_lag():
    model = improving(SAIL, average_last=0.25).learn(3840)
    assert model.kept_at == 3840 and th.equal(weights(model.policy), weights(model.versions.average))


def test_a_run_too_short_to_tell_says_that_it_hands_back_the_clone():
    with pytest.warns(UserWarning, match="too few episodes have ended"):
        assert reacher(SAIL, n_steps=4).learn(16).kept_at == 0


def test_its_steps_count_are_free_of_noise_and_teach_nothing():
    model = reacher(SAIL, learning_rate=0.0, n_steps=256, batch_size=256).learn(0)
    steady = []

    def watch(scope, _):
        expected = model.predict(scope["obs_tensor"].numpy(), deterministic=True)[0]
        steady.append(np.isclose(scope["clipped_actions"], expected, atol=1e-5).all(1))
        return True

    model.learn(4096, watch)
    assert np.size(steady) == model.num_timesteps == 4096
    assert 0.05 < np.mean(steady) <= 0.25
    assert np.array_equal(model._estimator.batch.explored, ~np.array(steady[-256:]))


@pytest.mark.parametrize("change", ["no cloning", "no actions"])
def test_with_no_clone_to_protect_it_takes_no_steps(change):
    env = Reach()
    states = Demonstrations.record(env.expert, env, 2, seed=0).without_actions()
    model = reacher(SAIL, **{"pretrain_steps": 0} if change == "no cloning" else {"demonstrations": states}).learn(128)
    assert model._estimator.batch.explored.all() and model.kept_at == 128


class Endless(Reach):
    def step(self, action):
        return *super().step(action)[:3], False, {}


def test_an_environment_whose_episodes_never_end_is_guarded_too():
    env = Reach()
    model = quick(SAIL, Endless(), demonstrations=Demonstrations.record(env.expert, env, 2, seed=0), keep_best=True)
    assert min(map(len, model.learn(2048).guard.records.values())) >= 2


def test_ten_calls_equal_one(algorithm):
    schedule = {"average_last": None, "learning_rate": Decay(3e-3, half_life=2000, warm_up=500)}
    once, in_parts = (improving(algorithm, **schedule) for _ in range(2))
    once.learn(10 * 384)
    for _ in range(10):
        in_parts.learn(384, reset_num_timesteps=False)
    assert once.kept_at > 0 and in_parts.guard.state_dict() == once.guard.state_dict()
    th.testing.assert_close(in_parts.versions.state_dict(), once.versions.state_dict(), rtol=0, atol=0)


def test_calls_that_each_reset_and_are_shorter_than_an_episode_still_beat_the_clone():
    model = improving(SAIL, n_envs=16, n_steps=12)
    for _ in range(36):
        model.learn(16 * 12)
    assert model.kept_at > 0


def test_a_loaded_model_has_the_learner_the_average_and_the_records(algorithm):
    model = reacher(algorithm, average_last=0.25, **seldom(algorithm)).learn(1536)
    loaded = reloaded(model, env=model.env, demonstrations=model.demonstrations).learn(0)
    assert model.guard.records["clone"] and not th.equal(weights(model.learner), weights(model.policy))
    assert loaded.guard.state_dict() == model.guard.state_dict()
    th.testing.assert_close(loaded.versions.state_dict(), model.versions.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize(("distances", "expected"), [([0.3] * 4, False), ([0.3] * 5, True), ([0.3] * 4 + [0.8], False)])
def test_it_has_settled_when_the_last_episodes_are_all_alike(distances, expected):
    model = reacher(SAIL).learn(0)
    model.versions.give(average=True)
    model.guard.records = {
        player: [Played(0, 20, [], distance, 0.0) for distance in each]
        for player, each in {"clone": [1.5, 1.6], "average": distances}.items()
    }
    assert model.guard.has_settled() == expected


def test_environments_beyond_a_limit_add_no_updates_and_no_age(algorithm):
    shape = {"n_steps": None, "rollout_size": 512} if algorithm is SAIL else {"learning_starts": 0, "batch_size": 4}
    shape |= {"batch_size": 256} if algorithm is SAIL else {"buffer_size": 2048}
    models = [reacher(algorithm, n_envs, keep_best=False, **shape).learn(2 * n_envs) for n_envs in (512, 1024)]
    few, many = ([model.clock.age, *(s["step"] for s in model.policy.optimizer.state.values())] for model in models)
    assert few == many and few[0] == 1024 and few[1] > 0


class Drifting(Reach):
    def velocity(self, action):
        return action + 0.9


@pytest.mark.parametrize("change", ["set_env", "load", "demonstrations"])
def test_records_of_an_easier_task_do_not_stand_on_a_new_one(change):
    model = reacher(SAIL, pretrain_steps=300, learning_rate=0.0, check_fit=False, **seldom(SAIL)).learn(1536)
    before = np.mean([played.distance for played in model.guard.records["clone"]])
    if change == "set_env":
        model.set_env(make_vec_env(Drifting, 4))
    elif change == "load":
        model = reloaded(model, env=make_vec_env(Drifting, 4), demonstrations=model.demonstrations)
    else:
        model.demonstrations = Demonstrations.record((env := Drifting()).expert, env, 10, seed=0)
    assert np.mean([played.distance for played in model.learn(7000).guard.records["clone"]]) > 1.5 * before


def test_numpy_arguments_leave_a_model_that_loads(algorithm):
    model = reacher(algorithm, reward_coef=np.float64(0.5), keep_best=np.True_, **seldom(algorithm)).learn(768)
    assert reloaded(model).guard.records == model.guard.records != {"clone": [], "average": []}


def test_the_average_goes_on_playing_once_both_records_are_full():
    model = reacher(SAIL, learning_rate=0.0, **seldom(SAIL)).learn(0)
    model.guard.records = {player: [Played(0, 20, [], 0.0, 0.0)] * 64 for player in ("clone", "average")}
    assert model.learn(768).guard.records["average"][-1].ended_at > 384


def test_records_without_returns_go_when_a_reward_is_switched_on():
    model = reacher(SAIL, **seldom(SAIL)).learn(768)
    loaded = reloaded(model, env=model.env, demonstrations=model.demonstrations, reward_coef=1).learn(0)
    assert model.guard.records["clone"] and not loaded.guard.records["clone"]
