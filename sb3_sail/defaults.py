"""The algorithms' defaults. Every key is a public argument, and the manual's tables are checked against it."""

from copy import deepcopy
from typing import Any

from torch import nn

from sb3_sail.common.nested import merge
from sb3_sail.common.schedules import Decay

Row = dict[str, Any]

# By class, then by situation. A row changes only what it names of "always".
DEFAULTS: dict[str, dict[str, Row]] = {
    "SAIL": {
        "always": {
            "learning_rate": Decay(1e-3, half_life=100_000, warm_up=16_000),
            "rollout_size": 2048,
            "window_batches": 8,
            "batch_size": 256,
            "n_epochs": 8,
            "gamma": 0.98,
            "gae_lambda": 0.7,
            "clip_range": 0.2,
            "ent_coef": 0.0,
            "max_grad_norm": 10.0,
            "action_coef": 0.15,
            "state_coef": 1.0,
            "weight_decay": 0.0,
            "sparsity": 30.0,
            "pretrain_steps": 2000,
            "noise_scale": 1.0,
            "average_last": 0.25,
            "keep_best": True,
            "check_fit": True,
            # Least squares could overturn a nearly certain discrete choice in one batch, without trying the others.
            "surrogate": "clipped",
            "random_steps": 0,
            "ratio_kwargs": {
                "gradient_penalty": 0.03,
                "steadiness": 1.5,
                "follow_goals": True,
                "merge_endings": True,
            },
            "head_kwargs": {},
            "policy_kwargs": {},
        },
        "Box actions": {
            "learning_rate": Decay(2e-3, half_life=100_000, warm_up=12_000),
            "window_batches": 14,
            "batch_size": 512,
            "n_epochs": 10,
            "average_last": 0.35,
            "surrogate": "least-squares",
            "gamma": 0.99,
            "gae_lambda": 0.8,
            "clip_range": 0.15,
            "noise_scale": Decay(1.5, half_life=90_000, end=0.55),
            "ratio_kwargs": {"gradient_penalty": 0.06, "effective_share": 0.5, "net_arch": [64, 64]},
            "head_kwargs": {
                "net_arch": [128, 64],
                "learning_rate": 2.5e-3,
                "weight_decay": 0.15,
                "momentum": 0.5,
            },
        },
        "no actions": {
            "noise_scale": 3.0,
            "rollout_size": 1024,
            "ratio_kwargs": {"gradient_penalty": 0.1},
        },
        "discrete actions": {
            "learning_rate": Decay(5e-4, half_life=100_000, warm_up=16_000),
            "ent_coef": 0.05,
            "ratio_kwargs": {"gradient_penalty": 0.5},
            "policy_kwargs": {"activation_fn": nn.Tanh},
        },
    },
    "ReplaySAIL": {
        "always": {
            "learning_rate": Decay(1.5e-3, half_life=40_000, warm_up=6000),
            "learning_starts": 2000,
            "critic_warm_up": 500,
            "batch_size": 256,
            "tau": 0.01,
            "gamma": 0.98,
            "n_steps": 3,
            "ent_coef": 0.0,
            "max_grad_norm": 10.0,
            "action_coef": 0.2,
            "state_coef": 1.0,
            "weight_decay": 0.0,
            "sparsity": 30.0,
            "pretrain_steps": 2000,
            "noise_scale": Decay(1.0, half_life=50_000, end=0.4),
            "average_last": 0.25,
            "keep_best": True,
            "check_fit": True,
            # It takes more updates than SAIL's, and the policy climbs its slope, so it is held smoother.
            "ratio_kwargs": {
                "gradient_penalty": 0.3,
                "steadiness": 1.5,
                "follow_goals": True,
                "merge_endings": True,
            },
            "policy_kwargs": {},
        },
    },
}

SPRITE_FEATURES = "import:sb3_sail.sprites.SpriteFeatures"
# What the command and RL Zoo add, by task and algorithm: "default" applies first, then one entry for an Atari game.
PRESETS: dict[str, dict[str, Row]] = {
    "default": {"sail": {"n_envs": 16, "steps": 250_000}, "replay-sail": {"n_envs": 8, "steps": 100_000}},
    # Where the demonstrations show a ball and its paddles, which SpriteFeatures tracks.
    "atari-ball": {
        "sail": {
            "policy": "CnnPolicy",
            "steps": 400_000,
            "algo_kwargs": {
                "pretrain_steps": 3000,
                "action_coef": 0.05,
                "n_epochs": 4,
                "learning_rate": 3e-4,
                "sparsity": 0,
                "surrogate": "least-squares",
                "gamma": 0.99,
                "ent_coef": 0.02,
                "random_steps": 16_384,
                "ratio_kwargs": {"gradient_penalty": 0.1, "ceiling": 1.3},
                "policy_kwargs": {"features_extractor_class": SPRITE_FEATURES, "activation_fn": "import:torch.nn.ReLU"},
            },
        },
    },
    "atari": {
        "sail": {
            "policy": "CnnPolicy",
            "steps": 200_000,
            "algo_kwargs": {
                "pretrain_steps": 3000,
                "ratio_input": "motion",
                "freeze_convolutions": True,
                "sparsity": 0,
                # At the defaults of these two, the policy forgets what it cloned.
                "action_coef": 0.5,
                "learning_rate": 1e-4,
                "n_epochs": 4,
                "policy_kwargs": {"features_extractor_class": "import:sb3_sail.cnn.SmallCNN"},
            },
        },
        "replay-sail": {"policy": "CnnPolicy", "algo_kwargs": {"buffer_size": 30_000}},
    },
}


def completed(row: Row, changes: Row) -> Row:
    """Return the row with those of the changes that it has a key for and that are not None. Dicts are merged."""
    given = {name: value for name, value in changes.items() if name in row and value is not None}
    return merge(deepcopy(row), given)
