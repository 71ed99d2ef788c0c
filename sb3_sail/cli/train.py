"""``sb3-sail train``."""

import shlex
import shutil
import sys
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from sb3_sail.cli import options
from sb3_sail.experiments.algorithms import CLASS_NAMES
from sb3_sail.experiments.arguments import parse_assignments
from sb3_sail.experiments.errors import UsageError
from sb3_sail.experiments.sources import episode_returns

if TYPE_CHECKING:
    from sb3_sail.experiments.run_folder import RunFolder

INTERRUPTED = 130
ALLOWED_WITH_RESUME = {"resume", "steps", "imports", "trusted", "threads", "device", "progress"}


def train(
    context: typer.Context,
    env: options.Env = None,
    demos: Annotated[
        list[str] | None,
        typer.Option(metavar="SOURCE", help="A file, a folder, a Minari id, or bundled:hopper. Repeatable."),
    ] = None,
    episodes: options.FirstEpisodes = None,
    states_only: Annotated[bool, typer.Option("--states-only", help="Ignore the demonstrated actions.")] = False,
    steps: options.Steps = None,
    seed: Annotated[int, typer.Option(min=0, help="Seed of the run.")] = 0,
    out: Annotated[Path | None, typer.Option(help="The run's folder.  [default: a new one under runs/]")] = None,
    resume: Annotated[
        Path | None, typer.Option(metavar="RUN", help="Go on with this run. --steps raises its total.")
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
    wrappers: options.Wrappers = None,
    frame_stack: options.FrameStack = None,
    normalize: Annotated[bool, typer.Option("--normalize", help="Put VecNormalize on the observations.")] = False,
    trusted: options.Trusted = False,
    max_gib: options.MaxGib = options.DEFAULT_MAX_GIB,
    columns: options.Columns = None,
    mask: options.Mask = None,
    observation_keys: options.ObservationKeys = None,
    endings: options.Endings = None,
    shift: options.Shift = 0,
    stride: options.Stride = 1,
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
    from sb3_sail.experiments.run_folder import RunFolder
    from sb3_sail.experiments.settings import TrainSettings

    trust = options.make_trust(context)
    if resume is not None:
        new_device = device if "device" in options.given_flags(context) else None
        start = partial(training.resume, RunFolder(resume, trust), steps, threads, new_device)
    else:
        assert demos
        source = options.make_source(demos, context)
        settings = TrainSettings(
            task=options.make_task(context),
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
        start = partial(training.train, settings, out, shlex.join(["sb3-sail", *context.obj]), trusted)
    try:
        _print_result(start(progress, options.say))
    except training.RunInterrupted as stop:
        saved = stop.run.checkpoints()
        where = f"Saved at {saved[-1].steps:,} steps" if saved else "Stopped before cloning ended"
        command = shlex.join(["sb3-sail", "train", "--resume", str(stop.run.path), *trust.flags])
        print(f"{where}. Go on with: {command}", file=sys.stderr)
        raise typer.Exit(INTERRUPTED) from None


def _print_result(run: "RunFolder") -> None:
    from sb3_sail.experiments.evaluation import format_mean, format_scores

    demonstrations, evaluations = run.load_demonstrations(), run.evaluations()
    returns = None if demonstrations is None else episode_returns(demonstrations)
    print("\nMean +/- standard error")
    print(f"Demonstrator's return: {'no rewards stored' if returns is None else format_mean(returns)}")
    if evaluations[0]["steps"] == 0:
        print(f"Cloned return:         {format_scores(evaluations[0])}")
    print(f"Final return:          {format_scores(evaluations[-1])}")
    if kept_at := evaluations[-1].get("kept_at"):
        print(f"The policy of step {kept_at:,} was kept.")
    elif kept_at == 0 < evaluations[-1]["steps"]:
        print("The clone was never beaten, so the final policy is the one from before learning.")
    print(f"\nSee the curves with: {shlex.join([_tensorboard(), '--logdir', str(run.tensorboard_path)])}")


def _tensorboard() -> str:
    """A command that works as typed, also where the virtual environment is not activated."""
    beside_python = Path(sys.executable).with_name("tensorboard")
    if shutil.which("tensorboard") or not beside_python.exists():
        return "tensorboard"
    return str(beside_python.relative_to(Path.cwd()) if beside_python.is_relative_to(Path.cwd()) else beside_python)
