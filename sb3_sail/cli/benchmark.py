"""``sb3-sail benchmark``."""

import os
from pathlib import Path
from typing import Annotated

import typer

from sb3_sail.cli import options
from sb3_sail.experiments.errors import UsageError, require


def benchmark(
    settings: Annotated[Path, typer.Argument(help="A settings file; or a results.csv, to make only its report.")],
    out: Annotated[Path, typer.Option(help="The folder for the runs and the report.")],
    demos_folder: Annotated[
        Path | None, typer.Option(help="Where the demonstrations lie.  [default: beside the settings]")
    ] = None,
    tasks: Annotated[list[str] | None, typer.Option("--task", help="Only this task. Repeatable.")] = None,
    algorithms: Annotated[list[str] | None, typer.Option("--algorithm", help="Only this one. Repeatable.")] = None,
    seeds: Annotated[list[int] | None, typer.Option("--seed", help="In place of the file's. Repeatable.")] = None,
    processes: Annotated[int | None, typer.Option(min=1, help="Runs at a time.  [default: one a core]")] = None,
    ray: Annotated[str | None, typer.Option(metavar="ADDRESS", help="Run on this Ray cluster.")] = None,
) -> None:
    """Run tasks x algorithms x seeds, and write a table, a summary and curves."""
    require("matplotlib", "matplotlib", "A benchmark's report")

    from sb3_sail.experiments.benchmark.reports import read_rows, write_report, write_rows

    failures = {}
    if settings.suffix == ".csv":
        rows = read_rows(settings)
    else:
        from sb3_sail.experiments.benchmark.jobs import read_jobs, run_jobs

        jobs = read_jobs(settings, demos_folder, tasks or (), algorithms or (), seeds or ())
        failures = run_jobs(jobs, out, processes or os.cpu_count() or 1, ray, options.say)
        rows = [row for job in jobs if job not in failures for row in job.rows(out)]
    if rows:
        out.mkdir(parents=True, exist_ok=True)
        write_rows(rows, out / "results.csv")
        print(f"\n{write_report(rows, out)}\nWrote results.csv, summary.md and the curves to {out}")
    if failures:
        raise UsageError(f"these runs failed, and are left out: {'; '.join(map(str, failures))}")
