"""Steps a second and memory of SAIL and of SB3's PPO, with the same networks, batches and epochs, on one thread."""

import argparse
import multiprocessing
import resource
import time
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import torch as th
from stable_baselines3 import PPO
from stable_baselines3.common.vec_env import VecEnv, VecEnvWrapper
from stable_baselines3.common.vec_env.base_vec_env import VecEnvObs, VecEnvStepReturn

from sb3_sail import SAIL, Demonstrations
from sb3_sail.base import PRETRAIN_STEPS
from sb3_sail.experiments.arguments import build_arguments
from sb3_sail.experiments.settings import TrainSettings
from sb3_sail.experiments.tasks import Task


class Stopwatch(VecEnvWrapper):
    """Adds up the time spent in the simulator."""

    def __init__(self, env: VecEnv) -> None:
        super().__init__(env)
        self.seconds = 0.0

    def reset(self) -> VecEnvObs:
        return self.venv.reset()

    def step_wait(self) -> VecEnvStepReturn:
        start = time.perf_counter()
        result = self.venv.step_wait()
        self.seconds += time.perf_counter() - start
        return result


def peak_megabytes() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e6  # Linux counts in KiB.


def measure(name: str, arguments: argparse.Namespace) -> str:
    th.set_num_threads(1)
    preset = TrainSettings(Task(arguments.env), None).with_preset()
    assert preset.n_envs is not None
    env = Stopwatch(preset.task.make_vec_env(preset.n_envs, seed=0))
    settings = build_arguments(preset.algo_kwargs) | {"pretrain_steps": arguments.pretrain_steps}
    if arguments.net_arch:
        settings["policy_kwargs"] = settings.get("policy_kwargs", {}) | {"net_arch": arguments.net_arch}
    shown = Demonstrations.load([arguments.demos] * arguments.copies)
    sail = SAIL(preset.policy or "MlpPolicy", env, demonstrations=shown, seed=0, device="cpu", **settings)
    sail.learn(0)
    model: Any = sail
    if name == "PPO":
        # From the same clone, so that episodes are about as long and resets cost both the same.
        shared = {key: getattr(sail, key) for key in ("n_steps", "batch_size", "n_epochs", "gamma", "policy_kwargs")}
        model = PPO(type(sail.policy), env, **shared, seed=0, device="cpu")
        model.policy.load_state_dict(sail.policy.state_dict())
    peaks: list[float] = []

    def watch(*_: Any) -> bool:
        if not peaks and model.num_timesteps >= arguments.steps / 2:
            peaks.append(peak_megabytes())
        return True

    start = time.perf_counter()
    model.learn(arguments.steps, watch)
    seconds = time.perf_counter() - start
    speed = f"{model.num_timesteps / seconds:,.0f} | {env.seconds / seconds:.0%}"
    return f"| {name} | {speed} | {peaks[0]:.0f} | {peak_megabytes():.0f} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--env", default="Hopper-v5")
    parser.add_argument("--demos", default="bundled:hopper")
    parser.add_argument("--copies", type=int, default=1, help="Load the demonstrations this many times.")
    parser.add_argument("--net-arch", type=int, nargs="+", help="The sizes of the policy's hidden layers.")
    parser.add_argument("--steps", type=int, default=100_000)
    parser.add_argument("--pretrain-steps", type=int, default=PRETRAIN_STEPS, help="Cloning is not timed.")
    arguments = parser.parse_args()
    print("| | steps a second | in the simulator | peak MB, halfway | peak MB, at the end |\n" + "| --- " * 5 + "|")
    for name in ("SAIL", "PPO"):
        # A fresh process each, since peak memory never falls.
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            print(pool.submit(measure, name, arguments).result(), flush=True)


if __name__ == "__main__":
    main()
