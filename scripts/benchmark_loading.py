"""Time and peak memory of ``Demonstrations.load`` on steps of HalfCheetah's size, each format in a fresh process."""

import argparse
import json
import multiprocessing
import pickle
import tempfile
import time
from pathlib import Path

import h5py
import numpy as np
import pandas as pd
import pyarrow.csv
import pyarrow.parquet  # Imported here, so that importing is not counted as loading.

from sb3_sail import Demonstrations

EPISODE_LENGTH = 1000


def write_files(folder: Path, n_steps: int) -> dict[str, int]:
    """Write each format, and return the size of the arrays in each file."""
    rng = np.random.default_rng(0)
    arrays: dict = {
        "observations": rng.standard_normal((n_steps, 17), dtype=np.float32),
        "actions": rng.standard_normal((n_steps, 6), dtype=np.float32),
        "rewards": rng.standard_normal(n_steps, dtype=np.float32),
        "terminals": np.zeros(n_steps, dtype=bool),
        "timeouts": np.arange(1, n_steps + 1) % EPISODE_LENGTH == 0,
    }
    size = sum(array.nbytes for array in arrays.values())
    Demonstrations.from_arrays(**arrays).save(folder / "saved.npz")

    d4rl = arrays | {"next_observations": np.roll(arrays["observations"], -1, axis=0)}
    d4rl_size = sum(array.nbytes for array in d4rl.values())
    np.savez(folder / "d4rl.npz", **d4rl)
    with h5py.File(folder / "d4rl.hdf5", "w") as file:
        file.update(d4rl)

    table = pd.DataFrame(arrays["observations"]).add_prefix("obs_")
    table = table.join(pd.DataFrame(arrays["actions"]).add_prefix("action_"))
    table = table.assign(episode=table.index // EPISODE_LENGTH, reward=arrays["rewards"], terminated=False)
    table.to_parquet(folder / "table.parquet")
    pyarrow.csv.write_csv(pyarrow.table(table), folder / "table.csv")
    sizes = {"saved.npz": size, "d4rl.npz": d4rl_size, "d4rl.hdf5": d4rl_size, "table.parquet": size, "table.csv": size}
    return sizes | write_by_episode(folder, d4rl) | write_lerobot(folder, arrays)


def write_by_episode(folder: Path, steps: dict) -> dict[str, int]:
    """The formats that keep each episode's arrays apart."""
    rows = {key: array.reshape(-1, EPISODE_LENGTH, *array.shape[1:]) for key, array in steps.items()}
    seen, after, actions, rewards = (rows[key] for key in ("observations", "next_observations", "actions", "rewards"))
    np.savez(folder / "baselines.npz", obs=seen, acs=actions, rews=rewards)
    (folder / "episodes.pkl").write_bytes(pickle.dumps({key: list(array) for key, array in rows.items()}))
    with (folder / "iq_learn.pkl").open("wb") as file:  # An object for each step.
        arrays = {"states": seen, "next_states": after, "actions": actions}
        numbers = {"rewards": rewards.tolist(), "dones": rows["timeouts"].tolist()}
        pickle.dump({key: list(map(tuple, values)) for key, values in (arrays | numbers).items()}, file)
    with h5py.File(folder / "robomimic.hdf5", "w") as robomimic, h5py.File(folder / "d3rlpy.h5", "w") as d3rlpy:
        d3rlpy.update(columns=["observations", "actions", "rewards", "terminated"], num_episodes=len(seen))
        for n in range(len(seen)):
            common = {"actions": actions[n], "rewards": rewards[n]}
            demo = {"obs/joints": seen[n], "next_obs/joints": after[n], "dones": rows["terminals"][n]}
            robomimic.create_group(f"data/demo_{n}").update(common | demo)
            d3rlpy.update(
                {f"{key}_{n}": part for key, part in (common | {"observations": seen[n], "terminated": False}).items()}
            )
    whole = np.concatenate([seen, after[:, -1:]], axis=1)
    imitation = {"obs": as_lists(whole), "acts": as_lists(actions), "rews": as_lists(rewards)}
    pyarrow.parquet.write_table(
        pyarrow.table(imitation | {"terminal": [False] * len(seen)}), folder / "imitation.parquet"
    )
    size = seen.nbytes + actions.nbytes + rewards.nbytes
    sizes = dict.fromkeys(["baselines.npz", "d3rlpy.h5", "imitation.parquet"], size)
    return sizes | dict.fromkeys(["robomimic.hdf5", "episodes.pkl", "iq_learn.pkl"], size + after.nbytes)


def write_lerobot(folder: Path, steps: dict) -> dict[str, int]:
    """v2.1 has a file for each episode, and v3.0 few large ones."""
    columns = {"observation.state": steps["observations"], "action": steps["actions"], "next.reward": steps["rewards"]}
    size = sum(array.nbytes for array in columns.values())
    columns["episode_index"], columns["frame_index"] = np.divmod(np.arange(len(steps["actions"])), EPISODE_LENGTH)
    table = pyarrow.table({name: as_lists(array) for name, array in columns.items()})
    features = {name: {"dtype": str(array.dtype), "shape": array.shape[1:] or [1]} for name, array in columns.items()}
    for version, n_rows in (("v2.1", EPISODE_LENGTH), ("v3.0", len(table))):
        root = folder / f"lerobot_{version}"
        for name in ("meta", "data"):
            (root / name).mkdir(parents=True)
        info = {"codebase_version": version, "total_frames": len(table), "features": features}
        (root / "meta" / "info.json").write_text(json.dumps(info))
        for start in range(0, len(table), n_rows):
            pyarrow.parquet.write_table(table.slice(start, n_rows), root / "data" / f"{start}.parquet")
    return {"lerobot_v2.1": size, "lerobot_v3.0": size}


def as_lists(array: np.ndarray) -> pyarrow.Array:
    values = pyarrow.array(array.ravel())
    for length in array.shape[:0:-1]:
        values = pyarrow.FixedSizeListArray.from_arrays(values, length)
    return values


def memory(field: str) -> int:
    """A figure from Linux's account of this process, in bytes."""
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) * 1024 for line in lines if line.startswith(field))


def measure(path: Path) -> tuple[float, int]:
    resident, start = memory("VmRSS"), time.process_time()
    Demonstrations.load(path, trusted=True)
    return time.process_time() - start, memory("VmHWM") - resident


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, nargs="+", default=[250_000, 1_000_000])
    print("| file | steps | CPU seconds | arrays, MB | peak, MB | peak / arrays |\n" + "| --- " * 6 + "|")
    for n_steps in parser.parse_args().steps:
        with tempfile.TemporaryDirectory() as folder:
            for name, size in write_files(Path(folder), n_steps).items():
                with multiprocessing.get_context("spawn").Pool(1) as pool:
                    seconds, peak = pool.apply(measure, (Path(folder, name),))
                cells = f"{seconds:.2f} | {size / 1e6:.0f} | {peak / 1e6:.0f} | {peak / size:.1f}"
                print(f"| {name} | {n_steps:,} | {cells} |")


if __name__ == "__main__":
    main()
