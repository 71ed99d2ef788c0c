"""``sb3-sail demo``."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import numpy as np
import typer

from sb3_sail.cli import options
from sb3_sail.experiments.errors import require
from sb3_sail.experiments.sources import DemonstrationSource, episode_returns

if TYPE_CHECKING:
    from sb3_sail.demonstrations import Demonstrations
    from sb3_sail.experiments.run_folder import RunFolder

ENV_ID, DEMONSTRATION = "Hopper-v5", "bundled:hopper-fast"
RANDOM_RETURN = 24.8
PICTURE = "clone-and-result.png"


def demo(
    out: Annotated[Path | None, typer.Option(help="The run's folder.  [default: a new one under runs/]")] = None,
    steps: options.Steps = None,
    seed: Annotated[int, typer.Option(min=0, help="Seed of the run.")] = 0,
) -> None:
    """Teach Hopper to hop from one episode, whose clone falls at once."""
    require("matplotlib", "matplotlib", "The demo's picture")

    from sb3_sail.experiments import training
    from sb3_sail.experiments.settings import TrainSettings
    from sb3_sail.experiments.tasks import Task

    source = DemonstrationSource((DEMONSTRATION,))
    settings = TrainSettings(Task(ENV_ID), source, steps=steps, seed=seed)
    run = training.train(settings, out, progress_bar=True, report=options.say)

    shown, evaluations = source.load(), run.evaluations()
    expert = np.sum(episode_returns(shown) or ())
    print("\nRandom play scores 0, and the demonstrator 1.")
    for name, evaluation in (("Clone", evaluations[0]), ("SAIL", evaluations[-1])):
        print(f"{name + ':':<7}{(evaluation['mean_return'] - RANDOM_RETURN) / (expert - RANDOM_RETURN):.2f}")
    _draw_hops(run, shown)
    print(f"A picture of the two: {run.path / PICTURE}")


def _draw_hops(run: "RunFolder", shown: "Demonstrations") -> None:
    """Draw the hopper's height, which is its first input, through an episode of the clone and one of the result."""
    from sb3_sail.experiments.agents import Agent
    from sb3_sail.experiments.evaluation import evaluate
    from sb3_sail.experiments.media.plots import drawing

    heights: list[float] = []
    with drawing(run.path / PICTURE, 10, 4.5) as figure:
        for axes, name, at in zip(figure.subplots(2, sharey=True), ("Clone", "SAIL"), (0, None), strict=True):
            heights.clear()
            agent = Agent.from_run(run.checkpoint(at), {}, "cpu")
            evaluate(agent.model, agent.task, 1, watcher=lambda _, __, seen: heights.append(seen[0, 0]))
            axes.plot(np.asarray(shown[0].observations)[:, 0], color="lightgray", label="demonstration")
            axes.plot(heights, label=name)
            axes.set(title=f"{name}: up for {len(heights):,} steps", xlabel="step", ylabel="height (m)")
            axes.legend(loc="lower right", ncols=2)
