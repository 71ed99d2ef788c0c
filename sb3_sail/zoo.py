"""RL Zoo with ``sail`` and ``replay-sail`` among its algorithms: ``python -m sb3_sail.zoo train|enjoy ...``."""

import argparse
import sys
from importlib import import_module
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import gymnasium as gym
import yaml

import sb3_sail
from sb3_sail.defaults import PRESETS
from sb3_sail.envs.atari import is_atari
from sb3_sail.experiments.algorithms import CLASS_NAMES

ATARI_PIPELINE = {"env_kwargs": {"frameskip": 1}, "env_wrapper": "sb3_sail.envs.atari.wrap_atari", "frame_stack": 4}


def settings(algo: str) -> dict[str, dict[str, Any]]:
    """Return the command's presets for an algorithm as Zoo takes them. It passes keys it does not know to the class."""
    preset = PRESETS["default"][algo]
    default = {"policy": "MlpPolicy", "n_envs": preset["n_envs"], "n_timesteps": preset["steps"]}
    memory = {name: value for name, value in PRESETS["atari"][algo]["algo_kwargs"].items() if name == "buffer_size"}
    return {
        "default": default,
        "Hopper-v5": default | {"demonstrations": "bundled:hopper"},
        "atari": default | {"policy": "CnnPolicy"} | ATARI_PIPELINE | memory,
    }


def register() -> None:
    """Add this package's algorithms to ``rl_zoo3.ALGOS``, through which Zoo both builds and reloads models."""
    from rl_zoo3 import ALGOS

    ALGOS.update({name: getattr(sb3_sail, cls) for name, cls in CLASS_NAMES.items()})


def main() -> None:
    """Run one of Zoo's scripts. Its ``--conf-file`` defaults to this package's settings for the algorithm."""
    parser = argparse.ArgumentParser("python -m sb3_sail.zoo", description="RL Zoo's own scripts, with SAIL added.")
    parser.add_argument("script", choices=["train", "enjoy"])
    parser.add_argument("arguments", nargs=argparse.REMAINDER, help="passed to Zoo; see train --help")
    command = parser.parse_args()
    try:
        register()
    except ModuleNotFoundError as error:
        sys.exit(f"error: RL Zoo cannot be imported ({error}): pip install rl-zoo3 requests")

    peek = argparse.ArgumentParser(add_help=False)
    peek.add_argument("--algo", default="sail")
    peek.add_argument("--env", default="")
    peek.add_argument("--env-kwargs", nargs="+")
    peek.add_argument("--conf-file", "-conf")
    given = peek.parse_known_args(command.arguments)[0]
    algo = given.algo
    # The user's own flags come later, and so win.
    defaults = ["--algo", algo]
    script = import_module(f"rl_zoo3.{command.script}")  # It registers the games.
    with TemporaryDirectory() as folder:
        if command.script == "train" and algo in CLASS_NAMES:
            path = Path(folder, f"{algo}.yml")
            path.write_text(yaml.safe_dump(settings(algo)), encoding="utf-8")
            defaults += ["--conf-file", str(path)]
            has_own_settings = given.conf_file is not None or given.env_kwargs is not None
            if not has_own_settings and given.env in gym.registry and is_atari(given.env):
                # Zoo does not pass its settings' `env_kwargs` on to the environment that it evaluates in.
                defaults += ["--eval-env-kwargs", "frameskip:1"]
        sys.argv = [f"{parser.prog} {command.script}", *defaults, *command.arguments]
        getattr(script, command.script)()


if __name__ == "__main__":
    main()
