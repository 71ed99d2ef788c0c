import numpy as np
import torch as th
from gymnasium import spaces

from sb3_sail import SAIL, Demonstrations
from sb3_sail.imitation.landmarks import find_partners
from tests.toys import Noise, quick

HAND, THING, GOAL, CLOCK, HAND_BEFORE = range(5)


def carrying(thing, goal):
    """A hand goes to a thing, and carries it to a goal."""
    times = np.linspace(0, 1, 41)
    hand = np.interp(times, [0, 0.4, 0.6, 1], [3, thing, thing, goal])
    columns = [hand, np.where(times < 0.6, thing, hand), 0 * times + goal, times, np.r_[3, hand[:-1]]]
    return np.column_stack(columns).astype(np.float32)


def episodes(n=5):
    return [carrying(*places) for places in np.random.default_rng(0).uniform(-1, 1, (n, 2))]


def test_inputs_that_meet_at_a_landmark_are_partners():
    partners = find_partners(episodes())
    assert partners.keys() == {THING, GOAL, HAND_BEFORE}
    assert partners[THING] == HAND and partners[GOAL] in (HAND, THING) and partners[HAND_BEFORE] in (THING, GOAL)


def test_there_are_none_where_nothing_lies_still():
    walks = list(th.randn(5, 100, 20, generator=th.Generator().manual_seed(0)).cumsum(1).numpy())
    assert find_partners(walks) == {}


def cloned(**arguments):
    def shown(states):
        gap = states[:-1, [THING]] - states[:-1, [HAND]]
        return {"observations": states, "actions": np.tanh(3 * gap)}

    env = Noise(spaces.Box(-9, 9, (5,)), spaces.Box(-1, 1, (1,)))
    demos = Demonstrations.load([shown(states) for states in episodes()])
    return quick(SAIL, env, demonstrations=demos, pretrain_steps=400, **arguments).learn(1, lambda *_: False)


def test_the_gap_lets_the_clone_steer_where_no_thing_ever_lay():
    def error(**arguments):
        states = carrying(0.3, -0.2) + np.float32([2, 2, 2, 0, 2])
        wanted = np.tanh(3 * (states[:, THING] - states[:, HAND]))
        return np.abs(cloned(**arguments).predict(states, deterministic=True)[0][:, 0] - wanted).mean()

    assert error() < 0.7 * error(ratio_kwargs={"follow_goals": False})


def test_the_ratio_model_sees_no_change_when_the_whole_scene_moves():
    model, states = cloned().learn(1), carrying(0.3, -0.2)
    moved = states + np.float32([0.5, 0.5, 0.5, 0, 0.5])
    np.testing.assert_allclose(model.log_ratio(moved), model.log_ratio(states), atol=1e-4)
    assert np.ptp(model.log_ratio(states)) > 1e-2


def test_landmarks_are_found_among_the_inputs_that_the_user_names():
    partners = cloned(ratio_kwargs={"inputs": [THING, GOAL, CLOCK]}).input_map.partners
    assert partners.tolist() == [-1, -1, THING, -1, -1]
