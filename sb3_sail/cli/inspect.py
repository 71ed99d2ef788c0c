"""``sb3-sail inspect``."""

import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Annotated

import typer

from sb3_sail.cli import options
from sb3_sail.experiments.errors import UsageError
from sb3_sail.experiments.files import prepare_output

ONLY_FOR_DEMONSTRATIONS = {"env", "env_args", "wrappers", "frame_stack", "episodes", "max_gib", "columns"}
ONLY_FOR_DEMONSTRATIONS |= {"mask", "observation_keys", "endings", "shift", "stride"}


def inspect(
    context: typer.Context,
    sources: Annotated[list[str], typer.Argument(help="Demonstrations, as for train's --demos; or one run folder.")],
    env: options.Env = None,
    plot: Annotated[Path | None, typer.Option(metavar="FILE.png", help="Draw a picture.")] = None,
    overwrite: options.Overwrite = False,
    as_json: options.AsJson = False,
    episodes: options.FirstEpisodes = None,
    checkpoint: options.Checkpoint = None,
    env_args: options.EnvArgs = None,
    imports: options.Imports = None,
    wrappers: options.Wrappers = None,
    frame_stack: options.FrameStack = None,
    trusted: options.Trusted = False,
    max_gib: options.MaxGib = options.DEFAULT_MAX_GIB,
    columns: options.Columns = None,
    mask: options.Mask = None,
    observation_keys: options.ObservationKeys = None,
    endings: options.Endings = None,
    shift: options.Shift = 0,
    stride: options.Stride = 1,
) -> None:
    """
    Describe demonstrations, or a run.

    With --env, clone them and play briefly, to check that they fit it and to see how they ended.
    A run's --plot shows where its policy loses the expert, and which inputs its ratio model relies on.
    """
    if plot is not None:
        prepare_output(plot, overwrite)

    from sb3_sail.experiments.agents import Agent
    from sb3_sail.experiments.inspection import collecting_warnings, describe, format_description
    from sb3_sail.experiments.media.plots import plot_demonstrations, plot_run
    from sb3_sail.experiments.run_folder import RunFolder
    from sb3_sail.experiments.runtime import torch_threads

    # Whatever an environment prints must stay out of the JSON.
    with redirect_stdout(sys.stderr):
        run = RunFolder(sources[0], options.make_trust(context))
        if len(sources) == 1 and run.exists():
            options.refuse_flags(context, ONLY_FOR_DEMONSTRATIONS, "with a run, which has its own")
            if (demonstrations := run.load_demonstrations()) is None:
                raise UsageError(f"{run.path} was trained without demonstrations")
            description = describe(demonstrations, run.settings.task, run) | {"evaluations": run.evaluations()}
            if plot is not None:
                agent = Agent.from_run(run.checkpoint(checkpoint), {})
                with torch_threads(None, agent.model.observation_space):
                    plot_run(agent, demonstrations, plot)
        else:
            options.refuse_flags(context, {"checkpoint"}, "without a run folder")
            if env is None:
                options.refuse_flags(context, {"env_args", "imports", "wrappers", "frame_stack"}, "without --env")
            task = None if env is None else options.make_task(context)
            from_reading: list[str] = []
            with collecting_warnings(from_reading):
                demonstrations = options.make_source(sources, context).load(trusted, task)
            description = describe(demonstrations, task)
            description["warnings"] = list(dict.fromkeys(description["warnings"] + from_reading))
            if plot is not None:
                plot_demonstrations(demonstrations, plot)

    if as_json:
        options.print_json(description)
    else:
        print(format_description(description) + ("" if plot is None else f"\nWrote {plot}"))
