"""``sb3-sail evaluate``."""

import sys
from contextlib import nullcontext, redirect_stdout
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer

from sb3_sail.cli import options
from sb3_sail.experiments.arguments import parse_assignments
from sb3_sail.experiments.errors import UsageError
from sb3_sail.experiments.files import prepare_output


def evaluate(
    context: typer.Context,
    run: Annotated[Path, typer.Argument(help="A run folder.")],
    episodes: Annotated[int, typer.Option(min=1, help="Episodes to play.")] = 10,
    seed: Annotated[
        int | None,
        typer.Option(min=0, max=options.MAX_SEED, help="Seed of the first episode.  [default: as during training]"),
    ] = None,
    stochastic: options.Stochastic = False,
    checkpoint: options.Checkpoint = None,
    env_args: options.EnvArgs = None,
    imports: options.Imports = None,
    trusted: options.Trusted = False,
    as_json: options.AsJson = False,
    video: Annotated[Path | None, typer.Option(metavar="FILE", help="Film the first episode, as .mp4 or .gif.")] = None,
    beside_clone: Annotated[bool, typer.Option("--beside-clone", help="Film the clone too, on the left.")] = False,
    overwrite: options.Overwrite = False,
    render: Annotated[bool, typer.Option("--render", help="Show the episodes in a window.")] = False,
    threads: options.Threads = None,
    device: options.Device = "auto",
) -> None:
    """Score a run's policy on whole episodes."""
    if render and video is not None:
        raise UsageError("--render and --video cannot be used together")
    if beside_clone and video is None:
        raise UsageError("--beside-clone needs --video")
    if video is not None:
        prepare_output(video, overwrite)

    from stable_baselines3.common.utils import set_random_seed

    from sb3_sail.experiments import evaluation
    from sb3_sail.experiments.agents import Agent
    from sb3_sail.experiments.media.video import check_window, filming
    from sb3_sail.experiments.run_folder import RunFolder
    from sb3_sail.experiments.runtime import torch_threads

    seed = evaluation.EVALUATION_SEED if seed is None else seed
    # Whatever an environment prints must stay out of the JSON.
    with redirect_stdout(sys.stderr):
        saved = RunFolder(run, options.make_trust(context)).checkpoint(checkpoint)
        agent = Agent.from_run(saved, parse_assignments(env_args), device)
        if render:
            check_window(agent.task, "human", "--render")
        set_random_seed(seed)
        playing: dict[str, Any] = {"seed": seed, "deterministic": not stochastic}
        mode = "human" if render else None if video is None else "rgb_array"

        def play(player: Agent, n_episodes: int, watcher: evaluation.Watcher | None) -> dict[str, Any]:
            arguments = (player.model, player.task, n_episodes, player.normalization)
            return evaluation.evaluate(*arguments, render_mode=mode, watcher=watcher, **playing)

        play_clone = None
        if beside_clone:
            play_clone = partial(play, Agent.from_run(saved.run.checkpoint(0), parse_assignments(env_args), device), 1)
        with (
            torch_threads(threads, agent.model.observation_space),
            nullcontext() if video is None else filming(agent.task, video, play_clone) as watcher,
        ):
            figures = play(agent, episodes, watcher)

    if as_json:
        options.print_json(figures | {"env": agent.task.env_id, "steps": saved.steps} | playing)
        return
    print(f"{agent.task.env_id} after {saved.steps:,} steps, over {episodes} episodes (mean +/- standard error)")
    spread = "from {min_return:.6g} to {max_return:.6g}".format(**figures)
    print(f"Return: {evaluation.format_mean(figures['returns'])}, {spread}")
    if figures["successes"]:
        print(f"Success rate: {evaluation.format_mean(figures['successes'])}")
    print(f"Length: {figures['mean_length']:.1f}")
    if video is not None:
        print(f"Video:  {video}")
