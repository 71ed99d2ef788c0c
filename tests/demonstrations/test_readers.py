import json
import pickle
import shutil
import sys
import zipfile
from pathlib import Path
from types import SimpleNamespace

import h5py
import minari
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from gymnasium import spaces
from minari.data_collector import EpisodeBuffer
from stable_baselines3.common.buffers import DictReplayBuffer, ReplayBuffer

from sb3_sail.common.nested import map_arrays, take
from sb3_sail.demonstrations import DemonstrationError, Demonstrations, Episode, readers

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:minari")

RNG = np.random.default_rng(0)
EPISODES = [
    Episode(RNG.random((n + 1, 11), np.float32), RNG.random((n, 2), np.float32), RNG.random(n, np.float32), terminated)
    for n, terminated in ((3, True), (1, False), (4, True), (2, False))
]
OBSERVATION_SPACE, ACTION_SPACE = spaces.Box(0, 1, (11,)), spaces.Box(0, 4, (2,))


def ends(episode, flag):
    return (np.arange(episode.n_steps) == episode.n_steps - 1) & flag


STEPS = {
    "observations": np.concatenate([e.observations[:-1] for e in EPISODES]),
    "next_observations": np.concatenate([e.observations[1:] for e in EPISODES]),
    "actions": np.concatenate([e.actions for e in EPISODES]),
    "rewards": np.concatenate([e.rewards for e in EPISODES]),
    "terminals": np.concatenate([ends(e, e.terminated) for e in EPISODES]),
    "timeouts": np.arange(10) == 3,  # The last episode has no end mark.
}


def assert_episodes(loaded, expected=EPISODES, has_last=True):
    for found, episode in zip(loaded, expected, strict=True):
        assert (found.n_steps, found.terminated) == (episode.n_steps, episode.terminated)
        observations = take(episode.observations, slice(episode.n_steps + has_last))
        map_arrays(np.testing.assert_allclose, observations, found.observations)
        np.testing.assert_allclose(found.actions, episode.actions, atol=1e-6)
        np.testing.assert_allclose(found.rewards, episode.rewards)


def d4rl_npz(folder):
    np.savez(folder / "a.npz", **{key: array.astype(np.float64) for key, array in STEPS.items()})
    return folder / "a.npz"


def d4rl_hdf5(folder):
    with h5py.File(folder / "a.hdf5", "w") as file:
        file.update({key: array for key, array in STEPS.items() if key != "timeouts"})
        file["metadata/algorithm"] = "SAC"
    return folder / "a.hdf5"


class Touch:
    """Makes a file when it is unpickled."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def imitation_npz(folder):
    np.savez(
        folder / "a.npz",
        obs=np.concatenate([e.observations for e in EPISODES]),
        acts=STEPS["actions"],
        rews=STEPS["rewards"],
        infos=np.array([Touch(folder / "unpickled")]),
        terminal=[e.terminated for e in EPISODES],
        indices=[3, 4, 8],
    )
    return folder / "a.npz"


def imitation_arrow(folder):
    folder /= "rollouts"
    folder.mkdir()
    (folder / "state.json").write_text("{}")
    (folder / "dataset_info.json").write_text("{}")
    for shard in range(2):
        table = pa.Table.from_pylist(
            [
                {
                    "obs": e.observations.tolist(),
                    "acts": e.actions.tolist(),
                    "rews": e.rewards.tolist(),
                    "infos": ["not even JSON"] * e.n_steps,
                    "terminal": e.terminated,
                }
                for e in EPISODES[2 * shard : 2 * shard + 2]
            ]
        )
        with pa.ipc.new_stream(folder / f"data-0000{shard}-of-00002.arrow", table.schema) as stream:
            stream.write_table(table)
    shutil.copy(folder / "data-00000-of-00002.arrow", folder / "cache-0123.arrow")
    return folder


def imitation_parquet(folder):
    shards = sorted(imitation_arrow(folder).glob("data-*"))
    pq.write_table(pa.concat_tables(pa.ipc.open_stream(path).read_all() for path in shards), folder / "a.parquet")
    return folder / "a.parquet"


def imitation_data_frame(folder):
    return pd.read_parquet(imitation_parquet(folder))


def minari_bare_file(folder):
    return write_minari(folder) / "data" / "main_data.hdf5"


def d3rlpy_1(folder):
    with h5py.File(folder / "a.h5", "w") as file:
        file.update({key: array for key, array in STEPS.items() if key != "timeouts"})
        file.update(episode_terminals=np.float32(STEPS["terminals"] | STEPS["timeouts"]), version="1.0")
    return folder / "a.h5"


def d3rlpy_2(folder):
    with h5py.File(folder / "a.h5", "w") as file:
        file.update(columns=["observations", "actions", "rewards", "terminated"], num_episodes=4, version="2.1")
        for index, e in enumerate(EPISODES):
            arrays = {"observations": e.observations, "actions": e.actions, "rewards": e.rewards[:, None]}
            file.update({f"{key}_{index}": array for key, array in (arrays | {"terminated": e.terminated}).items()})
    return folder / "a.h5"


def iq_learn(folder):
    arrays = {
        "states": [tuple(e.observations[:-1]) for e in EPISODES],
        "next_states": [tuple(e.observations[1:]) for e in EPISODES],
        "actions": [tuple(e.actions) for e in EPISODES],
        "rewards": [tuple(e.rewards) for e in EPISODES],
        "dones": [tuple(ends(e, e.terminated)) for e in EPISODES],
        "lengths": [e.n_steps for e in EPISODES],
    }
    np.save(folder / "a.npy", arrays)
    return arrays


def write_minari(folder, episodes=EPISODES, space=OBSERVATION_SPACE, data_format="hdf5", **arguments):
    buffers = [
        EpisodeBuffer(
            observations=e.observations,
            actions=e.actions,
            rewards=list(e.rewards),
            terminations=list(ends(e, e.terminated)),
            truncations=list(ends(e, not e.terminated)),
        )
        for e in episodes
    ]
    minari.create_dataset_from_buffers(
        "tests/a-v0", buffers, observation_space=space, action_space=ACTION_SPACE, data_format=data_format, **arguments
    )
    return folder / "minari" / "tests" / "a-v0"


def minari_arrow(folder):
    return write_minari(folder, data_format="arrow")


def minari_id(folder):
    write_minari(folder)
    return "tests/a-v0"


def minari_object(folder):
    return minari.load_dataset(minari_id(folder))


def folder_of_files(folder):
    for number, episode in zip((1, 2, 10, 11), EPISODES, strict=True):
        Demonstrations([episode]).save(folder / "files" / f"run{number}.npz")
    (folder / "files" / "README.md").write_text("Recorded on Monday")
    (folder / "files" / "._run1.npz").write_text("macOS")
    return folder / "files"


def mixed_list(folder):
    Demonstrations(EPISODES[:2]).save(folder / "a.npz")
    return [str(folder / "a.npz"), Demonstrations(EPISODES[2:3]), EPISODES[3]]


def trajectories(folder):
    return [
        SimpleNamespace(obs=e.observations, acts=e.actions, rews=e.rewards, terminal=e.terminated) for e in EPISODES
    ]


def transitions(folder):
    names = {"obs": "observations", "next_obs": "next_observations", "acts": "actions", "rews": "rewards"}
    return SimpleNamespace(dones=STEPS["terminals"], **{name: STEPS[key] for name, key in names.items()})


def dicts(folder, has_last=True):
    return [
        {
            "observations": list(e.observations[: e.n_steps + has_last]),
            "actions": e.actions,
            "rewards": e.rewards,
            "terminated": e.terminated,
        }
        for e in EPISODES
    ]


def dicts_with_flags(folder):
    return [episode | {"terminated": ends(e, e.terminated)} for episode, e in zip(dicts(folder), EPISODES, strict=True)]


def parquet(folder):
    pd.DataFrame({key: list(array) for key, array in STEPS.items()}).to_parquet(folder / "a.parquet")
    return folder / "a.parquet"


def replay_buffer(folder=None, size=20, **arguments):
    buffer = ReplayBuffer(size, OBSERVATION_SPACE, ACTION_SPACE, "cpu", **arguments)
    for before, after, action, reward, terminal, timeout in zip(*STEPS.values(), strict=True):
        buffer.add(before, after, action / 2 - 1, reward, terminal or timeout, [{"TimeLimit.truncated": timeout}])
    return buffer


def pickled_buffer(folder):
    (folder / "a.pkl").write_bytes(pickle.dumps(replay_buffer()))
    return folder / "a.pkl"


@pytest.fixture(autouse=True)
def minari_home(tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "minari"))


FILES = [d4rl_npz, d4rl_hdf5, imitation_npz, imitation_arrow, write_minari, minari_arrow, parquet, folder_of_files]
FILES += [imitation_parquet, minari_bare_file, d3rlpy_1, d3rlpy_2]
OTHERS = [minari_id, minari_object, mixed_list, trajectories, transitions, dicts, dicts_with_flags, replay_buffer]
OTHERS += [imitation_data_frame, iq_learn]


@pytest.mark.parametrize("write", FILES + OTHERS)
def test_every_layout_gives_the_same_episodes(write, tmp_path):
    assert_episodes(Demonstrations.load(write(tmp_path)))
    assert not (tmp_path / "unpickled").exists()


def test_dicts_may_lack_the_last_observation(tmp_path):
    assert_episodes(Demonstrations.load(dicts(tmp_path, has_last=False)), has_last=False)


def test_stable_baselines_episodes_are_whole(tmp_path):
    starts = np.isin(np.arange(10), [0, 3])
    actions = np.ones((10, 1), int)
    np.savez(
        tmp_path / "a.npz", obs=STEPS["observations"], actions=actions, episode_starts=starts, episode_returns=[3, 7]
    )
    assert [(e.n_steps, e.terminated) for e in Demonstrations.load(tmp_path / "a.npz")] == [(3, True), (7, True)]


def test_a_wrapped_replay_buffer_is_read_from_its_oldest_step():
    assert_episodes(Demonstrations.load(replay_buffer(size=7)), EPISODES[1:])


def test_a_memory_saving_replay_buffer_drops_the_overwritten_step():
    buffer = replay_buffer(size=7, optimize_memory_usage=True, handle_timeout_termination=False)
    assert_episodes(Demonstrations.load(buffer), EPISODES[2:], has_last=False)


def test_a_replay_buffer_keeps_environments_and_resets_apart():
    buffer = DictReplayBuffer(20, spaces.Dict(cell=spaces.Discrete(99)), spaces.Discrete(2), "cpu", n_envs=2)
    for cells in np.array([[0, 10], [1, 11], [2, 50]]):
        buffer.add({"cell": cells}, {"cell": cells + 1}, np.ones(2), np.zeros(2), np.zeros(2), [{}, {}])
    cells = [episode.observations["cell"].ravel().tolist() for episode in Demonstrations.load(buffer)]
    assert cells == [[0, 1, 2, 3], [10, 11, 12], [50, 51]]


@pytest.mark.parametrize("data_format", ["hdf5", "arrow"])
def test_minari_images_are_read_only_if_exact(data_format, tmp_path):
    space = spaces.Dict(camera=spaces.Box(0, 255, (32, 32, 3), np.uint8), joints=OBSERVATION_SPACE)
    camera = np.ones((4, 32, 32, 3), np.uint8) * np.arange(0, 200, 50, dtype=np.uint8)[:, None, None, None]
    episodes = [Episode({"camera": camera, "joints": e.observations}, e.actions, e.rewards) for e in EPISODES[:1]]
    path = write_minari(tmp_path, episodes, space, data_format)
    with pytest.raises(DemonstrationError, match=r"JPEG.*jpeg_encoding=False"):
        Demonstrations.load(path)
    assert list(Demonstrations.load(path, observation_keys=["joints"])[0].observations) == ["joints"]
    assert_episodes(Demonstrations.load(list(minari.load_dataset("tests/a-v0").iterate_episodes())), episodes)
    shutil.rmtree(path)
    exact = write_minari(tmp_path, episodes, space, data_format, jpeg_encoding=False)
    assert_episodes(Demonstrations.load(exact), episodes)


def test_minari_episodes_longer_than_an_arrow_batch(tmp_path):
    long = Episode(RNG.random((33001, 11), np.float32), RNG.random((33000, 2), np.float32), np.ones(33000), True)
    episodes = [long, EPISODES[0]]
    assert_episodes(Demonstrations.load(write_minari(tmp_path, episodes, data_format="arrow")), episodes)


def filled(space, actions):
    buffer = ReplayBuffer(50, spaces.Box(0, 99), space, "cpu")
    for step, action in enumerate(actions):
        buffer.add(step, step + 1, np.array([action]), 0, 0, [{}])
    return buffer


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("low", "high", "stored"),
    [([-1e8], [1e8], [0.5]), ([-3e38], [3e38], [0.5]), ([0], [1e8], [5]), ([-1e8, -2], [1e8, 2], [5, 0.5])],
)
def test_a_replay_buffer_with_practically_unbounded_actions_is_refused(low, high, stored):
    with pytest.raises(DemonstrationError, match=r"action space Box\(.*10,000,000 apart.*Demonstrations\.record"):
        Demonstrations.load(filled(spaces.Box(np.float32(low), np.float32(high)), np.array([stored] * 3)))


def test_a_replay_buffer_of_unscaled_actions():
    actions = np.linspace(-2, 2, 40)
    for bound in (2, 1e8, np.inf):
        loaded = Demonstrations.load(filled(spaces.Box(-bound, bound), actions))
        np.testing.assert_allclose(loaded[0].actions[:, 0], actions, rtol=1e-6)
    with pytest.raises(DemonstrationError, match="never have been scaled"):
        Demonstrations.load(filled(spaces.Box(-0.5, 0.5), actions / 5))


def test_a_readers_own_failure_is_not_called_damage_and_refusals_are_short(tmp_path, monkeypatch):
    with pytest.raises(DemonstrationError, match=r"key0.*from_arrays") as caught:
        Demonstrations.load({f"key{number}": [0] for number in range(2000)})
    assert len(str(caught.value)) < 700
    monkeypatch.setattr(readers.hdf5, "split", lambda *_: [][0])
    with pytest.raises(DemonstrationError, match=r"reader failed on it \(IndexError"):
        Demonstrations.load(d4rl_hdf5(tmp_path))


def test_a_nested_dict_is_refused_until_it_is_flattened(tmp_path):
    space = spaces.Dict([("z", spaces.Box(0, 1, (2, 2))), ("goal", spaces.Dict(cell=spaces.Discrete(3)))])
    space.seed(0)
    seen = [space.sample() for _ in range(4)]
    path = write_minari(tmp_path, [Episode(seen, EPISODES[0].actions, EPISODES[0].rewards)], space)
    with pytest.raises(DemonstrationError, match=r"nested Dict.*flatten=space"):
        Demonstrations.load(path)
    (episode,) = Demonstrations.load(path, flatten=space)
    np.testing.assert_array_equal(episode.observations, [spaces.flatten(space, row) for row in seen])
    with pytest.raises(DemonstrationError, match="but not 'other'"):
        Demonstrations.load(path, flatten=spaces.Dict(other=spaces.Discrete(2)))


def test_dict_observations_in_hdf5_and_npz(tmp_path):
    arrays = {"observations/a": np.zeros((3, 2)), "observations/b": np.arange(3)}
    np.savez(tmp_path / "a.npz", **arrays)
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.update(arrays)
    assert [episode.observations["b"].tolist() for episode in Demonstrations.load(tmp_path)] == [[0, 1, 2]] * 2


def test_minari_makes_no_environment_unless_trusted(tmp_path):
    path = write_minari(tmp_path) / "data" / "metadata.json"
    metadata = json.loads(path.read_text())
    del metadata["action_space"]
    path.write_text(json.dumps(metadata))
    with pytest.raises(DemonstrationError, match=r"env_spec.*trusted=True"):
        Demonstrations.load(path.parent)


def test_nothing_is_unpickled_unless_trusted(tmp_path):
    (tmp_path / "a.pkl").write_bytes(pickle.dumps(Touch(tmp_path / "unpickled")))
    np.savez(tmp_path / "a.npz", observations=np.array([Touch(tmp_path / "unpickled")]))
    np.save(tmp_path / "a.npy", {"observations": Touch(tmp_path / "unpickled")})
    for name in ("a.pkl", "a.npz", "a.npy"):
        with pytest.raises(DemonstrationError, match=f"{name}: .*pickle.*trusted=True"):
            Demonstrations.load(tmp_path / name)
    assert not (tmp_path / "unpickled").exists()


def test_trusted_pickles_are_read(tmp_path):
    assert_episodes(Demonstrations.load(pickled_buffer(tmp_path), trusted=True))
    iq_learn(tmp_path)
    assert_episodes(Demonstrations.load(tmp_path / "a.npy", trusted=True))
    ragged = {
        key: np.array([getattr(e, key) for e in EPISODES], object) for key in ("observations", "actions", "rewards")
    }
    np.savez(tmp_path / "a.npz", terminated=[e.terminated for e in EPISODES], **ragged)
    assert_episodes(Demonstrations.load(tmp_path / "a.npz", trusted=True))


@pytest.mark.parametrize("write", [*FILES, pickled_buffer])
def test_the_size_limit_holds_for_every_format(write, tmp_path):
    with pytest.raises(DemonstrationError, match=r"past the limit of 500.*max_bytes"):
        Demonstrations.load(write(tmp_path), trusted=True, max_bytes=500)


def test_a_declared_terabyte_is_refused_before_it_is_unpacked(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("observations", (10**12,), np.uint8, chunks=(1024,))
    with zipfile.ZipFile(tmp_path / "a.npz", "w") as file, file.open("observations.npy", "w") as member:
        np.lib.format.write_array_header_1_0(member, {"shape": (10**12,), "fortran_order": False, "descr": "|u1"})
    for name in ("a.h5", "a.npz"):
        with pytest.raises(DemonstrationError, match="1,000,000,000,000 bytes"):
            Demonstrations.load(tmp_path / name)


@pytest.mark.parametrize("write", [*FILES, pickled_buffer])
def test_a_file_that_is_cut_short_is_refused(write, tmp_path):
    source = write(tmp_path)
    files = [source] if source.is_file() else [path for path in source.rglob("*.*") if path.suffix != ".json"]
    for path in files:
        path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    with pytest.raises(DemonstrationError, match="damaged or incomplete"):
        Demonstrations.load(source, trusted=True)


@pytest.mark.parametrize(
    ("write", "module"),
    [(d4rl_hdf5, "h5py"), (imitation_arrow, "pyarrow"), (write_minari, "minari"), (parquet, "pandas")],
)
def test_a_missing_library_gives_the_install_command(write, module, tmp_path, monkeypatch):
    source = write(tmp_path)
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(DemonstrationError, match=f'pip install "?{module}'):
        Demonstrations.load(source)


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        (STEPS | {"actions": STEPS["actions"][:8]}, "8 actions"),
        (STEPS | {"rewards": np.where(np.arange(10) == 6, np.nan, 0)}, "NaN in the rewards, at step 2 of episode 2"),
        (take(STEPS, slice(0)), "no steps"),
        ({"x": [1], "y": [2]}, r"\['x', 'y'\].*expected 'observations'"),
    ],
)
def test_a_refusal_names_the_one_bad_file(arrays, message, tmp_path):
    d4rl_npz(tmp_path)
    np.savez(tmp_path / "bad.npz", **arrays)
    with pytest.raises(DemonstrationError, match=rf"bad\.npz: .*{message}"):
        Demonstrations.load(tmp_path)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.npz", b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        ("a.npz", b"", "empty"),
        ("a.xlsx", b"PK", r"\.xlsx.*\.csv"),
        ("a.pkl", b"cno_such_module\nTrajectory\n.", "needs the module no_such_module"),
    ],
)
def test_files_that_are_not_the_data(name, content, message, tmp_path):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(DemonstrationError, match=message):
        Demonstrations.load(tmp_path / name, trusted=True)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("missing.npz", "missing.npz: there is no such file"),
        ("tests/missing-v0", "minari download tests/missing-v0"),
        ("bundled:missing", "no such demonstration"),
        (".", "holds no demonstrations"),
        ("", "path is empty"),
        ([], "no steps"),
        (None, "NoneType"),
        (np.zeros((3, 2)), "from_arrays"),
    ],
)
def test_sources_that_hold_nothing(source, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(DemonstrationError, match=message):
        Demonstrations.load(source)


def test_files_of_two_environments_are_both_named(tmp_path):
    d4rl_npz(tmp_path)
    np.savez(tmp_path / "b.npz", observations=np.zeros((2, 3)), actions=np.zeros((2, 2)))
    with pytest.raises(DemonstrationError, match=r"a\.npz has .*\(11,\).*b\.npz has .*\(3,\)"):
        Demonstrations.load(tmp_path)


def test_actions_under_an_unknown_key_are_not_dropped_silently():
    with pytest.warns(UserWarning, match="torques"):
        assert not Demonstrations.load({"observations": np.zeros((3, 2)), "torques": np.zeros(3)}).has_actions


def test_bundled_names_resolve_inside_the_package(tmp_path, monkeypatch):
    Demonstrations(EPISODES).save(tmp_path / "toy.npz")
    monkeypatch.setattr(readers, "_BUNDLED", tmp_path)
    assert_episodes(Demonstrations.load("bundled:toy"))
