"""How the files beside this were made: run it here in a checkout of commit 8bc9e5b."""

import shutil
from pathlib import Path

import gymnasium as gym
import numpy as np
import torch as th
from gymnasium import spaces
from torch.utils._pytree import tree_map

from sb3_sail import SAIL, Demonstrations, ReplaySAIL
from sb3_sail.cli import main
from sb3_sail.cnn import SmallCNN
from sb3_sail.sprites import SpriteFeatures
from tests.ball_game import Catch
from tests.toys import Noise, quick, random_demonstrations

HERE = Path(__file__).parent
SHOWN = HERE / "demonstrations-format-1.npz"
SMALL_HEAD = {"head_kwargs": {"net_arch": [8]}}


def pendulum():
    return gym.make("Pendulum-v1")


def frames():
    return Noise(spaces.Box(0, 255, (2, 36, 36), np.uint8), spaces.Discrete(3))


class OwnSprites(SpriteFeatures):
    pass


def on(extractor, **arguments):
    network = {"features_extractor_class": extractor, "features_extractor_kwargs": arguments, "net_arch": [4]}
    return {"policy": "CnnPolicy", "policy_kwargs": network}


MODELS = {
    "sail-mlp-head": (SAIL, pendulum, SMALL_HEAD),
    "sail-linear-head": (SAIL, pendulum, {"head": "linear", "head_kwargs": {"solver": "td"}}),
    "sail-small-cnn": (
        SAIL,
        frames,
        on(SmallCNN, features_dim=8) | SMALL_HEAD | {"ratio_input": "motion", "freeze_convolutions": True},
    ),
    "sail-sprites": (SAIL, frames, on(SpriteFeatures) | {"head_kwargs": {"net_arch": [2]}}),
    "sail-sprites-subclass": (SAIL, frames, on(OwnSprites) | {"head_kwargs": {"net_arch": [2]}}),
    "sail-ball": (SAIL, Catch, on(SpriteFeatures) | {"head_kwargs": {"net_arch": [2]}}),
    "replay-sail": (ReplaySAIL, pendulum, {"gradient_steps": 2}),
    "replay-sail-small-cnn": (ReplaySAIL, frames, on(SmallCNN, features_dim=8)),
}


def demonstrations_for(make_env):
    return Demonstrations.load(SHOWN) if make_env is pendulum else random_demonstrations(make_env())


def outputs(model):
    """Return what the model computes on the first demonstrated states."""
    observations = tree_map(lambda rows: rows[:8].copy(), model.demonstrations[0].observations)
    distribution = model.policy.get_distribution(tree_map(th.tensor, observations))
    acts = distribution.mode() if hasattr(model.policy, "log_std") else distribution.distribution.logits
    return {"policy": acts.detach().numpy(), "log_ratio": model.log_ratio(observations)}


def write_run(more_flags=""):
    shutil.copy(SHOWN, "shown.npz")
    small = "--set policy_kwargs.net_arch=[4] --set head_kwargs.net_arch=[8] --set pretrain_steps=20 --set n_steps=16"
    flags = f"--env Pendulum-v1 --demos shown.npz --steps 32 --n-envs 2 --normalize --eval-episodes 2 {small}"
    main(f"train {flags} {more_flags} --no-progress --out run".split())
    Path("shown.npz").unlink()
    # These name the machine.
    shutil.rmtree("run/tensorboard")
    Path("run/run.yml").write_text(Path("run/run.yml").read_text().replace(f"{Path.cwd()}/", ""))


if __name__ == "__main__":
    for name, (algorithm, make_env, arguments) in MODELS.items():
        arguments = {"policy_kwargs": {"net_arch": [4]}} | arguments
        model = quick(algorithm, make_env(), demonstrations=demonstrations_for(make_env), **arguments).learn(320)
        model.save(HERE / name)
        np.savez(HERE / f"{name}-outputs.npz", **outputs(model))
    write_run()
