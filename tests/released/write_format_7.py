"""How the files in ``format-7`` were made: run this there, with the package of commit 1c746e6."""

import gymnasium as gym
import numpy as np

from sb3_sail import SAIL, Demonstrations, ReplaySAIL
from sb3_sail.cnn import SmallCNN
from sb3_sail.envs.gantry import expert
from sb3_sail.sprites import SpriteFeatures
from tests.ball_game import Catch
from tests.released.write import HERE, SMALL_HEAD, frames, on, outputs, pendulum, write_run
from tests.released.write import demonstrations_for as format_6_demonstrations_for
from tests.toys import quick

FOLDER = HERE / "format-7"
GOALS = FOLDER / "gantry.npz"
# The learner, its average and the policy that was kept then all differ.
JUDGED = {"keep_best": True, "average_last": 0.25}


def gantry():
    """Its demonstrations show landmarks, goals and endings."""
    return gym.make("Gantry-v0")


MODELS = {
    "sail-goals": (SAIL, gantry, SMALL_HEAD | JUDGED | {"policy": "MultiInputPolicy"}),
    "sail-anchored": (SAIL, pendulum, SMALL_HEAD | {"anchor_decay": 1.0, "ratio_kwargs": {"inputs": [0, 2]}}),
    "sail-linear-head": (SAIL, pendulum, {"head": "linear", "average_last": 0.25}),
    "sail-small-cnn": (
        SAIL,
        frames,
        on(SmallCNN, features_dim=8) | SMALL_HEAD | {"ratio_input": "motion", "freeze_convolutions": True},
    ),
    "sail-ball": (SAIL, Catch, on(SpriteFeatures) | {"head_kwargs": {"net_arch": [2]}}),
    "replay-sail-goals": (ReplaySAIL, gantry, JUDGED | {"policy": "MultiInputPolicy", "gradient_steps": 2}),
}


def demonstrations_for(make_env):
    return Demonstrations.load(GOALS) if make_env is gantry else format_6_demonstrations_for(make_env)


if __name__ == "__main__":
    Demonstrations.record(expert, gantry(), 8, seed=0).save(GOALS)
    for name, (algorithm, make_env, arguments) in MODELS.items():
        ratio = {"net_arch": [4]} | arguments.get("ratio_kwargs", {})
        arguments = {"policy_kwargs": {"net_arch": [4]}} | arguments | {"ratio_kwargs": ratio}
        model = quick(algorithm, make_env(), demonstrations=demonstrations_for(make_env), **arguments).learn(320)
        model.save(FOLDER / name)
        np.savez(FOLDER / f"{name}-outputs.npz", **outputs(model))
    write_run("--set ratio_kwargs.net_arch=[4]")
