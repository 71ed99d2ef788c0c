"""The experiments of the SAIL paper: the racetrack, BipedalWalker under action noise, and the appendix's convergence.

Each figure is added to a table as it arrives, and a finished run is not repeated. The plot is made from the table.
"""

import argparse
import csv
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache
from itertools import product
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
import torch as th
from matplotlib.figure import Figure
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.utils import LinearSchedule
from torch.nn import functional as F

from sb3_sail import SAIL, Demonstrations
from sb3_sail.envs.noise import NoisyActions
from sb3_sail.envs.racetrack import SHAPE, RacetrackExpert
from sb3_sail.envs.tabular import TabularEnv, TabularMDP
from sb3_sail.experiments.evaluation import EVALUATION_SEED

COLUMNS = ("experiment", "learner", "x", "seed", "y")
N_ENVS = 16
PAPER: dict[str, Any] = {"head": "linear", "gamma": 1.0, "gae_lambda": 0.0, "keep_best": False}
PAPER_HEAD = {"solver": "td", "readout": "demonstrations"}
N_STEPS = 250_000
WALKER_DEMOS = Path(__file__).resolve().parent.parent / "benchmarks" / "demos" / "BipedalWalker-v3.npz"

Figures = dict[str, float]  # By panel. The last is named after its experiment, and marks the run as done.

racetrack_expert = cache(RacetrackExpert)


def one_hot_parts(observations: th.Tensor) -> th.Tensor:
    return th.cat([F.one_hot(part, size) for part, size in zip(observations.long().T, SHAPE, strict=True)], 1)


# Chosen on seeds 100 to 103. docs/paper.md gives the reasons.
RACETRACK_PAPER: dict[str, Any] = PAPER | {
    "head_kwargs": PAPER_HEAD | {"features": one_hot_parts},
    "policy_kwargs": {"net_arch": [32]},
    "pretrain_steps": 100,
    "n_epochs": 1,
    "learning_rate": LinearSchedule(3e-3, 1e-5, 1.0),
    "action_coef": 1.0,
    "ent_coef": 0.0,
}


def mean_return(model: SAIL, make_env: Callable[[], gym.Env], n_episodes: int, deterministic: bool = True) -> float:
    env = make_vec_env(make_env, n_episodes, EVALUATION_SEED)
    return float(np.mean(evaluate_policy(model, env, n_episodes, deterministic)[0]))


def racetrack(learner: str, n_demonstrations: float, seed: int) -> Figures:
    demonstrations = Demonstrations.record(racetrack_expert(), "Racetrack-v0", int(n_demonstrations), seed=1000 * seed)
    settings = RACETRACK_PAPER if learner == "paper's setting" else {}
    env = make_vec_env("Racetrack-v0", N_ENVS)
    model = SAIL("MlpPolicy", env, demonstrations=demonstrations, seed=seed, **settings)
    model.learn(0 if learner == "cloning" else N_STEPS)
    likeliest, sampled = (mean_return(model, lambda: gym.make("Racetrack-v0"), 100, mode) for mode in (True, False))
    return {"racetrack-sampled": sampled, "racetrack": likeliest}


def noisy_walker(learner: str, noise: float, seed: int) -> Figures:
    def make_env() -> gym.Env:
        return NoisyActions(gym.make("BipedalWalker-v3"), noise)

    demonstration = Demonstrations.load(WALKER_DEMOS)[:1]
    model = SAIL("MlpPolicy", make_vec_env(make_env, N_ENVS), demonstrations=demonstration, seed=seed)
    return {"walker": mean_return(model.learn(0 if learner == "cloning" else N_STEPS), make_env, 20)}


def appendix(solver: str, steps: float, seed: int) -> Figures:
    """Return the head's relative error after one batch, under a policy that stays as it is."""
    mdp = TabularMDP.random(seed)
    model = SAIL(
        "MlpPolicy",
        make_vec_env(lambda: TabularEnv(mdp), N_ENVS),
        demonstrations=Demonstrations.from_arrays(np.arange(mdp.n_states)),
        head_kwargs=PAPER_HEAD | {"solver": solver},
        policy_kwargs={"net_arch": []},
        n_steps=int(steps) // N_ENVS,
        n_epochs=1,
        learning_rate=0.0,
        pretrain_steps=0,
        seed=seed,
        **PAPER,
    )
    model.policy.action_net.load_state_dict({"weight": mdp.logits.T, "bias": th.zeros(mdp.logits.shape[1])})
    gradients = model.learn(1).state_distribution_gradient(np.arange(mdp.n_states))
    exact = mdp.log_distribution_gradient()
    return {"appendix": float((gradients["action_net.weight"].mT.flatten(1) - exact).norm() / exact.norm())}


@dataclass(frozen=True)
class Experiment:
    run: Callable[[str, float, int], Figures]
    learners: tuple[str, ...]
    xs: tuple[float, ...]
    axes: dict[str, str]


EXPERIMENTS = {
    "racetrack": Experiment(
        racetrack,
        ("cloning", "defaults", "paper's setting"),
        (1, 2, 5, 20),
        {"title": "Racetrack, deterministic actions", "xlabel": "demonstrations", "ylabel": "return", "xscale": "log"},
    ),
    "walker": Experiment(
        noisy_walker,
        ("cloning", "defaults"),
        (0.1, 0.2, 0.3),
        {"title": "BipedalWalker", "xlabel": "action noise", "ylabel": "return"},
    ),
    "appendix": Experiment(
        appendix,
        ("td", "lstd"),
        (256, 1024, 4096, 16_384, 65_536),
        {"title": "The linear head", "xlabel": "steps", "ylabel": "relative error", "xscale": "log", "yscale": "log"},
    ),
}
SAMPLED = {"title": "Racetrack, sampled actions"}
PANELS = {"racetrack-sampled": replace(EXPERIMENTS["racetrack"], axes=EXPERIMENTS["racetrack"].axes | SAMPLED)}
PANELS |= EXPERIMENTS

Results = dict[tuple[str, str, float, int], float]


def read_table(path: Path) -> Results:
    with path.open(encoding="utf-8", newline="") as file:
        _, *rows = csv.reader(file)
    return {(name, learner, float(x), int(seed)): float(y) for name, learner, x, seed, y in rows}


def add_row(path: Path, *cells: Any) -> None:
    with path.open("a", encoding="utf-8", newline="") as file:
        csv.writer(file, lineterminator="\n").writerow(cells)


def plot(results: Results, path: Path) -> None:
    """Draw each learner's mean over the seeds, within their range."""
    names = [name for name in PANELS if any(key[0] == name for key in results)]
    n_rows, n_columns = math.ceil(len(names) / 2), min(len(names), 2)
    figure = Figure(figsize=(4.2 * n_columns, 3 * n_rows), layout="constrained")
    for place, name in enumerate(names, 1):
        axes = figure.add_subplot(n_rows, n_columns, place)
        for learner in PANELS[name].learners:
            xs = sorted({key[2] for key in results if key[:2] == (name, learner)})
            ys = [[y for key, y in results.items() if key[:3] == (name, learner, x)] for x in xs]
            axes.plot(xs, list(map(np.mean, ys)), ".-", label=learner)
            axes.fill_between(xs, list(map(min, ys)), list(map(max, ys)), alpha=0.15)
        axes.set(**PANELS[name].axes)
        axes.set_xticks(PANELS[name].xs, [f"{x:,}" for x in PANELS[name].xs])
        axes.set_xticks([], minor=True)
        axes.legend(frameon=False)
    figure.savefig(path, dpi=90)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--experiments", nargs="+", choices=EXPERIMENTS, default=list(EXPERIMENTS))
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--table", type=Path, default=Path("paper.csv"))
    parser.add_argument("--plot", type=Path, default=Path("paper.png"))
    arguments = parser.parse_args()
    th.set_num_threads(1)

    if not arguments.table.exists():
        add_row(arguments.table, *COLUMNS)
    done = read_table(arguments.table)
    runs = [
        (name, learner, x, seed)
        for seed, name in product(arguments.seeds, arguments.experiments)
        for learner, x in product(EXPERIMENTS[name].learners, EXPERIMENTS[name].xs)
        if (name, learner, x, seed) not in done
    ]
    for name, learner, x, seed in runs:
        for panel, y in EXPERIMENTS[name].run(learner, x, seed).items():
            add_row(arguments.table, panel, learner, x, seed, f"{y:.4g}")
            print(f"{panel}, {learner}, {x}, seed {seed}: {y:.4g}", flush=True)
    plot(read_table(arguments.table), arguments.plot)


if __name__ == "__main__":
    main()
