"""``sb3-sail record``."""

import re
from contextlib import closing
from pathlib import Path
from typing import Annotated

import typer

from sb3_sail.cli import options
from sb3_sail.demonstrations import Demonstrations
from sb3_sail.experiments.arguments import import_object, parse_assignments
from sb3_sail.experiments.errors import UsageError
from sb3_sail.experiments.files import prepare_output


def record(
    context: typer.Context,
    out: Annotated[Path, typer.Option(metavar="FILE.npz", help="Where to write the episodes.")],
    model: Annotated[str | None, typer.Option(help="Who acts: an SB3 zip, a run folder, or module:function.")] = None,
    keyboard: Annotated[bool, typer.Option("--keyboard", help="Play yourself.")] = False,
    env: options.Env = None,
    episodes: Annotated[int, typer.Option(min=1, help="Episodes to record.")] = 1,
    seed: Annotated[int, typer.Option(min=0, max=options.MAX_SEED, help="Seed of the first episode.")] = 0,
    stochastic: options.Stochastic = False,
    vec_normalize: Annotated[
        Path | None, typer.Option(metavar="FILE", help="The model's VecNormalize statistics. A .pkl needs --trusted.")
    ] = None,
    trusted: options.Trusted = False,
    env_args: options.EnvArgs = None,
    imports: options.Imports = None,
    wrappers: options.Wrappers = None,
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
    """Record demonstrations, from a model, a function or the keyboard."""
    if keyboard == (model is not None):
        raise UsageError("record needs either --model or --keyboard")
    path = Path(model or "")
    from_run = not keyboard and path.is_dir()
    is_script = not path.exists() and re.fullmatch(r"[\w.]+:[\w.]+", model or "") is not None
    if is_script:
        options.refuse_flags(context, {"stochastic", "vec_normalize"}, "with a function")
    if keyboard:
        options.refuse_flags(context, {"stochastic", "vec_normalize", "frame_stack"}, "with --keyboard")
    else:
        options.refuse_flags(context, {"keys", "fps"}, "with --model")
    if from_run:
        options.refuse_flags(context, {"env", "wrappers", "frame_stack", "vec_normalize"}, "with a run: it has its own")
    elif env is None:
        raise UsageError("record needs --env, unless --model is a run folder")
    if out.suffix != ".npz":
        raise UsageError(f"episodes are written as npz, so {out} must end in .npz")
    prepare_output(out, overwrite)

    from stable_baselines3.common.utils import set_random_seed

    from sb3_sail.experiments.agents import Agent, scripted
    from sb3_sail.experiments.inspection import describe, format_description
    from sb3_sail.experiments.media.keyboard import record_keyboard
    from sb3_sail.experiments.run_folder import RunFolder
    from sb3_sail.experiments.runtime import torch_threads

    trust = options.make_trust(context)
    if model is None:
        demonstrations = record_keyboard(options.make_task(context), episodes, parse_assignments(keys), fps, seed)
    else:
        if is_script:
            function = import_object(model)  # First, since its module may register the environment.
            shown = options.make_task(context).make_vec_env(1, seed)
            policy = scripted(function, model, shown.action_space)
        else:
            if from_run:
                agent = Agent.from_run(RunFolder(path, trust).checkpoint(), parse_assignments(env_args))
            else:
                agent = Agent.from_sb3(path, options.make_task(context), vec_normalize, trust)
            policy, shown = agent.model, agent.make_env(seed)
        set_random_seed(seed)
        with closing(shown), torch_threads(None, shown.observation_space):
            demonstrations = Demonstrations.record(policy, shown, episodes, deterministic=not stochastic, seed=seed)
    demonstrations.save(out)
    print(format_description(describe(demonstrations)))
    print(f"Wrote {out}")
