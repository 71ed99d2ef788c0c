"""Wall-clock time and score of the default `sb3-sail train`, here and at an earlier revision, one run at a time."""

import argparse
import json
import subprocess
import sys
import time
from itertools import product
from pathlib import Path
from tempfile import TemporaryDirectory

from sb3_sail import Demonstrations
from sb3_sail.experiments.benchmark.jobs import Job, read_jobs

ROOT = Path(__file__).resolve().parent.parent
SETTINGS = ROOT / "benchmarks" / "imitation.yml"
N_EPISODES = 50


def run_command(tree: Path, *arguments: object) -> str:
    """Run the command of the package in this folder, which `python -m` prefers to the installed one."""
    command = [sys.executable, "-m", "sb3_sail", *map(str, arguments)]
    return subprocess.run(command, cwd=tree, check=True, stdout=subprocess.PIPE, text=True).stdout


def measure(job: Job, tree: Path) -> tuple[float, float]:
    """Return the seconds that the whole command takes, and its result's score."""
    flags = dict(flag.removeprefix("--").split("=", 1) for flag in job.flags)
    with TemporaryDirectory() as folder:
        demos, out = Path(folder, "demos.npz"), Path(folder, "run")
        Demonstrations.load(flags["demos"])[:1].save(demos)
        start = time.perf_counter()
        run_command(
            tree, "train", "--env", flags["env"], "--demos", demos, "--seed", job.seed, "--out", out, "--no-progress"
        )
        seconds = time.perf_counter() - start
        figures = json.loads(run_command(ROOT, "evaluate", out, "--episodes", N_EPISODES, "--json"))
    return seconds, job.score(figures)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("revision", help="The commit to compare with.")
    parser.add_argument("--tasks", nargs="+", default=["Hopper", "Walker2d", "HalfCheetah"])
    parser.add_argument("--seeds", type=int, nargs="+", default=[0])
    arguments = parser.parse_args()
    jobs = read_jobs(SETTINGS, SETTINGS.parent, arguments.tasks, ["SAIL"], arguments.seeds)
    print("| task | seed | code | seconds | score |\n" + "| --- " * 5 + "|")
    with TemporaryDirectory() as earlier:
        archive = subprocess.check_output(["git", "archive", arguments.revision, "sb3_sail"], cwd=ROOT)
        subprocess.run(["tar", "-x", "-C", earlier], input=archive, check=True)
        for job, (name, tree) in product(jobs, {arguments.revision: Path(earlier), "today's": ROOT}.items()):
            seconds, score = measure(job, tree)
            print(f"| {job.task} | {job.seed} | {name} | {seconds:.0f} | {score:.2f} |", flush=True)


if __name__ == "__main__":
    main()
