"""The simulator says how episodes without an end flag ended."""

import numpy as np
import pytest
from stable_baselines3.common.env_util import make_vec_env

from sb3_sail import SAIL, Demonstrations, ReplaySAIL
from sb3_sail.demonstrations import Episode
from tests.toys import quick, reloaded


def unflagged(demos, share=1.0):
    """As a log has them: no flag, and no last observation."""
    lengths = [round(share * episode.n_steps) for episode in demos]
    return Demonstrations([Episode(e.observations[:n], e.actions[:n]) for e, n in zip(demos, lengths, strict=True)])


def mountain_car():
    return Demonstrations.record(lambda seen: 2 * int(seen[1] >= 0), "MountainCar-v0", 3, seed=0)


def played(demos, env="MountainCar-v0", algorithm=SAIL):
    idle = {"n_steps": 512, "batch_size": 2048} if algorithm is SAIL else {"gradient_steps": 0}
    return quick(algorithm, make_vec_env(env, 8), demonstrations=demos, pretrain_steps=200, **idle).learn(4096)


def n_terminated(model):
    return model.comparison.demonstrations.terminals.sum()


@pytest.mark.parametrize("algorithm", [SAIL, ReplaySAIL])
def test_episodes_that_stop_at_the_goal_ended_there_also_after_loading(algorithm):
    model = played(demos := unflagged(mountain_car()), algorithm=algorithm)
    assert n_terminated(model) == 3 and "count as terminated" in model.inferred[0]
    assert n_terminated(reloaded(model, env=model.env, demonstrations=demos).learn(0)) == 3
    assert not any(episode.terminated for episode in demos)


def test_episodes_that_stop_on_the_way_were_cut_off():
    whole, halves = unflagged(mountain_car()), unflagged(mountain_car(), 0.5)
    model = played(Demonstrations([*whole[:2], *halves[1:]]))
    demonstrations = model.comparison.demonstrations
    assert demonstrations.terminals[demonstrations.open_ends].tolist() == [True, True, False, False]


def test_falls_are_not_taken_for_the_ending_of_a_demonstration_that_was_cut_short():
    demos = Demonstrations.load("bundled:hopper-fast")
    model = played(unflagged(demos, 0.3), "Hopper-v5")
    assert n_terminated(model) == 0 and "so far, so they count as cut off" in model.inferred[0]


@pytest.mark.parametrize(("endings", "expected"), [("cut-off", 0), ("terminated", 3)])
def test_the_user_has_the_last_word(endings, expected):
    model = played(Demonstrations.load(unflagged(mountain_car(), 1 if endings == "cut-off" else 0.5), endings=endings))
    assert n_terminated(model) == expected and not model.inferred


def test_an_episode_as_long_as_the_time_limit_is_not_in_question():
    demos = unflagged(Demonstrations.record(lambda _: np.int64(1), "MountainCar-v0", 1, seed=0))
    assert not len(quick(SAIL, "MountainCar-v0", demonstrations=demos).comparison.demonstrations.open_ends)
