"""Steps a second and memory of SAIL and of SB3's PPO, with the same networks, batches and epochs, on one thread.

The two take turns, batch by batch, so that a machine whose speed drifts treats them alike.
"""

import argparse
import multiprocessing
import resource
import time
from concurrent.futures import ProcessPoolExecutor
from queue import Queue
from typing import Any

import torch as th
from stable_baselines3 import PPO
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.vec_env import VecEnv, VecEnvWrapper
from stable_baselines3.common.vec_env.base_vec_env import VecEnvObs, VecEnvStepReturn

from sb3_sail import SAIL, Demonstrations
from sb3_sail.experiments.arguments import build_arguments
from sb3_sail.experiments.settings import TrainSettings
from sb3_sail.experiments.tasks import Task

TURN_TIMEOUT = 600  # Seconds, after which the other process must have failed.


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


class Turns(BaseCallback):
    """Waits for its turn before each batch, adds up the time between, and notes the peak memory halfway."""

    def __init__(self, mine: Queue, theirs: Queue, steps: int, goes_first: bool) -> None:
        super().__init__()
        self._mine, self._theirs, self._steps, self._goes_first = mine, theirs, steps, goes_first
        self._start: float | None = None
        self.seconds = self.halfway_megabytes = 0.0

    def _on_rollout_start(self) -> None:
        self._hand_over()
        if self.num_timesteps <= self._steps / 2:
            self.halfway_megabytes = peak_megabytes()
        self._mine.get(timeout=TURN_TIMEOUT)
        self._start = time.perf_counter()

    def _on_step(self) -> bool:
        return True

    def _on_training_end(self) -> None:
        self._hand_over()

    def _hand_over(self) -> None:
        if self._start is not None:
            self.seconds += time.perf_counter() - self._start
        # The one that goes second starts the other once it is ready.
        if self._start is not None or not self._goes_first:
            self._theirs.put(None)


def measure(name: str, arguments: argparse.Namespace, mine: Queue, theirs: Queue) -> str:
    th.set_num_threads(1)
    shown = Demonstrations.load([arguments.demos] * arguments.copies)
    preset = TrainSettings(Task(arguments.env), None).with_preset(shown)
    assert preset.n_envs is not None
    env = Stopwatch(preset.task.make_vec_env(preset.n_envs, seed=0))
    settings = build_arguments(preset.algo_kwargs) | {"pretrain_steps": arguments.pretrain_steps}
    if arguments.net_arch:
        settings["policy_kwargs"] = settings.get("policy_kwargs", {}) | {"net_arch": arguments.net_arch}
    sail = SAIL(preset.policy or "MlpPolicy", env, demonstrations=shown, seed=0, device="cpu", **settings)
    sail.learn(0)
    model: Any = sail
    if name == "PPO":
        # From the same clone, so that episodes are about as long and resets cost both the same.
        shared = {key: getattr(sail, key) for key in ("n_steps", "batch_size", "n_epochs", "gamma", "policy_kwargs")}
        model = PPO(type(sail.policy), env, **shared, seed=0, device="cpu")
        model.policy.load_state_dict(sail.policy.state_dict())
    turns = Turns(mine, theirs, arguments.steps, goes_first=name == "SAIL")
    model.learn(arguments.steps, turns)
    speed = f"{model.num_timesteps / turns.seconds:,.0f} | {env.seconds / turns.seconds:.0%}"
    return f"| {name} | {speed} | {turns.halfway_megabytes:.0f} | {peak_megabytes():.0f} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--env", default="Hopper-v5")
    parser.add_argument("--demos", default="bundled:hopper")
    parser.add_argument("--copies", type=int, default=1, help="Load the demonstrations this many times.")
    parser.add_argument("--net-arch", type=int, nargs="+", help="The sizes of the policy's hidden layers.")
    parser.add_argument("--steps", type=int, default=100_000)
    parser.add_argument("--pretrain-steps", type=int, help="Cloning is not timed.")
    arguments = parser.parse_args()
    print("| | steps a second | in the simulator | peak MB, halfway | peak MB, at the end |\n" + "| --- " * 5 + "|")
    context = multiprocessing.get_context("spawn")
    # A process each, since peak memory never falls.
    with context.Manager() as manager, ProcessPoolExecutor(2, context) as pool:
        first, second = manager.Queue(), manager.Queue()
        print(*pool.map(measure, ("SAIL", "PPO"), [arguments] * 2, (first, second), (second, first)), sep="\n")


if __name__ == "__main__":
    main()
