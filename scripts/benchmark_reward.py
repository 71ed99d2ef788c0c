"""Steps until a learner passes a mediocre demonstrator: SAIL with the demonstrations and the reward, and PPO."""

import argparse
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch as th
from stable_baselines3 import PPO
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import VecNormalize

from sb3_sail import SAIL, Demonstrations

N_DEMONSTRATIONS = 5
N_EPISODES = 30
EVALUATION_SEED = 10_000
# To pass is to beat the demonstrator by this share of its return, from the same starts.
MARGIN = 0.1


def timid_driver(observation: np.ndarray) -> int:
    """Push the way the car moves, but coast through the valley's floor, which costs extra swings."""
    position, velocity = observation
    return 1 if -0.6 < position < -0.45 and abs(velocity) > 0.004 else 2 * int(velocity > 0)


def weak_swinger(observation: np.ndarray) -> np.ndarray:
    """Swing up with a third of the torque, and balance at the top."""
    cosine, sine, speed = observation
    if cosine > 0.95:
        return np.clip([-10 * math.atan2(sine, cosine) - 2 * speed], -2, 2)
    missing_energy = 15 * (1 - cosine) - speed**2 / 2
    return np.clip([missing_energy * speed], -0.7, 0.7)


DEMONSTRATORS: dict[str, Callable[[np.ndarray], Any]] = {"Pendulum-v1": weak_swinger, "MountainCar-v0": timid_driver}


# Chosen on seeds 100 to 102. Like Zoo's for PPO, they use small batches.
TUNED_SAIL: dict[str, dict[str, Any]] = {
    "Pendulum-v1": {"n_steps": 32, "noise_scale": 2},
    "MountainCar-v0": {"n_steps": 16, "gamma": 0.99, "pretrain_steps": 200},
}


def tuned_ppo(env_id: str, seed: int) -> PPO:
    """PPO with RL Zoo's settings for the task."""
    if env_id == "Pendulum-v1":
        env = make_vec_env(env_id, 4)
        return PPO("MlpPolicy", env, 1e-3, n_steps=1024, gamma=0.9, use_sde=True, sde_sample_freq=4, seed=seed)
    return PPO("MlpPolicy", VecNormalize(make_vec_env(env_id, 16)), n_steps=16, gae_lambda=0.98, n_epochs=4, seed=seed)


def mean_return(env_id: str, act: Callable[[np.ndarray], Any]) -> float:
    class Actor:
        def predict(self, observation: Any, *args: Any, **kwargs: Any) -> tuple[np.ndarray, None]:
            return np.array(act(observation)), None

    env = make_vec_env(env_id, N_EPISODES, EVALUATION_SEED)
    return float(np.mean(evaluate_policy(Actor(), env, N_EPISODES)[0]))


def curve(model: BaseAlgorithm, env_id: str, steps: int, every: int) -> dict[int, float]:
    """Learn, and return the mean return of deterministic actions by the number of steps taken."""
    normalizer = model.get_vec_normalize_env()
    returns: dict[int, float] = {}

    def act(observations: Any) -> np.ndarray:
        seen = normalizer.normalize_obs(observations) if normalizer else observations
        return model.predict(seen, deterministic=True)[0]

    def watch(*_: Any) -> bool:
        if model.num_timesteps >= len(returns) * every:
            returns[model.num_timesteps] = mean_return(env_id, act)
        return True

    model.learn(steps, watch)
    return returns | {model.num_timesteps: mean_return(env_id, act)}


def compare(env_id: str, seeds: list[int], steps: int) -> None:
    demonstrator = DEMONSTRATORS[env_id]
    demonstrations = Demonstrations.record(demonstrator, env_id, N_DEMONSTRATIONS, seed=0)
    level = mean_return(env_id, lambda observations: [demonstrator(row) for row in observations])
    print(f"| {env_id} | demonstrator | | {level:.0f} | |")

    def sail(seed: int, **kwargs: Any) -> SAIL:
        env = make_vec_env(env_id, 16)
        return SAIL("MlpPolicy", env, demonstrations=demonstrations, reward_coef=10, seed=seed, **kwargs)

    learners: dict[str, Callable[[int], BaseAlgorithm]] = {
        "SAIL, defaults": sail,
        "PPO, defaults": lambda seed: PPO("MlpPolicy", env_id, seed=seed),
        "SAIL, tuned": lambda seed: sail(seed, **TUNED_SAIL[env_id]),
        "PPO, tuned": lambda seed: tuned_ppo(env_id, seed),
    }
    for name, make in learners.items():
        curves = [curve(make(seed), env_id, steps, every=1024) for seed in seeds]
        passed = (next((f"{n:,}" for n, x in c.items() if x > level + MARGIN * abs(level)), "never") for c in curves)
        first, last = (np.mean([list(c.values())[index] for c in curves]) for index in (0, -1))
        print(f"| {env_id} | {name} | {first:.0f} | {last:.0f} | {'; '.join(passed)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--envs", nargs="+", choices=DEMONSTRATORS, default=list(DEMONSTRATORS))
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--steps", type=int, default=60_000)
    arguments = parser.parse_args()
    th.set_num_threads(1)
    print("| task | learner | first return | final return | steps to pass, each seed |\n" + "| --- " * 5 + "|")
    for env_id in arguments.envs:
        compare(env_id, arguments.seeds, arguments.steps)


if __name__ == "__main__":
    main()
