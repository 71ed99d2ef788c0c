"""The defaults of ``SAIL`` that depend on what is demonstrated."""

from collections.abc import Mapping
from typing import NamedTuple

from gymnasium import spaces
from stable_baselines3.common.type_aliases import Schedule
from stable_baselines3.common.utils import LinearSchedule
from torch import nn

from sb3_sail.demonstrations import Demonstrations
from sb3_sail.sprites import SpriteFeatures

TRANSITIONS_PER_HEAD_UPDATE = 40


class Defaults(NamedTuple):
    surrogate: str
    gamma: float
    noise_scale: float | Schedule
    ratio_settings: dict[str, float]
    learning_rate: Schedule = LinearSchedule(1e-3, 1e-5, 1.0)
    transitions_per_batch: int = 2048
    transitions_per_head_update: int = TRANSITIONS_PER_HEAD_UPDATE
    neural_head_kwargs: Mapping[str, float] = {}
    ent_coef: float = 0.0
    anchor_decay: float = 0.0
    random_steps: int = 0
    activation_fn: type[nn.Module] | None = None  # At None, the policy's own.


# A smoother ratio rates a wrong gait nearly as high as the right one.
# With weight decay and less momentum the head can take long steps, and forecasts better from far fewer updates.
WITH_BOX_ACTIONS = Defaults(
    "least-squares",
    0.99,
    1.0,
    {"gradient_penalty": 0.03, "ending_cost": 1.5, "effective_share": 0.5},
    transitions_per_head_update=100,
    neural_head_kwargs={"learning_rate": 2.5e-3, "weight_decay": 0.15, "momentum": 0.5},
)
# With nothing to clone, the policy must find the gait. Under little noise, a sharp ratio or a dear fall it settles for
# standing still, or for the first few steps. It also does so far more often under least squares than under clipping.
# Small batches find the gait sooner, and noise that stays high goes on showing the policy where it would fall.
FROM_SCRATCH = Defaults("clipped", 0.98, 3.0, {"gradient_penalty": 0.1, "ending_cost": 0.5}, transitions_per_batch=1024)
# Least squares could overturn a nearly certain discrete choice in one batch, without ever trying the others.
# These are also what `load` gives a model saved without them, since it builds one without demonstrations.
OTHERWISE = Defaults("clipped", 0.98, 1.0, {"gradient_penalty": 0.03, "ending_cost": 1.5})
# Far from the demonstrations a discrete clone is nearly certain: it tries nothing else, and clipping does not hold it
# against updates made elsewhere. Entropy and units that saturate keep it trying, and a smooth ratio shows the way back.
# Such tasks often end at a goal, and a cost would keep the policy from reaching it anywhere but on the shown spot.
DISCRETE_CLONE = OTHERWISE._replace(
    ratio_settings={"gradient_penalty": 0.5, "ending_cost": 0.0},
    learning_rate=LinearSchedule(5e-4, 1e-5, 1.0),
    ent_coef=0.05,
    anchor_decay=15.0,  # Without it, a clone that is already good drifts towards the quirks of one episode.
    activation_fn=nn.Tanh,
)
# These features are cheap to keep, so least squares has its eight batches. A smooth ratio misses a ball that slips by,
# and under a low ceiling the policy avoids what the demonstrations lack more than it chases their quirks.
# Below 1, though, a winning shot is worth no more than any other, and the policy learns to rally for ever.
# Random play marks a miss as bad even where the demonstrator misses as often as the policy.
# A few pixels decide which action catches the ball, and ReLU units learn such edges sooner than tanh units.
SPRITE_CLONE = DISCRETE_CLONE._replace(
    surrogate="least-squares",
    gamma=0.99,
    ratio_settings={"gradient_penalty": 0.1, "ending_cost": 0.0, "ceiling": 1.3},
    ent_coef=0.02,
    anchor_decay=0.0,
    random_steps=16_384,
    activation_fn=nn.ReLU,
)


def defaults_for(
    demonstrations: Demonstrations | None,
    action_space: spaces.Space | None,
    pretrain_steps: int,
    has_reward: bool,
    extractor: type | None = None,
) -> Defaults:
    if demonstrations is None:
        return OTHERWISE
    if not demonstrations.has_actions:
        return OTHERWISE if pretrain_steps == 0 else FROM_SCRATCH
    if isinstance(action_space, spaces.Box):
        return WITH_BOX_ACTIONS
    if pretrain_steps == 0 or has_reward:
        return OTHERWISE
    return SPRITE_CLONE if extractor is SpriteFeatures else DISCRETE_CLONE
