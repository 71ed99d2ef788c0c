"""Train a Hopper expert with SB3's PPO and record one full-length episode: the source of ``bundled:hopper``."""

from functools import partial
from pathlib import Path
from typing import Annotated

import torch as th
import typer

from sb3_sail.experiments.expert import record_full_episode, train_expert
from sb3_sail.experiments.tasks import Task


def main(
    out: Annotated[Path, typer.Option(help="The .npz file to write.")],
    steps: Annotated[int, typer.Option(min=1, help="Stop after this many steps at the latest.")] = 1_000_000,
    good_return: Annotated[float, typer.Option(help="Stop once ten episodes out of ten return this much.")] = 2700.0,
    seed: int = 0,
) -> None:
    """Train a Hopper-v5 expert with PPO, and record one full-length episode."""
    th.set_num_threads(1)
    out.parent.mkdir(parents=True, exist_ok=True)
    task = Task("Hopper-v5")
    expert = train_expert(task, max_steps=steps, good_return=good_return, seed=seed, report=partial(print, flush=True))
    demonstrations = record_full_episode(expert, task)
    demonstrations.save(out)
    print(f"Wrote {out}: {demonstrations.n_steps} steps. The expert's worst return was {expert.worst_return:.0f}.")


if __name__ == "__main__":
    typer.run(main)
