"""What the ratio model sees of a state, and the distance that is measured in it."""

from itertools import permutations

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces

from sb3_sail import SAIL, Demonstrations
from sb3_sail.envs import gantry
from sb3_sail.imitation.distance import MISTIMED, EpisodeDistance, Track, transport_cost
from sb3_sail.imitation.goals import find_goals, goal_slopes
from sb3_sail.imitation.view import MIN_ENDING_SPREAD, StateView, _axes, _oddness
from tests.toys import STEPS, VECTOR, Noise, quick


@pytest.fixture(autouse=True)
def _seed():
    th.manual_seed(0)


def reaching(n_episodes):
    """Episodes of: a goal, a hand that ends at twice the goal, a wandering input, and one that is always 3."""
    time = th.linspace(0, 1, 20)
    return [
        th.stack([goal + 0 * time, th.lerp(start, 2 * goal, time), th.randn(20), 3 + 0 * time], 1)
        for start, goal in th.randn(n_episodes, 2)
    ]


def test_inputs_that_follow_the_goal_are_measured_from_it():
    episodes = reaching(8)
    assert find_goals(episodes) == [0]
    slopes = goal_slopes(th.stack([episode[-1] for episode in episodes]), [0])
    th.testing.assert_close(slopes, th.tensor([[1.0, 2.0, 0.0, 0.0]]), atol=1e-4, rtol=0)


def test_too_few_episodes_or_an_input_that_is_not_shown_give_no_goal():
    assert find_goals(reaching(3)) == []
    view = StateView(4, inputs=[1, 2], follow_goals=True)
    view.fit(reaching(8), th.empty(0, 4))
    assert view(th.ones(1, 4), th.tensor([False])).tolist() == [[0, 1, 1, 0]]


def test_the_oddness_of_an_ending_is_its_mahalanobis_distance():
    points, offsets = th.randn(4, 6), th.randn(3, 6)
    precision = (points.T.cov(correction=0) + MIN_ENDING_SPREAD**2 * th.eye(6)).inverse()
    th.testing.assert_close(
        _oddness(offsets, _axes(points)), ((offsets @ precision) * offsets).sum(1).sqrt(), atol=1e-3, rtol=0
    )


def test_an_input_weighs_by_its_correlation_from_step_to_step():
    correlations, states = th.tensor([0.9, 0.5]), [th.zeros(2)]
    for noise in th.randn(20_000, 2):
        states.append(correlations * states[-1] + noise)
    view = StateView(2, steadiness=1)
    view.fit([th.stack(states)], th.empty(0, 2))
    th.testing.assert_close(view.weights, correlations / correlations.square().mean().sqrt(), atol=0.03, rtol=0)


def test_a_quick_regular_gait_weighs_as_much_as_a_slow_one():
    view = StateView(2, steadiness=2)
    view.fit([(th.arange(1000)[:, None] * th.tensor([0.02, th.pi / 2])).sin()], th.empty(0, 2))
    th.testing.assert_close(view.weights, th.ones(2), atol=0.01, rtol=0)


def test_success_at_a_new_goal_is_the_demonstrated_ending_and_a_crash_is_not():
    view, goals = StateView(3, merge_endings=True), th.randn(8)
    view.fit([], th.stack([goals, goals, th.zeros(8)], 1))  # The hand rests at the goal.
    states = th.tensor([[2.5, 2.5, 0.0], [1.0, -1.0, 2.0], [2.5, 2.5, 0.0]])
    seen = view(states, th.tensor([True, True, False]))
    th.testing.assert_close(seen, th.stack([th.tensor([goals.mean(), goals.mean(), 0]), states[1], states[2]]))


def test_the_transport_cost_is_that_of_the_best_pairing():
    first, second = (Track(0.3 * th.randn(5, 2), th.arange(5) >= n) for n in (4, 2))

    def cost(i, j):
        return (first.states[i] - second.states[j]).norm() if first.resting[i] == second.resting[j] else MISTIMED

    best = min(np.mean([cost(i, j) for i, j in enumerate(order)]) for order in permutations(range(5)))
    assert transport_cost(first, second) == pytest.approx(best, rel=1e-5)


def test_a_fall_costs_the_share_of_the_episode_that_it_forfeits():
    model = quick(SAIL, Noise(), demonstrations=Demonstrations.from_arrays(np.ones((101, 3)), np.zeros((100, 2))))
    distance = EpisodeDistance(model.learn(1).reference, 100)
    assert distance(np.ones((101, 3)), 100, False) == pytest.approx(0, abs=1e-3)
    assert distance(np.ones((31, 3)), 30, True) == pytest.approx(0.7 * MISTIMED, abs=1e-3)


@pytest.mark.parametrize("gamma", [0.99, 1.0])
def test_on_a_goal_task_every_success_is_nearer_than_every_near_miss(gamma):
    shown = Demonstrations.record(gantry.expert, "Gantry-v0", 8, seed=0)
    model = quick(SAIL, gym.make("Gantry-v0"), "MultiInputPolicy", demonstrations=shown, gamma=gamma).learn(1)

    def distances(policy):
        episodes = Demonstrations.record(policy, "Gantry-v0", 10, seed=100)
        return [EpisodeDistance(model.reference, 60)(e.observations, e.n_steps, e.terminated) for e in episodes]

    assert max(distances(gantry.expert)) < min(distances(lambda seen: gantry.expert(seen) + 0.2))


@pytest.mark.parametrize("inputs", [["b"], "b", [3, 4, 5]])
def test_the_ratio_model_reads_only_the_inputs_that_the_user_names(algorithm, inputs):
    env = Noise(spaces.Dict(b=VECTOR, a=VECTOR))
    model = quick(algorithm, env, "MultiInputPolicy", ratio_kwargs={"inputs": inputs}).learn(STEPS)
    plain, other_a, other_b = (model.log_ratio({"a": a * np.ones(3), "b": b * np.ones(3)}) for a, b in np.eye(3)[:, 1:])
    assert plain == other_a != other_b


@pytest.mark.parametrize(
    ("ratio_kwargs", "message"),
    [({"inputs": ["goal"]}, "columns from 0 to 2"), ({"inputs": []}, "columns"), ({"smooth": 1}, "smooth")],
)
def test_bad_ratio_arguments_are_named(algorithm, ratio_kwargs, message):
    with pytest.raises(ValueError, match=f"ratio_kwargs.*{message}"):
        quick(algorithm, ratio_kwargs=ratio_kwargs)
