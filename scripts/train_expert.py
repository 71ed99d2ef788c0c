"""Train a Hopper expert with SB3's PPO and record one full-length episode: the source of ``bundled:hopper``."""

from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Annotated

import torch as th
import typer
from gymnasium.wrappers import ClipReward
from stable_baselines3 import PPO
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.utils import LinearSchedule
from stable_baselines3.common.vec_env import VecNormalize

from sb3_sail.demonstrations import Demonstrations
from sb3_sail.experiments.errors import UsageError
from sb3_sail.experiments.evaluation import evaluate
from sb3_sail.experiments.normalization import Normalization
from sb3_sail.experiments.tasks import Task

N_ENVS = 8
GAMMA = 0.99
# Paid for any speed, Hopper goes faster and faster until it falls. This is the reward at about 2.3 m/s.
MAX_REWARD = 3.3
# Neither a training seed nor an evaluation seed, so that the demonstrated start is not one that is scored.
RECORDING_SEED = 500_000_000
RECORDING_ATTEMPTS = 20


@dataclass(frozen=True)
class Expert:
    """A policy, the observation statistics it acts under, and the return of its worst evaluation episode."""

    policy: BasePolicy
    normalization: Normalization | None
    worst_return: float


def train_expert(
    task: Task,
    *,
    max_steps: int = 1_000_000,
    good_return: float = 2700.0,
    seed: int = 0,
    report: Callable[[str], None] = print,
) -> Expert:
    """Train PPO on the task's reward. The settings suit Hopper. It stops once every evaluation episode is good.

    Checkpoints are ranked by their worst evaluation episode: a demonstrator must be steady, not only fast.
    """
    envs = make_vec_env(lambda: ClipReward(task.make_env(), max_reward=MAX_REWARD), N_ENVS, seed)
    with closing(VecNormalize(envs, gamma=GAMMA)) as env:
        model = PPO(
            "MlpPolicy",
            env,
            learning_rate=LinearSchedule(4e-4, 5e-5, end_fraction=1.0),
            n_steps=256,
            batch_size=64,
            n_epochs=10,
            gamma=GAMMA,
            policy_kwargs={"log_std_init": -0.5, "optimizer_kwargs": {"eps": 1e-5, "fused": True}},
            seed=seed,
            device="cpu",
        )
        keeper = _KeepBest(task, good_return, report)
        model.learn(max_steps, keeper)
    assert keeper.best is not None
    return keeper.best


def record_full_episode(expert: Expert, task: Task) -> Demonstrations:
    """Record the first episode in which the expert lasts until the time limit."""
    for seed in range(RECORDING_SEED, RECORDING_SEED + RECORDING_ATTEMPTS):
        with closing(task.make_vec_env(1, seed, expert.normalization)) as env:
            demonstrations = Demonstrations.record(expert.policy, env, 1, seed=seed)
        if not demonstrations[0].terminated:
            return demonstrations
    raise UsageError(f"the expert fell in all {RECORDING_ATTEMPTS} episodes; train for longer or with another seed")


class _KeepBest(BaseCallback):
    EVALUATE_EVERY = 20_480

    def __init__(self, task: Task, good_return: float, report: Callable[[str], None]) -> None:
        super().__init__()
        self.task, self.good_return, self.report = task, good_return, report
        self.best: Expert | None = None

    def _on_step(self) -> bool:
        return self.num_timesteps % self.EVALUATE_EVERY != 0 or self._evaluate() < self.good_return

    def _on_training_end(self) -> None:
        if self.best is None or self.best.worst_return < self.good_return:
            self._evaluate()

    def _evaluate(self) -> float:
        normalization = Normalization.of(self.model.get_vec_normalize_env())
        result = evaluate(self.model, self.task, normalizer=normalization)
        worst = result["min_return"]
        self.report(f"{self.num_timesteps:>9,} steps: mean return {result['mean_return']:.0f}, worst {worst:.0f}")
        if self.best is None or worst > self.best.worst_return:
            policy = type(self.model.policy)(**self.model.policy._get_constructor_parameters())
            policy.load_state_dict(self.model.policy.state_dict())
            self.best = Expert(policy, normalization, worst)
        return worst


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
