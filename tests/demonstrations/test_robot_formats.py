import io
import json

import av
import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from gymnasium import spaces
from PIL import Image
from stable_baselines3.common.vec_env import DummyVecEnv

from sb3_sail.demonstrations import DemonstrationError, Demonstrations
from sb3_sail.demonstrations.fitting import FittedDemonstrations
from tests.demonstrations.test_fitting import Noise


def shown(demonstrations, space):
    fitted = FittedDemonstrations(demonstrations, DummyVecEnv([lambda: Noise(space, spaces.Box(0, 99, (1,)))]))
    return fitted.observations(np.arange(fitted.n_steps))


@pytest.fixture
def robomimic(tmp_path):
    with h5py.File(tmp_path / "a.hdf5", "w") as file:
        for number in range(12):
            rows = np.arange(number + 4.0)[:, None]
            demo = file.create_group(f"data/demo_{number}")
            demo.update(actions=rows[1:], states=-rows[1:], dones=np.arange(number + 3) != 1)
            for name, seen in (("obs", rows[:-1]), ("next_obs", rows[1:])):
                demo.update({f"{name}/joints": seen, f"{name}/object": 2 * seen})
                demo.create_dataset(f"{name}/camera", (len(seen), 32, 32, 3), np.uint8)
        file["mask/valid"] = np.array(["demo_10", "demo_2"], "S")
    return tmp_path / "a.hdf5"


def test_a_group_is_an_episode_in_numerical_order(robomimic):
    loaded = Demonstrations.load(robomimic)
    assert [(episode.n_steps, episode.terminated) for episode in loaded] == [(n + 3, True) for n in range(12)]
    assert loaded[0].observations["object"].ravel().tolist() == [0, 2, 4, 6]


def test_only_the_chosen_mask_and_keys_are_read_or_counted(robomimic):
    loaded = Demonstrations.load(robomimic, mask="valid", observation_keys=["object", "joints"], max_bytes=2000)
    assert [episode.n_steps for episode in loaded] == [5, 13]
    assert shown(loaded, spaces.Box(0, 99, (2,)))[3].tolist() == [6, 3]
    for arguments, message in (
        ({"mask": "test"}, r"no mask 'test'.*\['valid'\]"),
        ({"observation_keys": ["arm"]}, "no key 'arm'.*joints"),
        ({"max_bytes": 2000}, "past the limit"),
    ):
        with pytest.raises(DemonstrationError, match=message):
            Demonstrations.load(robomimic, **arguments)
    with pytest.raises(DemonstrationError, match="only robomimic"):
        Demonstrations.load(loaded, mask="valid")


def test_maniskill_keeps_the_order_of_its_nested_keys(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.update({"traj_0/actions": np.c_[[0.0, 1, 2]], "traj_0/truncated": [False, True, True]})
        seen = file["traj_0"].create_group("obs", track_order=True)
        seen.update({"extra/goal": np.ones((4, 1)), "agent/qpos": np.zeros((4, 2))})
    loaded = Demonstrations.load(tmp_path / "a.h5")
    assert shown(loaded, spaces.Box(0, 9, (3,))).tolist() == [[1, 0, 0]] * 3
    space = spaces.Dict(agent=spaces.Dict(qpos=spaces.Box(0, 1, (2,))), extra=spaces.Dict(goal=spaces.Box(0, 1)))
    assert Demonstrations.load(tmp_path / "a.h5", flatten=space)[0].observations.tolist() == [[0, 0, 1]] * 4


@pytest.mark.parametrize("name", ["traj_0/env_states/cube", "data/demo_0/states"])
def test_a_simulators_state_is_no_observation(name, tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file[name] = file[name.partition("0/")[0] + "0/actions"] = np.zeros((3, 2))
    with pytest.raises(DemonstrationError, match="recorded without observations"):
        Demonstrations.load(tmp_path / "a.h5")


@pytest.mark.parametrize("suffix", ["npz", "h5"])
def test_a_block_of_states_is_refused_with_remedies_that_work(suffix, tmp_path):
    block, space = np.arange(60.0).reshape(3, 10, 2), spaces.Box(0, 99, (2,))

    def load(**arrays):
        if suffix == "npz":
            np.savez(tmp_path / "a.npz", **arrays)
        else:
            with h5py.File(tmp_path / "a.h5", "w") as file:
                file.update(arrays)
        return Demonstrations.load(tmp_path / f"a.{suffix}")

    with pytest.raises(DemonstrationError, match=r"\(episodes, steps, ...\), each episode was read as one step"):
        shown(load(obs=block), space)
    np.testing.assert_array_equal(shown(load(obs=block, lengths=[10] * 3), space), block.reshape(30, 2))
    listed = Demonstrations.load([{"observations": rows} for rows in block])
    np.testing.assert_array_equal([episode.observations for episode in listed], block)


@pytest.mark.parametrize("kind", ["storage", "link", "virtual"])
def test_hdf5_reads_no_other_file(kind, tmp_path):
    other = str(tmp_path / "other.h5")
    with h5py.File(other, "w") as file:
        file["secret"] = np.ones(4, np.uint8)
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["observations"] = h5py.SoftLink("/hidden")
        if kind == "storage":
            file.create_dataset("hidden", (4,), np.uint8, external=[(other, 0, 4)])
        elif kind == "link":
            file["hidden"] = h5py.ExternalLink(other, "secret")
        else:
            layout = h5py.VirtualLayout((4,), np.uint8)
            layout[:] = h5py.VirtualSource(other, "secret", (4,))
            file.create_virtual_dataset("hidden", layout)
    with pytest.raises(DemonstrationError, match=f"{kind}.*another file"):
        Demonstrations.load(tmp_path / "a.h5")


EPISODE = np.repeat([0, 1, 2], [3, 4, 5])
FRAME = np.concatenate([np.arange(n) for n in (3, 4, 5)])
STATE = np.arange(24, dtype=np.float32).reshape(12, 2)
PIXELS = np.ones((12, 32, 48, 3), np.uint8) * np.uint8([[20 * row, 128, 30] for row in range(12)])[:, None, None]
CAMERA = "observation.images.top"


def write_video(path, frames):
    path.parent.mkdir(parents=True, exist_ok=True)
    with av.open(path, "w") as video:
        stream = video.add_stream("libx264", rate=30, width=48, height=32, options={"crf": "10"})
        for frame in [*(av.VideoFrame.from_ndarray(frame, format="rgb24") for frame in frames), None]:
            video.mux(stream.encode(frame))


def write_table(path, table):
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(table, path)


def png(frame):
    Image.fromarray(frame).save(encoded := io.BytesIO(), "PNG")
    return {"bytes": encoded.getvalue(), "path": None}


def write_lerobot(folder, version, camera, **changes):
    columns = {"observation.state": list(STATE), "observation.effort": -STATE[:, 0], "action": STATE[:, 1]}
    columns |= {"next.done": np.isin(FRAME, [1, 3, 4]), "episode_index": EPISODE, "frame_index": FRAME}
    columns |= {"timestamp": FRAME / 30}
    features = {name: {"dtype": "float32", "shape": [1]} for name in columns}
    features[CAMERA] = {"dtype": camera, "shape": [32, 48, 3]}
    table = pa.table(columns | ({CAMERA: list(map(png, PIXELS))} if camera == "image" else {}))
    info = {"codebase_version": version, "fps": 30, "chunks_size": 2, "total_frames": 12, "features": features}
    (folder / "meta").mkdir()
    if version == "v2.1":
        info["video_path"] = "videos/chunk-{episode_chunk:03d}/{video_key}/episode_{episode_index:06d}.mp4"
        (folder / "meta/episodes.jsonl").write_text("".join(f'{{"episode_index": {n}}}\n' for n in range(3)))
        for n in range(3):
            write_table(folder / f"data/chunk-00{n // 2}/episode_00000{n}.parquet", table.filter(n == EPISODE))
            write_video(folder / f"videos/chunk-00{n // 2}/{CAMERA}/episode_00000{n}.mp4", PIXELS[n == EPISODE])
    else:
        info["video_path"] = "videos/{video_key}/chunk-{chunk_index:03d}/file-{file_index:03d}.mp4"
        places = {"chunk_index": [0, 0, 0], "file_index": [0, 1, 1], "from_timestamp": [0, 0, 4 / 30]}
        places = {"episode_index": [0, 1, 2]} | {f"videos/{CAMERA}/{key}": value for key, value in places.items()}
        write_table(folder / "meta/episodes/chunk-000/file-000.parquet", pa.table(places))
        for n in range(2):
            write_table(folder / f"data/chunk-000/file-00{n}.parquet", table.filter(n == EPISODE // 2))
            write_video(folder / f"videos/{CAMERA}/chunk-000/file-00{n}.mp4", PIXELS[n == (EPISODE > 0)])
    (folder / "meta/info.json").write_text(json.dumps(info | changes))
    return folder


@pytest.mark.parametrize("version", ["v2.1", "v3.0"])
@pytest.mark.parametrize("camera", ["video", "image"])
def test_lerobot_features_fit_a_dict_or_a_vector(version, camera, tmp_path):
    loaded = Demonstrations.load(write_lerobot(tmp_path, version, camera))
    assert [(episode.n_steps, episode.terminated) for episode in loaded] == [(3, False), (4, True), (5, True)]
    np.testing.assert_array_equal(np.concatenate([episode.actions for episode in loaded]), STATE[:, 1:])
    np.testing.assert_array_equal(shown(loaded, spaces.Box(-99, 99, (3,))), np.c_[STATE, -STATE[:, 0]])
    seen = shown(loaded, spaces.Dict(agent_pos=spaces.Box(0, 99, (2,)), top=spaces.Box(0, 255, (32, 48, 3), np.uint8)))
    np.testing.assert_array_equal(seen["agent_pos"], STATE)
    np.testing.assert_allclose(seen["top"].astype(int), PIXELS, atol=6 * (camera == "video"))


def test_a_lerobot_outcome_is_no_observation(tmp_path):
    columns = {"state": list(STATE), "actions": STATE[:, 1], "next.success": FRAME > 2, "episode_index": EPISODE}
    write_lerobot(tmp_path, "v3.0", "image", features={name: {"dtype": "float32", "shape": [1]} for name in columns})
    (tmp_path / "data/chunk-000/file-001.parquet").unlink()
    write_table(tmp_path / "data/chunk-000/file-000.parquet", pa.table(columns))
    np.testing.assert_array_equal(Demonstrations.load(tmp_path)[0].observations, STATE[:3])


def test_lerobot_cameras_count_towards_the_limit_unless_left_out(tmp_path):
    write_lerobot(tmp_path, "v3.0", "video")
    with pytest.raises(DemonstrationError, match="past the limit"):
        Demonstrations.load(tmp_path, max_bytes=20_000)
    assert Demonstrations.load(tmp_path, max_bytes=20_000, observation_keys=["observation.state"]).n_steps == 12
    write_video(tmp_path / f"videos/{CAMERA}/chunk-000/file-001.mp4", PIXELS[:7])
    with pytest.raises(DemonstrationError, match="lacks 2 frames"):
        Demonstrations.load(tmp_path)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"total_frames": 20}, "incomplete.*12 of the 20 steps"),
        ({"video_path": "../other.mp4"}, "outside the folder"),
        ({"codebase_version": "v1.6"}, "format v1.6"),
    ],
)
def test_lerobot_refusals(changes, message, tmp_path):
    with pytest.raises(DemonstrationError, match=message):
        Demonstrations.load(write_lerobot(tmp_path, "v2.1", "video", **changes))


@pytest.mark.parametrize(
    "flag", [{"info": {"is_depth_map": True}}, *({key: {"video.is_depth_map": True}} for key in ("info", "video_info"))]
)
def test_lerobot_depth_videos_are_refused(flag, tmp_path):
    path = write_lerobot(tmp_path, "v3.0", "video") / "meta/info.json"
    info = json.loads(path.read_text())
    info["features"][CAMERA] |= flag
    path.write_text(json.dumps(info))
    with pytest.raises(DemonstrationError, match="depth video"):
        Demonstrations.load(tmp_path)


@pytest.mark.parametrize(
    ("version", "missing", "kept"),
    [
        ("v2.1", "**/episode_000001.*", [0, 2]),
        ("v3.0", "[dv]*/**/file-001.*", [0]),
        ("v3.0", "videos/**/file-000.mp4", [1, 2]),
    ],
)
def test_a_partial_lerobot_download_gives_its_whole_episodes(version, missing, kept, tmp_path):
    for path in list(write_lerobot(tmp_path, version, "video").glob(missing)):
        path.unlink()
    with pytest.warns(UserWarning, match="not been downloaded"):
        loaded = Demonstrations.load(tmp_path)
    for episode, number in zip(loaded, kept, strict=True):
        np.testing.assert_array_equal(episode.observations["observation.state"], STATE[number == EPISODE])
        np.testing.assert_allclose(episode.observations[CAMERA].astype(int), PIXELS[number == EPISODE], atol=6)


def test_lerobot_episodes_are_those_of_its_list(tmp_path):
    listing = write_lerobot(tmp_path, "v2.1", "video") / "meta/episodes.jsonl"
    listing.write_text('{"episode_index": 0, "length": 3}\n{"episode_index": 2, "length": 5}\n')
    with pytest.warns(UserWarning, match=r"\[1\] are not in meta/episodes.jsonl"):
        assert [episode.n_steps for episode in Demonstrations.load(tmp_path)] == [3, 5]
    listing.write_text('{"episode_index": 0, "length": 7}\n')
    with pytest.raises(DemonstrationError, match="3 of the 7 steps of episode 0"):
        Demonstrations.load(tmp_path)


@pytest.mark.parametrize("name", ["episode_000001.parquet", "episode_000001.mp4"])
def test_an_unfinished_lerobot_file_is_named(name, tmp_path):
    [path] = write_lerobot(tmp_path, "v2.1", "video").glob(f"**/{name}")
    path.write_bytes(path.read_bytes()[:200])
    with pytest.raises(DemonstrationError, match=f"{name} is damaged or incomplete"):
        Demonstrations.load(tmp_path)


def test_a_lerobot_data_file_loads_without_its_folder(tmp_path):
    whole = Demonstrations.load(write_lerobot(tmp_path, "v3.0", "image"))
    alone = Demonstrations.load(tmp_path / "data/chunk-000/file-000.parquet")
    for one, other in zip(alone, whole[:2], strict=True):
        np.testing.assert_equal(vars(one), vars(other))


def test_success_marks_say_how_episodes_ended(tmp_path):
    with h5py.File(tmp_path / "a.hdf5", "w") as file:
        for number, success in enumerate([True, False]):
            demo = file.create_group(f"data/demo_{number}")
            demo.update(obs=STATE, actions=STATE)
            demo.attrs["success"] = success
    assert [episode.terminated for episode in Demonstrations.load(tmp_path / "a.hdf5")] == [True, False]
    columns = {"observation.state": list(STATE), "action": STATE[:, 1], "episode_index": EPISODE}
    write_table(tmp_path / "a.parquet", pa.table(columns | {"next.success": np.isin(FRAME, [1, 3])}))
    assert [episode.terminated for episode in Demonstrations.load(tmp_path / "a.parquet")] == [False, True, False]
