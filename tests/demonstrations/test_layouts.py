"""The same episodes in the layouts that other programs write."""

import zipfile
from collections import deque, namedtuple
from itertools import count

import gymnasium as gym
import h5py
import numpy as np
import pandas as pd
import pytest
import torch as th

from sb3_sail.demonstrations import DemonstrationError, Demonstrations, Episode
from sb3_sail.demonstrations.episode import by_key

pytestmark = pytest.mark.filterwarnings("error")


def play(env_id, lengths):
    """Random play, in which every other episode counts as terminated."""
    env, episodes = gym.make(env_id), []
    env.action_space.seed(0)
    for seed, length in enumerate(lengths):
        first, actions = env.reset(seed=seed)[0], [env.action_space.sample() for _ in range(length)]
        seen, rewards, *_ = zip(*map(env.step, actions), strict=True)
        episodes.append(Episode(np.array([first, *seen]), np.array(actions), np.array(rewards), seed % 2 == 0))
    return episodes


@pytest.fixture(params=["Pendulum-v1", "Acrobot-v1"])
def env_id(request):
    return request.param


@pytest.fixture
def episodes(env_id):
    return play(env_id, [20, 24, 21, 22])


def assert_steps(loaded, episodes, endings=True):
    for found, episode in zip(loaded, episodes, strict=True):
        np.testing.assert_array_equal(found.observations[: found.n_steps], episode.observations[:-1])
        np.testing.assert_array_equal(found.actions, episode.actions)
        assert found.terminated == (episode.terminated and endings)


def last(episode, n_rows=None):
    return np.arange(n_rows or episode.n_steps)[::-1] == 0


def joined(parts):
    return {key: np.concatenate(values) for key, values in by_key(parts).items()}


def with_reset_row(episode, dummy=0):
    def late(rows):
        return np.concatenate([rows[:1] * 0 + dummy, rows])

    return {"observation": episode.observations, "action": late(episode.actions), "reward": late(episode.rewards)}


@pytest.mark.parametrize("shift", [0, 1])
@pytest.mark.parametrize("form", ["Dreamer", "DrQ", "bare", "NaN", "one table"])
def test_a_row_for_the_reset_moves_the_actions(episodes, form, shift):
    parts = []
    for number, episode in enumerate(episodes):
        part, ends = with_reset_row(episode, np.nan if form == "NaN" else 0), last(episode, episode.n_steps + 1)
        terminal = ends & episode.terminated
        part |= {
            "Dreamer": {"is_first": ends[::-1], "is_last": ends, "is_terminal": terminal},
            "DrQ": {"discount": 1.0 - terminal[:, None]},
            "one table": {"episode": ends * 0 + number, "done": terminal},
        }.get(form, {"done": terminal})
        parts.append(part)
    loaded = Demonstrations.load(joined(parts) if form == "one table" else parts, shift=shift)
    assert_steps(loaded, episodes)
    np.testing.assert_array_equal(loaded[0].rewards, episodes[0].rewards)
    assert "episodes 0 to 3: the first row holds the reset" in loaded.inferred[0]


def test_zero_first_actions_alone_give_a_warning_and_a_start_from_rest_none():
    episodes = play("Pendulum-v1", [20, 24])
    parts = [with_reset_row(episode) | {"reward": None} for episode in episodes]
    with pytest.warns(UserWarning, match="shift=1"):
        assert Demonstrations.load(parts)[0].n_steps == 21
    assert_steps(Demonstrations.load(parts, shift=1), episodes, endings=False)
    mixed = [parts[0], with_reset_row(episodes[1])]
    with pytest.warns(UserWarning, match="1 of the 2 episodes.*shift=1"):
        Demonstrations.load(mixed)
    assert_steps(Demonstrations.load(mixed, shift=1), episodes, endings=False)
    ramp = np.arange(20) / 10
    assert Demonstrations.load({"obs": ramp, "actions": ramp, "rewards": ramp**2}).n_steps == 20


@pytest.mark.parametrize("shape", [(30, 40), (40, 30), (25, 25), (60, 3), (12, 100)])
@pytest.mark.parametrize("has_last", [False, True])
def test_either_axis_may_count_the_steps(env_id, shape, has_last):
    episodes = play(env_id, [shape[0]] * shape[1])
    arrays = {
        "obs": np.array([episode.observations[: shape[0] + has_last] for episode in episodes]),
        "actions": np.array([episode.actions for episode in episodes]),
        "rewards": np.array([episode.rewards for episode in episodes]),
    }
    assert_steps(Demonstrations.load(arrays), episodes, endings=False)
    loaded = Demonstrations.load({key: array.swapaxes(0, 1) for key, array in arrays.items()})
    assert_steps(loaded, episodes, endings=False)
    assert "axes were read as (steps, episodes" in loaded.inferred[0]


def test_speeds_that_swing_do_not_hide_which_axis_is_time():
    def balanced(seed):
        seen = [env.reset(seed=seed)[0]]
        for _ in range(15):
            seen.append(env.step(int(seen[-1][2] + 0.5 * seen[-1][3] > 0))[0])
        return seen

    env = gym.make("CartPole-v1")
    seen = np.array([balanced(seed) for seed in range(20)])
    for axes in (seen, seen.swapaxes(0, 1)):
        loaded = Demonstrations.load({"obs": axes, "actions": np.ones(axes.shape[:2])})
        np.testing.assert_array_equal([episode.observations for episode in loaded], seen)


def test_each_environment_of_a_rollout_is_split_at_its_flags(episodes):
    parts = [{"obs": e.observations[:-1], "actions": e.actions, "dones": last(e)} for e in episodes]
    orders = [[0, 1, 2, 3], [3, 2, 1, 0], [1, 3, 0, 2]]
    columns = by_key([joined([parts[index] for index in order]) for order in orders])
    loaded = Demonstrations.load({key: np.stack(values, axis=1) for key, values in columns.items()})
    assert [episode.n_steps for episode in loaded] == [episodes[index].n_steps for index in np.ravel(orders)]


@pytest.mark.parametrize("time_major", [False, True])
@pytest.mark.parametrize(
    ("name", "fill", "left"),
    [(None, 0, False), (None, np.nan, False), ("mask", 7, False), ("is_pad", 7, False), ("attention_mask", 0, True)],
)
def test_padding_is_dropped(episodes, name, fill, left, time_major):
    def padded(rows, fill):
        widths = [(30 - len(rows), 0) if left else (0, 30 - len(rows))] + [(0, 0)] * (rows.ndim - 1)
        return np.pad(rows.astype(float), widths, constant_values=fill)

    parts = [{"obs": padded(e.observations[:-1], fill), "actions": padded(e.actions, fill)} for e in episodes]
    if name is None:  # Or else four discrete actions side by side could be the parts of one.
        parts = [part | {"rewards": padded(e.rewards, fill)} for part, e in zip(parts, episodes, strict=True)]
    for part, episode in zip(parts, episodes if name else (), strict=False):
        part[name] = padded(np.ones(episode.n_steps), 0) == (name != "is_pad")
    loaded = Demonstrations.load({key: np.stack(rows, axis=int(time_major)) for key, rows in by_key(parts).items()})
    assert_steps(loaded, episodes, endings=False)
    assert "episodes 0 to 3: rows of padding were dropped" in loaded.inferred[-1]


def stacked(arrays, n_rows, mode):
    return np.array([np.pad(rows, [(0, n_rows - len(rows))] + [(0, 0)] * (rows.ndim - 1), mode) for rows in arrays])


@pytest.mark.parametrize("has_last", [False, True])
@pytest.mark.parametrize(("name", "mode"), [("pad_mask", "constant"), ("pad_mask", "edge"), ("dones", "edge")])
def test_padding_shows_in_a_mask_of_either_sense_or_a_flag_that_stays_on(episodes, name, mode, has_last):
    arrays = {"obs": stacked([e.observations[: e.n_steps + has_last] for e in episodes], 24 + has_last, mode)}
    arrays["actions"] = stacked([e.actions for e in episodes], 24, mode)
    left = np.array([e.n_steps - np.arange(24) for e in episodes])
    for marks in [left <= 1] if name == "dones" else [left > 0, left <= 0]:
        assert [episode.n_steps for episode in Demonstrations.load(arrays | {name: marks})] == [20, 24, 21, 22]


def test_repeated_rows_that_nothing_marks_give_a_warning(episodes):
    seen, actions = zip(*((e.observations[:-1], e.actions) for e in episodes), strict=True)
    with pytest.warns(UserWarning, match="If they are padding, add the key 'lengths'"):
        Demonstrations.load({"obs": stacked(seen, 24, "edge"), "actions": stacked(actions, 24, "edge")})


def test_episodes_that_end_early_without_a_mark_give_a_warning():
    env, seen = gym.make("MountainCar-v0"), []
    for seed in range(3):
        observation, done = env.reset(seed=seed)[0], False
        while not done:
            seen.append(observation)
            observation, _, done, *_ = env.step(2 * int(observation[1] >= 0))
    first = next(step for step in count(1) if seen[step][1] == 0)
    arrays = {"expert_observations": np.array(seen), "expert_actions": np.ones(len(seen))}
    with pytest.warns(UserWarning, match=f"after step {first - 1} .* no end is marked"):
        Demonstrations.load(arrays).split_at(200)
    assert len(Demonstrations.load({key: rows[: first + 50] for key, rows in arrays.items()}).split_at(first)) == 2


def steps_of(episode):
    names = ("state", "action", "reward", "next_state", "done")
    seen, done = episode.observations, last(episode) & episode.terminated
    rows = zip(seen, episode.actions, episode.rewards, seen[1:], done, strict=False)
    return [dict(zip(names, row, strict=True)) for row in rows]


Step = namedtuple("Step", "state action reward next_state done")
NESTINGS = {
    "steps": lambda lists: sum(lists, []),  # noqa: RUF017
    "episodes of steps": lambda lists: lists,
    "named tuples": lambda lists: deque(Step(**step) for steps in lists for step in steps),
    "numbered episodes": lambda lists: {f"run{n}": by_key(steps) for n, steps in zip(count(8), lists)},
    "a wrapper": lambda lists: {"task": "swing", "episodes": [{"steps": steps} for steps in lists]},
    "no scalars": lambda lists: [{k: np.ravel(step[k]) for k in step if k != "reward"} for s in lists for step in s],
    "batches of one": lambda lists: [{k: [step[k]] for k in step} | {"masks": [1.0]} for s in lists for step in s],
    "plain lists": lambda lists: [{k: np.array(step[k]).tolist() for k in step} for s in lists for step in s],
}


@pytest.mark.parametrize("nesting", NESTINGS)
def test_lists_and_dicts_nest_in_any_way(episodes, nesting):
    loaded = Demonstrations.load(NESTINGS[nesting]([steps_of(episode) for episode in episodes]))
    for found, episode in zip(loaded, episodes, strict=True):
        np.testing.assert_array_equal(found.observations.squeeze(), episode.observations)
        np.testing.assert_array_equal(found.actions.ravel(), episode.actions.ravel())
        assert found.terminated == episode.terminated


def test_a_list_of_a_vector_environments_steps(env_id):
    episodes = play(env_id, [30] * 4)
    batches = [by_key(steps) for steps in zip(*map(steps_of, episodes), strict=True)]
    assert_steps(Demonstrations.load(batches), episodes)


@pytest.mark.parametrize("beside", [{"stats": {"obs": np.ones(2)}}, {"meta": {"episode_ends": [2, 5]}}])
def test_what_lies_beside_nested_data_is_not_passed_over(beside):
    with pytest.raises(DemonstrationError, match="found the keys"):
        Demonstrations.load({"data": {"obs": np.ones((5, 2))}} | beside)


def test_expert_keys(episodes):
    episode = episodes[1]
    assert_steps(
        Demonstrations.load({"expert_obs": episode.observations, "expert_actions": episode.actions}), [episode]
    )


def test_next_observations_from_a_reused_array_are_refused(episodes):
    arrays = joined([by_key(steps_of(episode)) for episode in episodes])
    both = {"state": {"a": arrays["state"], "b": arrays["state"]}}
    both["next_state"] = {"a": arrays["next_state"], "b": arrays["state"]}
    for changed in ({"next_state": arrays["state"]}, both):
        with pytest.raises(DemonstrationError, match=r"next_observations equal .* reused its array"):
            Demonstrations.load(arrays | changed)


def test_a_group_of_actions_is_refused_with_its_parts(tmp_path):
    arrays = {"obs": np.ones((5, 2)), "action/arm": np.ones((5, 3)), "action/grip": np.ones(5)}
    np.savez(tmp_path / "a.npz", **arrays)
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.update(arrays)
    for name in ("a.npz", "a.h5"):
        with pytest.raises(DemonstrationError, match=r"group with the parts \['arm', 'grip'\]"):
            Demonstrations.load(tmp_path / name)


@pytest.mark.parametrize("zipped", [False, True])
def test_torch_files_are_refused_with_lines_that_work(episodes, zipped, tmp_path):
    data = [{"obs": th.tensor(e.observations), "actions": th.tensor(e.actions)} for e in episodes]
    th.save(data, tmp_path / "a.pt", _use_new_zipfile_serialization=zipped)
    with pytest.raises(DemonstrationError, match=r"torch\.load"):
        Demonstrations.load(tmp_path / "a.pt", trusted=True)
    assert_steps(Demonstrations.load(th.load(tmp_path / "a.pt")), episodes, endings=False)


@pytest.mark.parametrize("name", [".zgroup", "zarr.json"])
def test_zarr_is_refused_by_name(name, tmp_path):
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as file:
        file.writestr(name, "{}")
        file.extractall(tmp_path / "store")
    for source in ("a.zip", "store"):
        with pytest.raises(DemonstrationError, match=r"is a Zarr store.*zarr\.open"):
            Demonstrations.load(tmp_path / source)


STEP = np.arange(60) % 20


@pytest.mark.parametrize("kind", [dict, pd.DataFrame])
@pytest.mark.parametrize(
    ("marks", "terminated"),
    [
        ({"success": STEP == 19}, [1, 1, 1]),
        ({"is_success": np.isin(STEP, [8, 11, 12, 17, 18, 19])}, [1, 1, 1]),
        ({"success": np.isin(np.arange(60), [5, 39]), "episode": np.arange(60) // 20}, [0, 1, 0]),
        ({"success": STEP > 15, "truncated": STEP == 19}, [0, 0, 0]),
        ({"success": STEP > 15, "terminated": STEP < 0, "step": STEP}, [0, 0, 0]),
    ],
)
def test_a_success_is_an_ending_unless_flags_say_otherwise(kind, marks, terminated):
    loaded = Demonstrations.load(kind({"obs": STEP / 10, "action": STEP + 0.5} | marks))
    assert [(episode.n_steps, episode.terminated) for episode in loaded] == [(20, flag) for flag in terminated]


@pytest.mark.parametrize("marks", [{"episode_ends": [20, 40, 60]}, {"step": STEP}])
@pytest.mark.parametrize(("success", "terminated"), [([1, 0, 1], [1, 0, 1]), ([0.5, 1], [0, 0, 0]), ("yes", [0, 0, 0])])
def test_success_may_be_given_for_each_episode(marks, success, terminated):
    loaded = Demonstrations.load({"obs": STEP / 10, "success": success} | marks)
    assert [episode.terminated for episode in loaded] == terminated


@pytest.mark.parametrize(
    ("marks", "sentence"),
    [
        ({"step": STEP}, "episodes 0 to 1: no end is marked, so it ends where the steps are counted anew"),
        ({"next_obs": STEP + 1, "done": np.arange(60) == 19}, "episode 1: no end is marked, so it ends where next_obs"),
        ({"done": STEP > 16}, "episodes 0 to 2: an end flag is on before the last step"),
        (
            {"done": STEP == 19, "action": np.where(STEP == 19, np.nan, 1)},
            "episodes 0 to 2: the last row has no action",
        ),
        ({"done": STEP == 18, "reward": STEP < 19}, "episodes 0 to 2: the row after the end flag is an autoreset"),
        ({"done": STEP == 19, "step": STEP}, None),
    ],
)
def test_what_was_not_marked_is_listed(marks, sentence, tmp_path):
    np.savez(tmp_path / "a.npz", obs=STEP, **marks)
    inferred = Demonstrations.load(tmp_path / "a.npz").inferred
    assert [f"a.npz, {sentence}" in one for one in inferred] == ([True] if sentence else [])
