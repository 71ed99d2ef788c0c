"""``sb3-sail benchmark``."""

import os
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from sb3_sail.cli import options
from sb3_sail.experiments.arguments import parse_assignments
from sb3_sail.experiments.errors import Untrusted, UsageError, reading, require
from sb3_sail.experiments.files import prepare_output

if TYPE_CHECKING:
    from sb3_sail.experiments.trust import Trust


def benchmark(
    context: typer.Context,
    settings: Annotated[Path, typer.Argument(help="A settings file; or a results.csv, to make only its report.")],
    out: Annotated[Path, typer.Option(help="The folder for the runs and the report.")],
    demos_folder: Annotated[
        Path | None, typer.Option(help="Where the demonstrations lie.  [default: beside the settings, or in demos/]")
    ] = None,
    tasks: Annotated[list[str] | None, typer.Option("--task", help="Only this task. Repeatable.")] = None,
    algorithms: Annotated[list[str] | None, typer.Option("--algorithm", help="Only this one. Repeatable.")] = None,
    seeds: Annotated[list[int] | None, typer.Option("--seed", help="In place of the file's. Repeatable.")] = None,
    processes: Annotated[int | None, typer.Option(min=1, help="Runs at a time.  [default: one a core]")] = None,
    ray: Annotated[str | None, typer.Option(metavar="ADDRESS", help="Run on this Ray cluster.")] = None,
    imports: options.Imports = None,
    trusted: options.Trusted = False,
    overwrite: options.Overwrite = False,
) -> None:
    """Run tasks x algorithms x seeds, and write a table, a summary and curves."""
    require("matplotlib", "matplotlib", "A benchmark's report")

    from sb3_sail.experiments.benchmark.jobs import read_jobs, run_folder, run_jobs
    from sb3_sail.experiments.benchmark.reports import REPORT_FILES, read_rows, write_report, write_rows

    table, failed = out / "results.csv", []
    if settings.suffix == ".csv":
        rows, is_renewal = read_rows(settings), False
    else:
        trust = options.make_trust(context)
        with reading(settings, "a benchmark's settings"):
            jobs = read_jobs(settings, demos_folder or settings.parent, tasks or (), algorithms or (), seeds or ())
            for job in jobs:
                _check_flags(context, settings, job.flags, trust)
        # A report on runs that lie in this folder can always be made again.
        is_renewal = not overwrite and table.exists() and all(run_folder(row, out).exists() for row in read_rows(table))
    is_input = table.exists() and table.samefile(settings)
    for name in REPORT_FILES:
        prepare_output(out / name, overwrite or is_renewal or (is_input and name == table.name))
    if settings.suffix != ".csv":
        failed = run_jobs(jobs, out, trust, processes or os.cpu_count() or 1, ray, options.say)
        asked = {run_folder(job, out).path for job in jobs}
        rows = [row for row in read_rows(table) if run_folder(row, out).path not in asked] if is_renewal else []
        rows += [row for job in jobs if job not in failed for row in job.rows(out)]
        if is_renewal:  # The first algorithm is the one that the others are compared with, so it must stay first.
            baseline = [row.algorithm for row in read_rows(table)[:1]]
            rows.sort(key=lambda row: row.algorithm not in baseline)
    if rows:
        if not is_input:
            write_rows(rows, table)
        print(f"\n{write_report(rows, out)}\nThe table, summary.md and the curves are in {out}")
    if failed:
        raise UsageError(f"these runs failed, and are left out: {'; '.join(map(str, failed))}")


def _check_flags(context: Any, path: Path, flags: tuple[str, ...], trust: "Trust") -> None:
    """``train`` will take these as the user's own word, so they are judged here, as its own parser reads them."""
    try:
        given = context.parent.command.commands["train"].make_context("train", [*flags], help_option_names=[]).params
    except options.ParsingError as error:
        raise UsageError(f"{path}: {error.format_message()}") from error
    if given["trusted"] and not trust.everything:
        raise Untrusted(f"{path} asks for --trusted, which only you can give")
    names = given["env"] or "", given["imports"] or (), given["wrappers"] or ()
    trust.check_settings(path, *names, parse_assignments(given["algo_args"]))
