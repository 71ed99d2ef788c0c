"""``sb3-sail train``."""

import shlex
import shutil
import sys
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from sb3_sail.cli import options
from sb3_sail.experiments.algorithms import CLASS_NAMES
from sb3_sail.experiments.arguments import parse_assignments
from sb3_sail.experiments.errors import UsageError

INTERRUPTED = 130
ALLOWED_WITH_RESUME = {"resume", "threads", "device", "progress"}


def train(
    context: typer.Context,
    env: options.Env = None,
    demos: Annotated[
        list[str] | None,
        typer.Option(metavar="SOURCE", help="A file, a folder, a Minari id, or bundled:hopper. Repeatable."),
    ] = None,
    episodes: options.FirstEpisodes = None,
    states_only: Annotated[bool, typer.Option("--states-only", help="Ignore the demonstrated actions.")] = False,
    steps: Annotated[
        int | None, typer.Option(min=0, help="Environment steps; 0 only clones.  [default: from the preset]")
    ] = None,
    seed: Annotated[int, typer.Option(min=0, help="Seed of the run.")] = 0,
    out: Annotated[Path | None, typer.Option(help="The run's folder.  [default: a new one under runs/]")] = None,
    resume: Annotated[
        Path | None, typer.Option(metavar="RUN", help="Go on with this run, from its last checkpoint.")
    ] = None,
    algo: Annotated[str, typer.Option(help=f"{' or '.join(CLASS_NAMES)}.")] = "sail",
    algo_args: Annotated[
        list[str] | None, typer.Option("--set", metavar="NAME=VALUE", help="An argument of the algorithm. Repeatable.")
    ] = None,
    policy: Annotated[str | None, typer.Option(help="An SB3 policy name.  [default: to suit the observations]")] = None,
    n_envs: Annotated[
        int | None, typer.Option(min=1, help="Environments side by side.  [default: from the preset]")
    ] = None,
    env_args: options.EnvArgs = None,
    imports: options.Imports = None,
    frame_stack: options.FrameStack = None,
    normalize: Annotated[bool, typer.Option("--normalize", help="Put VecNormalize on the observations.")] = False,
    trusted: options.Trusted = False,
    max_gib: options.MaxGib = options.DEFAULT_MAX_GIB,
    columns: options.Columns = None,
    eval_episodes: Annotated[int, typer.Option(min=1, help="Episodes in each evaluation.")] = 10,
    checkpoint_seconds: Annotated[float, typer.Option(min=0, help="Time between checkpoints.")] = 60.0,
    threads: options.Threads = None,
    device: options.Device = "auto",
    progress: Annotated[bool, typer.Option(help="Show a progress bar.")] = True,
) -> None:
    """Train a policy on demonstrations, into a run folder."""
    if resume is not None:
        fixed = set(context.params) - ALLOWED_WITH_RESUME
        options.refuse_flags(context, fixed, "with --resume: a run keeps the settings that it started with")
    elif env is None or not demos:
        raise UsageError("train needs --env and --demos, or --resume")

    from sb3_sail.experiments import training
    from sb3_sail.experiments.settings import TrainSettings

    if resume is not None:
        new_device = device if "device" in options.given_flags(context) else None
        start = partial(training.resume, resume, threads=threads, device=new_device)
    else:
        assert env is not None and demos
        source = options.make_source(demos, episodes, trusted, max_gib, columns)
        settings = TrainSettings(
            task=options.make_task(env, env_args, imports, frame_stack),
            demonstrations=replace(source, states_only=states_only),
            algo=algo,
            policy=policy,
            steps=steps,
            n_envs=n_envs,
            seed=seed,
            algo_kwargs=parse_assignments(algo_args),
            normalize=normalize,
            eval_episodes=eval_episodes,
            checkpoint_seconds=checkpoint_seconds,
            threads=threads,
            device=device,
        )
        start = partial(training.train, settings, out, command=shlex.join(["sb3-sail", *context.obj]))
    try:
        result = start(progress_bar=progress, report=options.say)
    except training.RunInterrupted as stop:
        saved = stop.run.checkpoints()
        where = f"Saved at {saved[-1].steps:,} steps" if saved else "Stopped before cloning ended"
        print(f"{where}. Go on with: sb3-sail train --resume {shlex.quote(str(stop.run.path))}", file=sys.stderr)
        raise typer.Exit(INTERRUPTED) from None

    demonstrator = "no rewards stored" if result.demonstrator_return is None else f"{result.demonstrator_return:.1f}"
    print(f"\nDemonstrator's return: {demonstrator}")
    print(f"Cloned return:         {result.cloned_return:.1f}")
    print(f"Final return:          {result.final_return:.1f}")
    print(f"\nSee the curves with: {shlex.join([_tensorboard(), '--logdir', str(result.run.tensorboard_path)])}")


def _tensorboard() -> str:
    """A command that works as typed, also where the virtual environment is not activated."""
    beside_python = Path(sys.executable).with_name("tensorboard")
    if shutil.which("tensorboard") or not beside_python.exists():
        return "tensorboard"
    return str(beside_python.relative_to(Path.cwd()) if beside_python.is_relative_to(Path.cwd()) else beside_python)
