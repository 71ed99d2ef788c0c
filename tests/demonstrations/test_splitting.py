import gymnasium as gym
import h5py
import numpy as np
import pandas as pd
import pytest

from sb3_sail.demonstrations import DemonstrationError, Demonstrations

RNG = np.random.default_rng(0)
ROWS = np.arange(30)
SEEN, ACTIONS = RNG.random((30, 2)), RNG.random((30, 1))


def at(*rows):
    return np.isin(ROWS, rows)


def outline(source):
    return [(episode.n_steps, episode.terminated) for episode in Demonstrations.load(source)]


@pytest.mark.parametrize("suffix", ["npz", "h5", "csv", "parquet"])
@pytest.mark.parametrize(
    ("marks", "terminated"),
    [
        ({"episode": np.repeat([7, 3, 5], 10)}, [0, 0, 0]),
        ({"episode_index": ROWS // 10, "dones": at(9)}, [1, 0, 0]),
        ({"dones": at(9, 19), "truncated": at(19)}, [1, 0, 0]),
        ({"done": at(9, 19), "terminated": at(19)}, [0, 1, 0]),
        ({"episode_terminals": at(9, 19, 29), "terminals": at(29)}, [0, 0, 1]),
        ({"episode_ends": at(9, 19, 29)}, [0, 0, 0]),
        ({"is_first": at(0, 10, 20), "is_last": at(9, 19, 29), "is_terminal": at(19)}, [0, 1, 0]),
        ({"step": ROWS % 10}, [0, 0, 0]),
        ({"terminals": ROWS % 10 > 6}, [1, 1, 1]),
        ({"terminals": at(3, 5, 6, 8, 9, 27, 28, 29), "timeouts": at(9, 19, 29)}, [1, 0, 1]),
        ({"terminals": at(7, 8, 9, 28, 29), "timeouts": at(19)}, [1, 0, 1]),
        ({"truncated": ROWS % 10 > 7}, [0, 0, 0]),
    ],
)
def test_every_format_knows_every_mark(marks, terminated, suffix, tmp_path):
    path, arrays = tmp_path / f"a.{suffix}", {"obs": SEEN[:, 0], "action": ACTIONS[:, 0], **marks}
    if suffix == "npz":
        np.savez(path, **arrays)
    elif suffix == "h5":
        with h5py.File(path, "w") as file:
            file.update(arrays)
    else:
        getattr(pd.DataFrame(arrays), f"to_{suffix}")(path, index=False)
    assert outline(path) == [(10, flag) for flag in terminated]


def test_ends_and_lengths_must_cover_the_rows():
    arrays = {"obs": SEEN, "actions": ACTIONS}
    assert outline(arrays | {"episode_ends": [5, 30]}) == outline({"obs": SEEN, "lengths": [5, 25]})
    assert outline(arrays | {"episode_ends": [5, 30]}) == [(5, False), (25, False)]
    with pytest.raises(DemonstrationError, match="the row after an episode's last"):
        outline(arrays | {"episode_ends": [4, 29]})


def test_the_last_row_of_rlds_is_no_step():
    last = at(9, 29)
    arrays = {"observation": SEEN, "action": ACTIONS * ~last[:, None], "is_last": last, "is_terminal": at(9)}
    assert outline(arrays) == [(9, True), (19, False)]
    np.testing.assert_array_equal(Demonstrations.load(arrays)[0].observations, SEEN[:10])


def test_next_observations_show_a_reset_that_has_no_flag():
    after = np.roll(SEEN, -1, axis=0) + at(9, 19)[:, None]
    assert outline({"obs": SEEN, "next_obs": after, "timeouts": at(9)}) == [(10, False)] * 3


@pytest.mark.parametrize("flagged", [(25, 26, 27, 28, 29), (10, 27, 28, 29), (28, 29)])
def test_a_dict_in_a_list_is_an_episode_though_its_flag_stays_on(flagged):
    episode = {"obs": ROWS / 10, "actions": ACTIONS, "dones": at(*flagged)}
    assert outline([episode] * 3) == [(30, True)] * 3
    assert outline([episode | {"dones": at(9, 29)}]) == [(10, True), (20, True)]


def played(env_id, n_steps, **arguments):
    """Random play in a vector environment, and the lengths of its episodes."""
    env = gym.make_vec(env_id, 1, vectorization_mode="sync", **arguments)
    env.action_space.seed(0)
    steps, seen = [], env.reset(seed=0)[0]
    for _ in range(n_steps):
        action = env.action_space.sample()
        after, *outcome, _ = env.step(action)
        steps.append([np.ravel(seen), np.ravel(after), action[0], *(part[0] for part in outcome)])
        seen = after
    names = ("obs", "next_obs", "actions", "rewards", "terminated", "truncated")
    arrays = {name: np.array(column) for name, column in zip(names, zip(*steps, strict=True), strict=True)}
    stops = np.flatnonzero(arrays["terminated"] | arrays["truncated"]) + 1
    return {name: array[: stops[-1]] for name, array in arrays.items()}, np.diff(stops, prepend=0)


@pytest.mark.parametrize("env_id", ["CartPole-v1", "Pendulum-v1", "Acrobot-v1"])
@pytest.mark.parametrize("without", [(), ("next_obs",), ("rewards",), ("next_obs", "rewards")])
@pytest.mark.parametrize("mode", ["NextStep", "SameStep"])
def test_the_autoreset_row_is_no_step(env_id, without, mode):
    arrays, lengths = played(env_id, 300, max_episode_steps=50, vector_kwargs={"autoreset_mode": mode})
    lengths[1:] -= mode == "NextStep"
    loaded = Demonstrations.load({name: array for name, array in arrays.items() if name not in without})
    assert [episode.n_steps for episode in loaded] == lengths.tolist()


@pytest.mark.parametrize("env_id", ["CartPole-v1", "Pendulum-v1", "MountainCar-v0", "FrozenLake-v1"])
@pytest.mark.parametrize("mode", ["NextStep", "SameStep"])
def test_the_autoreset_row_is_found_in_three_episodes_with_sparse_rewards(env_id, mode):
    arrays, lengths = played(env_id, 160, max_episode_steps=50, vector_kwargs={"autoreset_mode": mode})
    dones = arrays["terminated"] | arrays["truncated"]
    arrays = {"obs": arrays["obs"], "actions": arrays["actions"], "dones": dones, "rewards": 1.0 * dones}
    arrays = {name: array[: lengths[:3].sum()] for name, array in arrays.items()}
    lengths[1:] -= mode == "NextStep"
    assert outline(arrays) == [(n_steps, True) for n_steps in lengths[:3]]
    assert outline([arrays, arrays]) == outline(arrays) * 2


def test_a_flag_that_goes_off_without_a_reset_has_only_left_the_goal():
    steps = np.arange(150) % 50
    at_goal = np.isin(steps, [20, 30, 31, 32, 47, 48, 49])
    assert outline({"obs": steps / 10, "terminals": at_goal}) == [(50, True)] * 3


@pytest.mark.parametrize(("period", "lengths"), [(10, [10, 10, 10]), (30, [10, 20])])
def test_a_leap_at_the_time_limit_stands_for_a_missing_timeout(period, lengths):
    loaded = Demonstrations.load({"obs": ROWS % period / 10, "timeouts": at(9, 29)})
    assert [episode.n_steps for episode in loaded.split_at(10)] == lengths


def test_next_observations_may_be_rounded_to_half_precision():
    after = (np.roll(SEEN, -1, axis=0) + at(9)[:, None]).astype(np.float16)
    assert outline({"obs": SEEN, "next_obs": after}) == [(10, False), (20, False)]


@pytest.mark.parametrize("name", ["trial{}", "Episode {}", "task/demo_{}_ok", "run_{}"])
def test_a_group_goes_on_after_a_passing_success(name, tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        for number in (1, 2):
            file.create_group(name.format(number)).update(obs=SEEN, actions=ACTIONS, dones=at(20))
    assert outline(tmp_path / "a.h5") == [(30, False)] * 2


@pytest.mark.parametrize(("period", "expected"), [(60, [(60, False)]), (30, [(30, True), (30, False)])])
def test_a_group_of_any_name_is_split_only_at_a_reset(period, expected, tmp_path):
    rows = np.arange(60)
    with h5py.File(tmp_path / "a.h5", "w") as file:
        for name in ("left", "right"):
            file.create_group(name).update(obs=rows % period / 10, actions=rows, dones=rows == 29)
    assert outline(tmp_path / "a.h5") == expected * 2


@pytest.mark.parametrize("names", [["demo_0"], ["data/run_0", "data/run_1"], ["clip9", "clip10"]])
@pytest.mark.parametrize("stray", ["stats", "data/scale_v2"])
def test_a_stray_group_is_refused_by_name(names, stray, tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_group(stray).update(obs=SEEN[:2], actions=ACTIONS[:2])
        for name in names:
            file.create_group(name).update(obs=SEEN, actions=ACTIONS)
    with pytest.raises(DemonstrationError, match=f"{stray}.*not numbered"):
        outline(tmp_path / "a.h5")


@pytest.mark.parametrize(("scale", "offset"), [(1, 0), (1e-7, 0), (1, 1e6), (1e9, 0)])
@pytest.mark.parametrize("types", ["ff", "dd", "fd", "df"])
@pytest.mark.parametrize("widened", [False, True])
def test_a_reset_shows_in_any_units_and_rounding_is_none(scale, offset, types, widened):
    pair = SEEN, np.roll(SEEN, -1, axis=0) + at(9)[:, None] / 4
    seen, after = ((part * scale + offset).astype(kind) for part, kind in zip(pair, types, strict=True))
    if widened:
        seen, after = seen.astype(float), after.astype(float)
    assert outline({"obs": seen, "next_obs": after}) == [(10, False), (20, False)]


def test_next_observations_may_be_printed_with_fewer_digits():
    assert outline({"obs": SEEN, "next_obs": np.roll(SEEN, -1, axis=0).round(6)}) == [(30, False)]


@pytest.mark.parametrize(("n_steps", "mode"), [(20, "NextStep"), (400, "NextStep"), (400, "SameStep")])
def test_the_autoreset_row_shows_in_a_column_that_only_resets_change(n_steps, mode):
    arrays, lengths = played("Blackjack-v1", n_steps, vector_kwargs={"autoreset_mode": mode})
    del arrays["next_obs"]
    lengths[1:] -= mode == "NextStep"
    assert outline(arrays) == [(length, True) for length in lengths]


def test_rows_of_episodes_may_have_one_flag_each():
    seen = np.arange(30.0).reshape(3, 10, 1)
    assert outline({"obs": seen, "acs": seen, "terminated": [1, 0, 1]}) == [(10, True), (10, False), (10, True)]


def test_episodes_of_one_step_are_not_taken_for_a_flag_that_stays_on():
    arrays, lengths = played("Blackjack-v1", 200, vector_kwargs={"autoreset_mode": "SameStep"})
    del arrays["next_obs"]
    assert [n_steps for n_steps, _ in outline(arrays)] == lengths.tolist()


@pytest.mark.parametrize("actions", [ACTIONS.reshape(3, 10, 1), ROWS.reshape(3, 10)])
@pytest.mark.parametrize("others", [{}, {"rews": np.ones((3, 10)), "ep_rets": np.full(3, 10)}])
def test_a_row_for_each_episode(actions, others):
    loaded = Demonstrations.load({"obs": SEEN.reshape(3, 10, 2), "acs": actions, **others})
    np.testing.assert_array_equal([episode.observations for episode in loaded], SEEN.reshape(3, 10, 2))
    np.testing.assert_array_equal([episode.actions for episode in loaded], actions)


def test_padding_is_dropped():
    real = (np.arange(10) < np.c_[[4, 10, 7]])[..., None]
    arrays = {"states": SEEN.reshape(3, 10, 2) * real, "actions": ACTIONS.reshape(3, 10, 1) * real}
    assert outline(arrays | {"lengths": [4, 10, 7]}) == [(4, False), (10, False), (7, False)]
    assert outline(arrays | {"dones": at(3, 26).reshape(3, 10)}) == [(4, True), (10, False), (7, True)]


def test_environments_side_by_side_are_not_taken_for_episodes():
    seen = np.cumsum(RNG.normal(size=(50, 4, 2)), axis=0) + 30 * RNG.normal(size=(4, 2))
    loaded = Demonstrations.load({"obs": seen, "actions": np.zeros((50, 4)), "rewards": np.zeros((50, 4))})
    np.testing.assert_array_equal([episode.observations for episode in loaded], seen.swapaxes(0, 1))
