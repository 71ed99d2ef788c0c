"""``sb3-sail record``."""

from contextlib import closing
from pathlib import Path
from typing import Annotated

import typer

from sb3_sail.cli import options
from sb3_sail.demonstrations import Demonstrations
from sb3_sail.experiments.arguments import parse_assignments
from sb3_sail.experiments.errors import UsageError
from sb3_sail.experiments.files import prepare_output


def record(
    context: typer.Context,
    out: Annotated[Path, typer.Option(metavar="FILE.npz", help="Where to write the episodes.")],
    model: Annotated[Path | None, typer.Option(help="Who acts: any SB3 model's zip file, or a run folder.")] = None,
    keyboard: Annotated[bool, typer.Option("--keyboard", help="Play yourself.")] = False,
    env: options.Env = None,
    episodes: Annotated[int, typer.Option(min=1, help="Episodes to record.")] = 1,
    seed: Annotated[int, typer.Option(min=0, max=options.MAX_SEED, help="Seed of the first episode.")] = 0,
    stochastic: Annotated[bool, typer.Option("--stochastic", help="Sample actions, not the likeliest.")] = False,
    vec_normalize: Annotated[
        Path | None, typer.Option(metavar="FILE", help="The model's VecNormalize statistics. A .pkl needs --trusted.")
    ] = None,
    trusted: options.Trusted = False,
    env_args: options.EnvArgs = None,
    imports: options.Imports = None,
    frame_stack: options.FrameStack = None,
    keys: Annotated[
        list[str] | None,
        typer.Option(
            "--key", metavar="KEY=ACTION", help="Such as left=0, up+left=3, or none=1 for no key. Repeatable."
        ),
    ] = None,
    fps: Annotated[int | None, typer.Option(min=1, help="Steps a second.  [default: the environment's own]")] = None,
    overwrite: options.Overwrite = False,
) -> None:
    """Record demonstrations, from a model or from the keyboard."""
    if keyboard == (model is not None):
        raise UsageError("record needs either --model or --keyboard")
    from_run = model is not None and model.is_dir()
    if keyboard:
        options.refuse_flags(context, {"stochastic", "vec_normalize", "frame_stack"}, "with --keyboard")
    else:
        options.refuse_flags(context, {"keys", "fps"}, "with --model")
    if from_run:
        options.refuse_flags(
            context, {"env", "imports", "frame_stack", "vec_normalize"}, "with a run, which has its own"
        )
    elif env is None:
        raise UsageError("record needs --env, unless --model is a run folder")
    if out.suffix != ".npz":
        raise UsageError(f"episodes are written as npz, so {out} must end in .npz")
    prepare_output(out, overwrite)

    from stable_baselines3.common.utils import set_random_seed

    from sb3_sail.experiments.agents import Agent
    from sb3_sail.experiments.inspection import describe, format_description
    from sb3_sail.experiments.media.keyboard import record_keyboard
    from sb3_sail.experiments.run_folder import RunFolder
    from sb3_sail.experiments.runtime import torch_threads

    task = None if env is None else options.make_task(env, env_args, imports, frame_stack)
    if model is None:
        assert task is not None
        demonstrations = record_keyboard(
            task, episodes, keys=parse_assignments(keys), fps=fps, seed=seed, report=options.say
        )
    else:
        if task is None:
            agent = Agent.from_run(RunFolder(model)).with_env_kwargs(parse_assignments(env_args))
        else:
            agent = Agent.from_sb3(model, task, vec_normalize, trusted)
        set_random_seed(seed)
        with closing(agent.make_env(seed)) as shown, torch_threads(None, shown.observation_space):
            demonstrations = Demonstrations.record(
                agent.model, shown, episodes, deterministic=not stochastic, seed=seed
            )
    demonstrations.save(out)
    print(format_description(describe(demonstrations)))
    print(f"Wrote {out}")
