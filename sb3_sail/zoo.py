"""RL Zoo with ``sail`` and ``replay-sail`` among its algorithms: ``python -m sb3_sail.zoo train|enjoy ...``."""

import argparse
import sys
from importlib import import_module
from pathlib import Path

import sb3_sail
from sb3_sail.experiments.algorithms import CLASS_NAMES

SETTINGS_FOLDER = Path(__file__).with_name("zoo_settings")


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
    algo = peek.parse_known_args(command.arguments)[0].algo
    # The user's own flags come later, and so win.
    defaults = ["--algo", algo]
    if command.script == "train" and algo in CLASS_NAMES:
        defaults += ["--conf-file", str(SETTINGS_FOLDER / f"{algo}.yml")]
    sys.argv = [f"{parser.prog} {command.script}", *defaults, *command.arguments]
    getattr(import_module(f"rl_zoo3.{command.script}"), command.script)()


if __name__ == "__main__":
    main()
