"""Time and peak memory of ``Demonstrations.load`` on steps of HalfCheetah's size, each format in a fresh process."""

import argparse
import multiprocessing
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
    return {"saved.npz": size, "d4rl.npz": d4rl_size, "d4rl.hdf5": d4rl_size, "table.parquet": size, "table.csv": size}


def memory(field: str) -> int:
    """A figure from Linux's account of this process, in bytes."""
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) * 1024 for line in lines if line.startswith(field))


def measure(path: Path) -> tuple[float, int]:
    resident, start = memory("VmRSS"), time.process_time()
    Demonstrations.load(path)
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
