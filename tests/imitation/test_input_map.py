"""The map of the inputs, and what the ratio model sees of a state."""

import numpy as np
import pytest
import torch as th
from gymnasium import spaces

from sb3_sail.imitation.goals import find_goals, goal_slopes
from sb3_sail.imitation.input_map import InputMap
from sb3_sail.imitation.merged_endings import MIN_SPREAD, MergedEndings, _axes, _oddness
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


def fitted(episodes, **arguments):
    input_map = InputMap([f"x[{column}]" for column in range(episodes[0].shape[1])], **arguments)
    input_map.fit_gaps(episodes)
    input_map.fit_view([input_map.gaps(episode) for episode in episodes])
    return input_map


@pytest.mark.parametrize("noise", [0, 0.01])
def test_inputs_that_follow_the_goal_are_measured_from_it(noise):
    episodes = [(episode + noise * th.randn_like(episode)).numpy() for episode in reaching(8)]
    assert find_goals(episodes) == [0]
    slopes = goal_slopes(np.stack([episode[-1] for episode in episodes]), [0])
    np.testing.assert_allclose(slopes, [[0, 2, 0, 0]], atol=1e-4 + 2 * noise)


def test_it_says_what_it_found_and_one_argument_turns_that_off():
    episodes = reaching(8)
    assert str(fitted(episodes, follow_goals=True, pairs=[])).splitlines() == [
        "Measured from the goal in x[0]: x[1].",
        "Not compared with the demonstrations: x[0].",
    ]
    assert th.equal(fitted(episodes, follow_goals=False)(episodes[0]), episodes[0])


def test_too_few_episodes_or_an_input_that_is_not_chosen_give_no_goal():
    assert not fitted(reaching(3), follow_goals=True).describe()
    assert fitted(reaching(8), inputs=[1, 2], follow_goals=True)(th.ones(1, 4)).tolist() == [[0, 1, 1, 0]]


def test_the_user_may_name_the_pairs():
    assert fitted(reaching(2), pairs=[("x[2]", 0)]).gaps(th.tensor([[1.0, 2, 7, 4]])).tolist() == [[1, 2, 6, 4]]


def clutter(rng, n_episodes):
    """Three constants of an episode, and six slow waves."""
    speeds, phases = rng.uniform(0.02, 0.1, (n_episodes, 1, 9)), rng.uniform(0, 7, (n_episodes, 1, 9))
    return th.tensor(np.sin(phases + (np.arange(9) > 2) * speeds * np.arange(30)[:, None]), dtype=th.float32)


@pytest.mark.parametrize("n_episodes", [5, 10])
def test_chance_seldom_gives_a_pair_or_a_follower(n_episodes):
    maps = [fitted(clutter(np.random.default_rng(seed), n_episodes), follow_goals=True) for seed in range(40)]
    assert sum(bool((each.partners >= 0).any() or each.goal_slopes.any()) for each in maps) <= 2


def test_beside_a_goal_inputs_that_only_tell_episodes_apart_are_hidden():
    goals, starts = th.randn(2, 10, 1, 1)
    hands = goals + starts * th.linspace(1, 0, 30)[:, None] ** 2
    episodes = th.cat([goals.expand_as(hands), hands, clutter(np.random.default_rng(0), 10)], 2)
    weights = fitted(episodes, follow_goals=True).weights
    assert weights[:2].tolist() == [0, 1] and weights[2:].count_nonzero() <= 1  # A quick wave tells little.


def test_the_oddness_of_an_ending_is_its_mahalanobis_distance():
    points, offsets = th.randn(4, 6), th.randn(3, 6)
    precision = (points.T.cov(correction=0) + MIN_SPREAD**2 * th.eye(6)).inverse()
    th.testing.assert_close(
        _oddness(offsets, _axes(points)), ((offsets @ precision) * offsets).sum(1).sqrt(), atol=1e-3, rtol=0
    )


def test_an_input_weighs_by_its_correlation_from_step_to_step():
    correlations, states = th.tensor([0.9, 0.5]), [th.zeros(2)]
    for noise in th.randn(20_000, 2):
        states.append(correlations * states[-1] + noise)
    view = fitted([th.stack(states)], steadiness=1)
    th.testing.assert_close(view.weights, correlations / correlations.square().mean().sqrt(), atol=0.03, rtol=0)


def test_a_quick_regular_gait_weighs_as_much_as_a_slow_one():
    view = fitted([(th.arange(1000)[:, None] * th.tensor([0.02, th.pi / 2])).sin()], steadiness=2)
    th.testing.assert_close(view.weights, th.ones(2), atol=0.01, rtol=0)


def test_success_at_a_new_goal_is_the_demonstrated_ending_and_a_crash_is_not():
    view, goals = MergedEndings(3), th.randn(8)
    view.fit(th.stack([goals, goals, th.zeros(8)], 1))  # The hand rests at the goal.
    states = th.tensor([[2.5, 2.5, 0.0], [1.0, -1.0, 2.0], [2.5, 2.5, 0.0]])
    seen = view(states.clone(), th.tensor([True, True, False]))
    th.testing.assert_close(seen, th.stack([th.tensor([goals.mean(), goals.mean(), 0]), states[1], states[2]]))


@pytest.mark.parametrize("inputs", [["b"], "b", [3, 4, 5]])
def test_the_ratio_model_reads_only_the_inputs_that_the_user_names(algorithm, inputs):
    env = Noise(spaces.Dict(b=VECTOR, a=VECTOR))
    model = quick(algorithm, env, "MultiInputPolicy", ratio_kwargs={"inputs": inputs}).learn(STEPS)
    plain, other_a, other_b = (model.log_ratio({"a": a * np.ones(3), "b": b * np.ones(3)}) for a, b in np.eye(3)[:, 1:])
    assert plain == other_a != other_b


@pytest.mark.parametrize(
    ("ratio_kwargs", "message"),
    [
        ({"pairs": [(0, 0)]}, "different inputs"),
        ({"inputs": ["goal"]}, "columns from 0 to 2"),
        ({"inputs": []}, "columns"),
        ({"smooth": 1}, "smooth"),
    ],
)
def test_bad_ratio_arguments_are_named(algorithm, ratio_kwargs, message):
    with pytest.raises(ValueError, match=f"ratio_kwargs.*{message}"):
        quick(algorithm, ratio_kwargs=ratio_kwargs)
