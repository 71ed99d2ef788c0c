import dataclasses
import subprocess
import sys

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import given, settings
from hypothesis import strategies as st
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize

from sb3_sail.common.nested import map_arrays
from sb3_sail.demonstrations import DemonstrationError, Demonstrations, Episode

ROWS = np.arange(12.0).reshape(6, 2)


def outline(demonstrations):
    return [(episode.n_steps, len(episode.observations), episode.terminated) for episode in demonstrations]


def test_importing_loads_neither_torch_nor_a_format_library():
    heavy = "{'torch', 'stable_baselines3', 'pandas', 'h5py', 'minari', 'pyarrow'}"
    code = f"import sys, sb3_sail.demonstrations; print({heavy} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ({}, [(6, 6, False)]),
        ({"actions": np.zeros(5)}, [(5, 6, False)]),
        ({"actions": np.zeros(5), "terminals": [0, 0, 0, 0, 1]}, [(5, 6, True)]),
        ({"terminals": [1, 0, 0, 0, 0, 0], "timeouts": ROWS[:, :1] == 4}, [(1, 1, True), (2, 2, False), (3, 3, False)]),
        ({"episode_starts": [1, 0, 0, 0, 1, 0]}, [(4, 4, False), (2, 2, False)]),
        ({"next_observations": ROWS + 2, "terminals": [0, 1, 0, 0, 0, 1]}, [(2, 3, True), (4, 5, True)]),
        ({"next_observations": ROWS + np.c_[[2, 2, 9, 2, 2, 2]]}, [(3, 4, False), (3, 4, False)]),
    ],
)
def test_from_arrays_finds_the_episodes(arguments, expected):
    assert outline(Demonstrations.from_arrays(ROWS, **arguments)) == expected


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"actions": np.zeros(4)}, "6 observations against 4 actions"),
        ({"actions": np.zeros(5), "terminals": [0, 1, 0, 0, 1]}, "6 observations against 5 actions"),
        ({"actions": np.zeros(6), "terminals": [0, 1]}, "6 observations against 2 terminals"),
        ({"terminals": [0, 0, 2, 0, 0, 0]}, "hold 2 in row 2"),
        ({"rewards": ROWS}, "one value per step"),
        ({"actions": list("abcdef")}, "not real numbers"),
        ({"actions": [[0], [0, 1]]}, "differ in shape"),
        ({"actions": 3}, "a single int"),
        ({"actions": [0, 0, 0, 0, np.inf, 0], "timeouts": [1, 0, 0, 0, 0, 0]}, "infinity .* step 3 of episode 1"),
        ({"next_observations": ROWS[1:]}, r"\(6, 2\).*\(5, 2\)"),
        ({"observations": ROWS[:0]}, "no steps"),
        ({"observations": {"a": ROWS, "b": ROWS[1:]}}, r"5 observations\['b'\]"),
        ({"observations": {"a": {"b": ROWS}}}, "nested Dict.*FlattenObservation"),
    ],
)
def test_from_arrays_refuses(arguments, message):
    with pytest.raises(DemonstrationError, match=message):
        Demonstrations.from_arrays(**{"observations": ROWS, **arguments})


@pytest.mark.parametrize(
    ("other", "message"),
    [
        (Episode(ROWS), "episode 0 has actions and episode 1 has none"),
        (Episode(ROWS[:, :1], np.zeros(6)), r"\(2,\).*\(1,\)"),
        (Episode(ROWS, np.zeros(6), np.zeros(5)), "6 steps against 5 rewards"),
        (Episode(ROWS, np.zeros(3)), "episode 1 has 6 observations against 3 actions"),
        (Episode(ROWS[:1], np.zeros(0)), "no steps in episode 1"),
    ],
)
def test_episodes_must_agree(other, message):
    with pytest.raises(DemonstrationError, match=message):
        Demonstrations([Episode(ROWS, np.zeros(6)), other])


def test_it_is_a_read_only_sequence():
    rows = ROWS.copy()
    demonstrations = Demonstrations.from_arrays(rows, np.arange(6), timeouts=[1, 0, 1, 0, 0, 1])
    assert Demonstrations.load(demonstrations) is demonstrations
    assert (len(demonstrations), demonstrations.n_steps, demonstrations[1:].n_steps) == (3, 6, 5)
    assert demonstrations[-1].actions.tolist() == [3, 4, 5]
    with pytest.raises(DemonstrationError, match="none of the 3 episodes"):
        demonstrations[3:]
    with pytest.raises(dataclasses.FrozenInstanceError):
        demonstrations[0].terminated = True
    with pytest.raises(ValueError, match="read-only"):
        demonstrations[0].observations[0] = 1
    assert rows.flags.writeable


shapes = st.lists(st.integers(1, 3), max_size=3).map(tuple)
plain_spaces = st.one_of(
    st.builds(spaces.Box, st.just(0), st.just(255), shapes, st.sampled_from([np.float32, np.float64, np.uint8])),
    st.builds(spaces.Discrete, st.integers(1, 9), start=st.integers(-2, 2)),
    st.builds(spaces.MultiDiscrete, st.lists(st.integers(1, 5), min_size=1, max_size=3)),
    st.builds(spaces.MultiBinary, st.integers(1, 4)),
)
keys = st.text("ab/. é_0", min_size=1, max_size=4)
observation_spaces = plain_spaces | st.dictionaries(keys, plain_spaces, min_size=1, max_size=3).map(spaces.Dict)
outlines = st.lists(st.tuples(st.integers(1, 4), st.booleans(), st.booleans(), st.booleans()), min_size=1, max_size=4)


def sample(space, n_rows):
    space.seed(n_rows)
    return map_arrays(lambda *rows: np.stack(rows), *(space.sample() for _ in range(n_rows)))


@settings(derandomize=True, deadline=None, max_examples=60, database=None)
@given(observation_spaces, st.none() | plain_spaces, outlines)
def test_save_round_trips_every_space(tmp_path_factory, observation_space, action_space, outline):
    episodes = [
        Episode(
            sample(observation_space, n_steps + has_last),
            None if action_space is None else sample(action_space, n_steps),
            np.arange(n_steps) + index / 8 if has_rewards else None,
            terminated,
            n_steps,
        )
        for index, (n_steps, has_last, has_rewards, terminated) in enumerate(outline)
    ]
    path = tmp_path_factory.getbasetemp() / "new folder" / "no suffix"
    Demonstrations(episodes).save(path)
    for loaded, episode in zip(Demonstrations.load(path), episodes, strict=True):
        map_arrays(lambda a, b: np.testing.assert_array_equal(a, b, strict=True), vars(episode), vars(loaded))


def test_a_failed_save_leaves_the_old_file(tmp_path, monkeypatch):
    def fill_the_disk(file, **arrays):
        file.write(b"PK")
        raise OSError("No space left on device")

    Demonstrations.from_arrays(ROWS).save(tmp_path / "a.npz")
    monkeypatch.setattr(np, "savez_compressed", fill_the_disk)
    with pytest.raises(OSError, match="No space"):
        Demonstrations.from_arrays(ROWS[:2]).save(tmp_path / "a.npz")
    assert [path.name for path in tmp_path.iterdir()] == ["a.npz"]
    assert Demonstrations.load(tmp_path / "a.npz").n_steps == 6


def test_two_saves_to_one_path_may_overlap(tmp_path, monkeypatch):
    def save_another_first(file, **arrays):
        monkeypatch.undo()
        Demonstrations.from_arrays(ROWS[:2]).save(tmp_path / "a.npz")
        np.savez_compressed(file, **arrays)

    monkeypatch.setattr(np, "savez_compressed", save_another_first)
    Demonstrations.from_arrays(ROWS).save(tmp_path / "a.npz")
    assert Demonstrations.load(tmp_path / "a.npz").n_steps == 6


def test_a_newer_format_is_refused(tmp_path):
    np.savez(tmp_path / "a.npz", sb3_sail_format=2)
    with pytest.raises(DemonstrationError, match=r"version 2.*Upgrade"):
        Demonstrations.load(tmp_path / "a.npz")


def test_a_recording_replays_in_the_environment():
    first, second = Demonstrations.record(lambda observation: observation[2] > 0, "CartPole-v1", 2, seed=3)
    env = gym.make("CartPole-v1")
    for episode, seed in ((first, 3), (second, None)):
        seen = [env.reset(seed=seed)[0], *(env.step(action)[0] for action in episode.actions)]
        np.testing.assert_array_equal(episode.observations, seen)
        np.testing.assert_array_equal(episode.actions, episode.observations[:-1, 2] > 0)
        assert episode.terminated


def test_recording_a_model_leaves_its_normalizer_as_it_was():
    inner = make_vec_env("Pendulum-v1", 2, env_kwargs={"max_episode_steps": 5})
    env = VecNormalize(inner)
    env.obs_rms.mean += 0.5
    model = PPO("MlpPolicy", env, seed=0, device="cpu")
    demonstrations = Demonstrations.record(model, env, 3, seed=0)
    assert outline(demonstrations) == [(5, 6, False)] * 3
    assert env.training and env.venv is inner and (env.obs_rms.mean == 0.5).all()
    for episode in demonstrations:
        actions, _ = model.predict(env.normalize_obs(episode.observations[:-1]), deterministic=True)
        np.testing.assert_allclose(episode.actions, actions, atol=1e-6)


def test_record_refuses_bad_arguments():
    with pytest.raises(ValueError, match="n_episodes"):
        Demonstrations.record(lambda observation: 0, "CartPole-v1", 0)
    with pytest.raises(TypeError, match="predict"):
        Demonstrations.record("model.zip", "CartPole-v1", 1)
