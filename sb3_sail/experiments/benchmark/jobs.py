"""Tasks x algorithms x seeds, each as one ``sb3-sail train`` in a process of its own."""

import json
import shlex
import subprocess
import sys
from collections.abc import Callable, Collection, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Any

from sb3_sail.common.nested import merge
from sb3_sail.experiments.arguments import parse_value
from sb3_sail.experiments.benchmark.reports import Row
from sb3_sail.experiments.errors import UsageError, require
from sb3_sail.experiments.run_folder import RunFolder
from sb3_sail.experiments.trust import Trust

FORMAT_VERSION = 1
SECTIONS = ("format_version", "seeds", "common", "tasks", "algorithms")


@dataclass(frozen=True)
class Job:
    """One run. ``flags`` are those of ``sb3-sail train``, without ``--out``."""

    task: str
    algorithm: str
    seed: int
    flags: tuple[str, ...]
    # The returns that score 1 and 0. Without them, the score is the success rate.
    expert: float | None
    random: float | None

    def __str__(self) -> str:
        return f"{self.task}, {self.algorithm}, seed {self.seed}"

    def is_finished(self, out: Path) -> bool:
        run, start = run_folder(self, out), ["sb3-sail", "train", *self.flags, "--out"]
        if run.exists() and shlex.split(run.record().get("command") or "")[: len(start)] != start:
            raise UsageError(f"{run.path} holds a run with other settings; move it, or choose another --out")
        return run.exists() and run.is_finished()

    def score(self, evaluation: dict[str, Any]) -> float:
        if self.expert is not None and self.random is not None:
            return (evaluation["mean_return"] - self.random) / (self.expert - self.random)
        if evaluation.get("success_rate") is None:
            raise UsageError(f"the task {self.task} reports no success, so give its `expert` and `random` returns")
        return evaluation["success_rate"]

    def rows(self, out: Path) -> Iterator[Row]:
        for evaluation in run_folder(self, out).evaluations():
            mean_return, success_rate = evaluation["mean_return"], evaluation.get("success_rate")
            score = self.score(evaluation)
            figures = round(evaluation["seconds"], 1), float(f"{mean_return:.6g}"), round(score, 3), success_rate
            yield Row(self.task, self.algorithm, self.seed, evaluation["steps"], *figures)


def run_folder(job: Job | Row, out: Path) -> RunFolder:
    return RunFolder(out / job.task / job.algorithm / f"seed-{job.seed}")


def read_jobs(
    path: Path, demos_folder: Path, tasks: Collection[str], algorithms: Collection[str], seeds: Sequence[int]
) -> list[Job]:
    """Read a settings file. Any tasks, algorithms or seeds that are given take the place of all of the file's."""
    try:
        settings = parse_value(path.read_bytes())
    except UsageError as error:
        raise UsageError(f"{path} is not YAML: {error.__cause__}") from error
    if not isinstance(settings, dict) or not {"tasks", "algorithms"} <= settings.keys() <= set(SECTIONS):
        raise UsageError(f"{path} must have `tasks` and `algorithms`, and no keys but {', '.join(SECTIONS)}")
    if settings.get("format_version", FORMAT_VERSION) != FORMAT_VERSION:
        raise UsageError(f"{path} has format {settings['format_version']}, which this sb3-sail cannot read; upgrade it")
    seeds = seeds or settings.get("seeds", [0])
    if not isinstance(seeds, list | tuple) or not all(isinstance(seed, int) for seed in seeds):
        raise UsageError(f"{path}: `seeds` must be a list of integers, such as [0, 1, 2]")
    common = _section(path, {"common": {"common": settings.get("common")}}, "common", ())["common"]
    chosen = _section(path, settings, "tasks", tasks), _section(path, settings, "algorithms", algorithms)

    jobs = []
    for seed, (task, of_task), (algorithm, of_algorithm) in product(dict.fromkeys(seeds), *(x.items() for x in chosen)):
        values = merge(merge(common, of_algorithm), of_task) | {"seed": seed}
        expert, random = values.pop("expert", None), values.pop("random", None)
        are_returns = isinstance(expert, int | float) and isinstance(random, int | float) and expert != random
        if not are_returns and (expert, random) != (None, None):
            raise UsageError(f"{path}: the task {task} needs two different returns, `expert` and `random`, or neither")
        if "demos" in values:
            values["demos"] = [_located(str(name), demos_folder) for name in _listed(values["demos"])]
        jobs.append(Job(task, algorithm, seed, tuple(_flags(values)), expert, random))
    return jobs


def _section(path: Path, settings: dict[str, Any], key: str, wanted: Collection[str]) -> dict[str, dict[str, Any]]:
    section = settings[key]
    if not section or not isinstance(section, dict) or not all(isinstance(x, dict | None) for x in section.values()):
        raise UsageError(f"{path}: `{key}` must give flags of `sb3-sail train`, as in {{steps: 1000}}")
    for name in map(str, section):
        if name in ("", "..") or Path(name).name != name:
            raise UsageError(f"{path}: {name!r} will name a folder, so it cannot be a path")
    entries = {str(name): flags or {} for name, flags in section.items()}
    if unknown := set(wanted) - entries.keys():
        raise UsageError(f"{path} has the {key} {list(entries)}, and not {sorted(unknown)}")
    return {name: flags for name, flags in entries.items() if not wanted or name in wanted}


def _located(name: str, folder: Path) -> str:
    """Bundled names and Minari ids are not paths."""
    return next((str(path.resolve()) for path in (folder / name, folder / "demos" / name) if path.exists()), name)


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _flags(values: dict[str, Any]) -> Iterator[str]:
    for name, value in sorted(values.items()):
        flag = "--" + name.replace("_", "-")
        if isinstance(value, dict):
            as_text = (lambda x: ",".join(map(str, _listed(x)))) if name == "column" else json.dumps
            yield from (f"{flag}={key}={as_text(part)}" for key, part in sorted(value.items()))
        elif isinstance(value, bool):
            yield from [flag] * value
        else:
            yield from (f"{flag}={part}" for part in _listed(value))


def run_jobs(
    jobs: Sequence[Job], out: Path, trust: Trust, processes: int, ray_address: str | None, report: Callable[[str], None]
) -> list[Job]:
    """Run the jobs that are not finished, here or on a Ray cluster, and return those that failed."""
    waiting = [job for job in jobs if not job.is_finished(out)]
    report(f"{len(jobs) - len(waiting)} of {len(jobs)} runs are already finished")
    # `python -m` would put the current folder first on the path, and a settings file may have come with modules.
    path = f"{sys.path!r} + [folder for folder in sys.path if folder]"
    start = f"import sys; sys.path[:] = {path}; from sb3_sail.cli import main; sys.exit(main())"
    # Runs side by side take one core each, unless their settings say otherwise.
    shares_cores = ray_address or min(processes, len(waiting)) > 1
    start = "import os; os.environ.setdefault('OMP_NUM_THREADS', '1'); " * bool(shares_cores) + start
    failed = []
    with ExitStack() as stack:
        if ray_address:
            ray = require("ray", "ray", "A cluster")
            stack.enter_context(ray.init(ray_address))
            remote = ray.remote(num_cpus=1)(_execute)
            futures = [remote.remote(job, out.absolute(), start, trust.flags).future() for job in waiting]
        else:
            pool = ThreadPoolExecutor(processes)
            stack.callback(pool.shutdown, cancel_futures=True)
            futures = [pool.submit(_execute, job, out.absolute(), start, trust.flags) for job in waiting]
        running = dict(zip(futures, waiting, strict=True))
        for future in as_completed(running):
            job = running[future]
            if error := future.exception() or future.result():
                failed.append(job)
                report(f"{job}: failed: {error}")
            else:
                report(f"{job}: score {list(job.rows(out))[-1].score:.3f}")
    return failed


def _execute(job: Job, out: Path, start: str, trust_flags: list[str]) -> str | None:
    """Return why the run failed, if it did. Whether it resumes is decided here, since Ray calls again to retry."""
    run = run_folder(job, out)
    with run.locked(wait=True):  # A lost worker's training may still be running.
        flags = ["--resume", str(run.path)] if run.exists() else [*job.flags, "--out", str(run.path)]
    command = [sys.executable, "-c", start, "train", *flags, "--no-progress", *trust_flags]
    done = subprocess.run(command, capture_output=True, errors="replace")
    last_words = done.stderr.strip().rpartition("\n")[2].removeprefix("error: ")
    return None if done.returncode == 0 else f"{last_words} (exit status {done.returncode})"
