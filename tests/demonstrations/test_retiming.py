"""Stated endings, shifts and strides."""

import numpy as np
import pytest

from sb3_sail import DemonstrationError, Demonstrations


def log(n_steps, **more):
    """Row t holds the observation t, the action t + 0.5 and the reward t."""
    rows = np.arange(n_steps, dtype=float)
    return {"observations": rows[:, None], "actions": rows[:, None] + 0.5, "rewards": rows} | more


@pytest.mark.parametrize("endings", ["terminated", "cut-off"])
def test_stated_endings_overrule_the_flags_and_are_kept(endings, tmp_path):
    demos = Demonstrations.load(log(10, terminals=np.arange(10) == 3), endings=endings)
    demos.save(tmp_path / "saved.npz")
    for kept in (demos, demos[:], demos.without_actions(), Demonstrations.load(tmp_path / "saved.npz")):
        assert [(one.terminated, one.ending_stated) for one in kept] == [(endings == "terminated", True)] * 2
    assert [one.ending_stated for one in demos.split_at(4)] == [True, False, True]


@pytest.mark.parametrize("wrong", [{"endings": "done"}, {"stride": 0}, {"stride": 2.5}, {"shift": 0.5}, {"shift": 5}])
def test_wrong_arguments_are_named(wrong):
    with pytest.raises(DemonstrationError, match=next(iter(wrong))):
        Demonstrations.load(log(5), **wrong)


@pytest.mark.parametrize(
    ("shift", "seen", "rewards"), [(1, [0, 1, 2, 3], [1, 2, 3]), (-1, [1, 2, 3], [0, 1, 2]), (2, [0, 1, 2], [2, 3])]
)
def test_shift(shift, seen, rewards):
    [episode] = Demonstrations.load(Demonstrations.load(log(4)), shift=shift)
    assert episode.observations.ravel().tolist() == seen
    assert episode.rewards.tolist() == (episode.actions.ravel() - 0.5).tolist() == rewards


def test_stride_averages_actions_and_keeps_the_last_observation():
    [episode] = Demonstrations.load(log(10), stride=4)
    assert episode.observations.ravel().tolist() == [0, 4, 8, 9]
    assert episode.actions.ravel().tolist() == [2, 6, 9]
    assert episode.rewards.tolist() == [6, 22, 17]
    [episode] = Demonstrations.load(log(10, actions=np.arange(10.0)), shift=1, stride=4)
    assert episode.actions.tolist() == [1, 5, 9]


@pytest.mark.parametrize(("shift", "stride", "n_rows"), [(1, 1, 20), (-1, 1, 20), (1, 1, 21), (0, 2, 40), (1, 2, 40)])
def test_no_step_crosses_an_unmarked_reset(shift, stride, n_rows, tmp_path):
    number, step = np.divmod(np.arange(3 * n_rows), n_rows)
    arrays = {"observations": np.c_[number, step], "actions": number + 0.5}
    Demonstrations.load(arrays, shift=shift, stride=stride).save(tmp_path / "saved.npz")
    demos = Demonstrations.load(tmp_path / "saved.npz").split_at(20)
    assert [(set(one.observations[:, 0]), set(one.actions)) for one in demos] == [({n}, {n + 0.5}) for n in range(3)]
    assert "episodes 0 to 1: no end is marked, so it was cut at the time limit of 20 steps." in demos.inferred[0]
