"""Tasks x algorithms x seeds, each as one ``sb3-sail train`` in a process of its own."""

import json
import shlex
import subprocess
import sys
from collections.abc import Callable, Collection, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Any

from sb3_sail.experiments.arguments import merge, parse_value
from sb3_sail.experiments.benchmark.reports import Row
from sb3_sail.experiments.errors import UsageError, require
from sb3_sail.experiments.run_folder import RunFolder

FORMAT_VERSION = 1
SECTIONS = ("format_version", "seeds", "common", "tasks", "algorithms")


@dataclass(frozen=True)
class Job:
    """One run."""

    task: str
    algorithm: str
    seed: int
    flags: tuple[str, ...]
    expert: float
    random: float

    def __str__(self) -> str:
        return f"{self.task}, {self.algorithm}, seed {self.seed}"

    def folder(self, out: Path) -> RunFolder:
        return RunFolder(out / self.task / self.algorithm / f"seed-{self.seed}")

    def is_finished(self, out: Path) -> bool:
        run = self.folder(out)
        # A recorded command is `sb3-sail train FLAGS --out PATH --no-progress`.
        if run.exists() and shlex.split(run.command or "")[2:-3] != list(self.flags):
            raise UsageError(f"{run.path} holds a run with other settings; move it, or choose another --out")
        return run.exists() and run.is_finished()

    def command(self, out: Path) -> list[str]:
        run = self.folder(out)
        path = str(run.path.absolute())
        return ["train", *(["--resume", path] if run.exists() else [*self.flags, "--out", path]), "--no-progress"]

    def rows(self, out: Path) -> list[Row]:
        return [
            Row(
                self.task,
                self.algorithm,
                self.seed,
                evaluation["steps"],
                round(evaluation["seconds"], 1),
                round(evaluation["mean_return"], 1),
                round((evaluation["mean_return"] - self.random) / (self.expert - self.random), 3),
            )
            for evaluation in self.folder(out).evaluations()
        ]


def read_jobs(
    path: Path,
    demos_folder: Path | None = None,
    tasks: Collection[str] = (),
    algorithms: Collection[str] = (),
    seeds: Sequence[int] = (),
) -> list[Job]:
    """Read a settings file."""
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
        if not (isinstance(expert, int | float) and isinstance(random, int | float)) or expert == random:
            raise UsageError(f"{path}: the task {task} needs two different returns, `expert` and `random`")
        if "demos" in values:
            folder = demos_folder or path.parent
            values["demos"] = [_located(str(name), folder) for name in _listed(values["demos"])]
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
    return str((folder / name).resolve()) if (folder / name).exists() else name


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
    jobs: Sequence[Job], out: Path, processes: int, ray_address: str | None, report: Callable[[str], None]
) -> dict[Job, str]:
    """Run the jobs that are not finished. One that was interrupted goes on from its checkpoint."""
    commands = {job: job.command(out) for job in jobs if not job.is_finished(out)}
    report(f"{len(jobs) - len(commands)} of {len(jobs)} runs are already finished")
    failures = {}
    for job, error in _on_ray(commands, ray_address) if ray_address else _locally(commands, processes):
        if error is None:
            report(f"{job}: score {job.rows(out)[-1].score:.3f}")
        else:
            failures[job] = error
            report(f"{job}: failed: {error}")
    return failures


def _execute(command: list[str]) -> str | None:
    done = subprocess.run([sys.executable, "-m", "sb3_sail", *command], capture_output=True, errors="replace")
    last_words = done.stderr.strip().rpartition("\n")[2].removeprefix("error: ")
    return None if done.returncode == 0 else f"{last_words} (exit status {done.returncode})"


def _locally(commands: dict[Job, list[str]], processes: int) -> Iterator[tuple[Job, str | None]]:
    pool = ThreadPoolExecutor(processes)
    try:
        running = {pool.submit(_execute, command): job for job, command in commands.items()}
        for future in as_completed(running):
            yield running[future], future.result()
    finally:
        pool.shutdown(cancel_futures=True)


def _on_ray(commands: dict[Job, list[str]], address: str) -> Iterator[tuple[Job, str | None]]:
    ray = require("ray", "ray", "A cluster")
    with ray.init(address):
        execute = ray.remote(num_cpus=1)(_execute)
        running = {execute.remote(command).future(): job for job, command in commands.items()}
        for future in as_completed(running):
            yield running[future], str(future.exception()) if future.exception() else future.result()
