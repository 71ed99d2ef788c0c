"""BC and GAIL of `imitation` 1.0.1 on a task of benchmarks/imitation.yml, as rows of the benchmark's table.

It runs in an environment of its own, made from benchmarks/peer-requirements.txt, and so cannot import sb3_sail.
"""

import argparse
import csv
import json
import math
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from importlib import import_module
from importlib.resources import files
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
import torch as th
import yaml
from imitation.algorithms.adversarial.gail import GAIL
from imitation.algorithms.bc import BC
from imitation.data import rollout, types
from imitation.util import logger
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.utils import set_random_seed

SETTINGS = Path(__file__).parents[1] / "benchmarks" / "imitation.yml"
BUNDLED = SETTINGS.parent.parent / "sb3_sail" / "demonstrations" / "bundled"
# What Gymnasium 0.29 calls each task, and the task whose tuned settings it gets. None were tuned for Box2D.
PEER_TASKS = {
    "Hopper-v5": ("Hopper-v4", "hopper"),
    "Walker2d-v5": ("Walker2d-v4", "walker"),
    "HalfCheetah-v5": ("HalfCheetah-v4", "half_cheetah"),
    "Ant-v5": ("Ant-v4", "ant"),
    "BipedalWalker-v3": ("BipedalWalker-v3", "half_cheetah"),
    "LunarLander-v3": ("LunarLander-v2", "half_cheetah"),
}
N_ENVS = 8
N_EVALUATIONS = 10
EVALUATION_SEEDS = range(1_000_000_000, 1_000_000_010)
# The epochs were tuned on a whole dataset. As passes over one episode, they would stop cloning far too soon.
BC_STEPS_PER_EPOCH = 50_000


@dataclass(frozen=True)
class Trial:
    env_id: str
    episode: types.Trajectory
    tuned: dict[str, Any]
    seed: int

    def make_env(self) -> gym.Env:
        env = gym.make(self.env_id)
        if self.env_id == "Walker2d-v4":  # The demonstrations come from v5, whose feet grip alike.
            env.unwrapped.model.geom("foot_geom").friction[0] = 1.9  # type: ignore[attr-defined]
        return env

    def demonstrations(self, batch_size: int) -> types.Transitions:
        """Return the episode, repeated to fill a batch, since `imitation` refuses fewer steps than that."""
        return rollout.flatten_trajectories([self.episode] * math.ceil(batch_size / len(self.episode)))

    def mean_return(self, policy: BasePolicy) -> float:
        envs = [self.make_env() for _ in EVALUATION_SEEDS]
        playing = {env: env.reset(seed=seed)[0] for env, seed in zip(envs, EVALUATION_SEEDS, strict=True)}
        total = 0.0
        while playing:
            actions, _ = policy.predict(np.array(list(playing.values())), deterministic=True)
            for env, action in zip(list(playing), actions, strict=True):
                playing[env], reward, terminated, truncated, _ = env.step(action)
                total += float(reward)
                if terminated or truncated:
                    del playing[env]
        return total / len(envs)


def first_episode(name: str, folder: Path) -> types.Trajectory:
    """Read it from a file that ``Demonstrations.save`` wrote."""
    path = BUNDLED / f"{name.removeprefix('bundled:')}.npz" if name.startswith("bundled:") else folder / name
    with np.load(path) as data:
        observations = data["observations"][: data["n_observations"][0]]
        actions = data["actions"][: len(observations) - 1]
        actions = actions.clip(-1, 1) if actions.dtype.kind == "f" else actions
        return types.Trajectory(observations, actions, None, bool(data["terminated"][0]))


def tuned_settings(algorithm: str, task: str) -> dict[str, Any]:
    """Return the settings that `imitation` ships for its own benchmark."""

    def with_classes(entry: dict[str, Any]) -> Any:
        if "py/type" not in entry:
            return entry
        module, _, name = entry["py/type"].rpartition(".")
        return getattr(import_module(module), name)

    path = files("imitation") / f"scripts/config/tuned_hps/{algorithm.lower()}_seals_{task}_best_hp_eval.json"
    return json.loads(path.read_text(encoding="utf-8"), object_hook=with_classes)


def train_bc(trial: Trial, log: Any, _steps: int) -> Iterator[tuple[int, BasePolicy]]:
    env, policy_settings, settings = trial.make_env(), trial.tuned["policy"], dict(trial.tuned["bc"])
    n_batches = settings.pop("train_kwargs")["n_epochs"] * BC_STEPS_PER_EPOCH // settings["batch_size"]
    spaces = {"observation_space": env.observation_space, "action_space": env.action_space}
    policy = policy_settings["policy_cls"](**spaces, lr_schedule=lambda _: 0.0, **policy_settings["policy_kwargs"])
    demonstrations = trial.demonstrations(settings["batch_size"])
    rng = np.random.default_rng(trial.seed)
    bc = BC(**spaces, policy=policy, demonstrations=demonstrations, rng=rng, custom_logger=log, **settings)
    bc.train(n_batches=n_batches, progress_bar=False)
    yield 0, policy


def train_gail(trial: Trial, log: Any, steps: int) -> Iterator[tuple[int, BasePolicy]]:
    rl, policy, reward, settings = (trial.tuned[key] for key in ("rl", "policy", "reward", "algorithm_kwargs"))
    env = make_vec_env(trial.make_env, N_ENVS, trial.seed)
    ppo_settings = rl["rl_kwargs"] | {"n_steps": rl["batch_size"] // N_ENVS, "seed": trial.seed, "device": "cpu"}
    ppo = PPO(policy["policy_cls"], env, policy_kwargs=policy["policy_kwargs"], **ppo_settings)
    network = reward["net_cls"](env.observation_space, env.action_space, **reward["net_kwargs"])
    gail = GAIL(
        demonstrations=trial.demonstrations(settings["demo_batch_size"]),
        venv=env,
        gen_algo=ppo,
        reward_net=network,
        allow_variable_horizon=True,
        log_dir=log.get_dir(),
        custom_logger=log,
        **settings,
    )
    yield 0, ppo.policy
    for part in range(1, N_EVALUATIONS + 1):
        while ppo.num_timesteps < steps * part / N_EVALUATIONS:
            gail.train(rl["batch_size"])
        yield ppo.num_timesteps, ppo.policy


def main() -> None:
    tasks = yaml.safe_load(SETTINGS.read_bytes())["tasks"]
    trainers = {"BC": train_bc, "GAIL": train_gail}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("algorithm", choices=trainers)
    parser.add_argument("task", choices=[name for name, task in tasks.items() if task["env"] in PEER_TASKS])
    parser.add_argument("--demos-folder", type=Path, default=SETTINGS.parent / "demos")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--steps", type=int, default=1_000_000)
    parser.add_argument("--tuned-for", choices=sorted({tuned for _, tuned in PEER_TASKS.values()}))
    arguments = parser.parse_args()

    th.set_num_threads(1)
    set_random_seed(arguments.seed)
    task = tasks[arguments.task]
    env_id, tuned_for = PEER_TASKS[task["env"]]
    tuned = tuned_settings(arguments.algorithm, arguments.tuned_for or tuned_for)
    trial = Trial(env_id, first_episode(task["demos"], arguments.demos_folder), tuned, arguments.seed)
    writer = csv.writer(sys.stdout, lineterminator="\n")
    with tempfile.TemporaryDirectory() as folder:
        seconds, start = 0.0, time.perf_counter()
        for steps, policy in trainers[arguments.algorithm](trial, logger.configure(folder, []), arguments.steps):
            seconds += time.perf_counter() - start
            mean_return = trial.mean_return(policy)
            score = (mean_return - task["random"]) / (task["expert"] - task["random"])
            figures = [steps, round(seconds, 1), round(mean_return, 1), round(score, 3)]
            writer.writerow([arguments.task, arguments.algorithm, arguments.seed, *figures])
            sys.stdout.flush()
            start = time.perf_counter()


if __name__ == "__main__":
    main()
