"""Whether a recording fits its simulator, judged by the first steps that learning takes there anyway.

The recording is compared with those steps as it stands, and as it would be with a likely mistake undone.
"""

import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.preprocessing import preprocess_obs
from torch import Tensor

from sb3_sail.common.nested import map_arrays
from sb3_sail.common.observations import has_images, is_image, leaves, spread_out, to_tensors
from sb3_sail.common.steps import Step, join_steps
from sb3_sail.demonstrations import DemonstrationError, Demonstrations
from sb3_sail.demonstrations.episode import named_arrays
from sb3_sail.demonstrations.fitting import FittedDemonstrations
from sb3_sail.evidence.dynamics import Dynamics, Moves

N_STEPS, N_IMAGE_STEPS = 2048, 256
MAX_ENVS = 32  # So that the steps reach well into episodes.
MAX_EPISODES, MAX_INPUTS, MIN_STEPS = 16, 400, 20
STRIDES = (1, 2, 3, 4, 5, 6, 8, 10, 16, 20, 25, 40, 50)
# A stride must divide the errors by this, and a shift must win by so many standard errors.
CLEAR_GAIN, CLEAR_PREFERENCE = 1.3, 3.0
# The laws may miss this share of each step. After a stride, both models must miss less than this in most inputs.
MAX_UNEXPLAINED, MAX_STILL_UNEXPLAINED = 0.45, 0.7
HOW_TO_SKIP = "If the recording is right, pass check_fit=False."


class FitCheck:
    """Keeps the simulator's first steps, and then checks the demonstrations against them, once."""

    def __init__(self, demonstrations: FittedDemonstrations) -> None:
        self._demonstrations = demonstrations
        self._steps: list[Step] = []
        self._n_wanted = N_IMAGE_STEPS if has_images(demonstrations.env.observation_space) else N_STEPS

    def observe(self, step: Step) -> bool:
        """Return whether the check has now been made, and passed."""
        self._steps.append(step.take(np.arange(n_envs := min(len(step.done), MAX_ENVS))))
        if len(self._steps) * n_envs < self._n_wanted:
            return False
        steps, self._steps = join_steps(self._steps), []
        # Environment by environment, so that the models are tested on episodes that they have not seen.
        with th.device("cpu"):
            check_fit(self._demonstrations, steps.take(np.arange(len(steps.done)).reshape(-1, n_envs).T.ravel()))
        return True


def check_fit(demonstrations: FittedDemonstrations, steps: Step) -> None:
    """Raise a ``DemonstrationError`` if the demonstrations clearly are not of the simulator that took these steps."""
    name = demonstrations.source._name
    for find_faults in (_frozen_inputs, _turned_images, _wrong_motion):
        for fault in find_faults(demonstrations, steps):
            raise DemonstrationError(f"{name}: {fault} {HOW_TO_SKIP}")
    for doubt in _strange_starts(demonstrations, steps):
        warnings.warn(f"{name}: {doubt}", stacklevel=2)


def _frozen_inputs(demonstrations: FittedDemonstrations, steps: Step) -> Iterator[str]:
    # As they were stored: a stack of frames would change while it fills.
    episodes = [dict(named_arrays(episode.observations)) for episode in demonstrations.source[:MAX_EPISODES]]
    for name, changes in named_arrays(map_arrays(np.not_equal, steps.before, steps.after)):
        parts = [part for each in episodes for key, part in each.items() if key == name or name not in each]
        # The first and the last row may be arrays of their own.
        is_still = (
            all((part[1:-1] == part[1:2]).all() for part in parts) and sum(len(part) - 3 for part in parts) >= MIN_STEPS
        )
        if is_still and changes.reshape(len(changes), -1).any(1).mean() > 0.5:
            yield (
                f"the {name} never change within an episode, and the simulator's do. It probably writes each "
                "observation into the same array. Record again, and store a copy at each step."
            )


def _turned_images(demonstrations: FittedDemonstrations, steps: Step) -> Iterator[str]:
    space = demonstrations.env.observation_space
    if not has_images(space):
        return
    recorded = demonstrations.observations(spread_out(np.arange(demonstrations.n_steps), N_IMAGE_STEPS))
    simulated = dict(named_arrays(steps.before))
    for (name, frames), part in zip(named_arrays(recorded), leaves(space), strict=True):
        if not is_image(part):
            continue
        # What stands still does not depend on who plays.
        scene, true_scene = (np.median(spread_out(each, 32), 0) for each in (frames, simulated[name]))
        turns = {"upside down. Reverse their rows": scene[:, ::-1]}
        if len(scene) == 3:
            turns["in the wrong order of colours, such as BGR. Reverse their channels"] = scene[::-1]
        for cause, turned in turns.items():
            if 3 * np.abs(turned - true_scene).mean() < np.abs(scene - true_scene).mean():
                yield f"beside the simulator's frames, the {name} are {cause} with numpy.flip, and save them again."


def _wrong_motion(demonstrations: FittedDemonstrations, steps: Step) -> Iterator[str]:
    env, episodes = demonstrations.env, demonstrations.source[:MAX_EPISODES]
    steps = steps.take(_is_unpadded(steps.first, demonstrations.n_padded))
    if len(steps.done) < MIN_STEPS:
        return
    columns = _own_columns(*(_flat(env.observation_space, batch) for batch in (steps.before, steps.after)))
    lengths = np.array([episode.n_steps for episode in episodes])
    strides = [k for k in STRIDES if np.maximum(lengths // k - 1 - demonstrations.n_padded, 0).sum() >= MIN_STEPS]
    if not (strides and len(columns)):
        return

    def moves(before: Any, actions: np.ndarray | None, after: Any) -> Moves:
        before, after = (_flat(env.observation_space, batch) for batch in (before, after))
        taken = _flat(env.action_space, actions) if actions is not None else before[:, :0]
        return Moves(before[:, -MAX_INPUTS:], taken, (after - before)[:, columns])

    def recorded(stride: int, shift: int = 0) -> Moves:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # They were given when the demonstrations were first fitted.
            read = FittedDemonstrations(Demonstrations.load(episodes, stride=stride), env)
        is_followed = np.append(~read.episode_starts[1:], False)
        rows = np.flatnonzero(is_followed & _is_unpadded(read.episode_starts, read.n_padded))[:N_STEPS]
        actions = None if read.actions is None else read.actions[rows + shift]
        return moves(read.observations(rows), actions, read.next_observations(rows))

    dynamics = Dynamics(moves(steps.before, steps.actions, steps.after))
    as_given = recorded(1)
    misses = {stride: dynamics.unexplained(recorded(stride) if stride > 1 else as_given) for stride in strides}
    gains = {
        stride: float(((th.cat(misses[1]) + 0.05) / (th.cat(miss) + 0.05)).log().mean().exp())
        for stride, miss in misses.items()
        if len(th.cat(miss)) and th.cat(miss).quantile(0.75) < MAX_STILL_UNEXPLAINED
    }
    if (stride := max(gains, key=gains.__getitem__, default=1)) > 1 and gains[stride] > CLEAR_GAIN:
        yield (
            f"it has about {stride} rows for each step of the simulator. "
            f"Join them with Demonstrations.load(source, stride={stride})."
        )
    if episodes.has_actions and dynamics.preference(as_given, recorded(1, shift=1).actions) > CLEAR_PREFERENCE:
        yield (
            "each action is stored with the observation that it led to, and not with the one that it answered. "
            "Move the actions with Demonstrations.load(source, shift=1)."
        )
    # A short clip may lie wholly where the simulator has not been.
    if lengths.sum() >= 4 * MIN_STEPS and _broken_share(misses[1][1], episodes.has_actions) > MAX_UNEXPLAINED:
        yield (
            "the observations do not move as the simulator's do. Either they were saved after VecNormalize or another "
            "wrapper that changes values, or they are in other units, in another order or at another rate. "
            "Record what the bare environment returns, at each of its steps."
        )


def _is_unpadded(first: np.ndarray, n_padded: int) -> np.ndarray:
    """Return which of some consecutive steps come after a stack of frames has filled."""
    steps = np.arange(len(first))
    return steps - np.maximum.accumulate(steps * first) >= n_padded


def _broken_share(misses: Tensor, has_actions: bool) -> float:
    """States alone may come from another body, which shares only some of the laws."""
    return float(len(misses) and (misses.mean() if has_actions else misses.quantile(0.25)))


def _strange_starts(demonstrations: FittedDemonstrations, steps: Step) -> Iterator[str]:
    """A change of scale can leave every law intact. But clips begin elsewhere too, so this is only a doubt."""
    if demonstrations.actions is None or steps.first.sum() < 8:
        return  # Another body may stand taller, and a few episodes do not show every start.
    starts = demonstrations.observations(np.array([episode[0] for episode in demonstrations.episodes(MAX_EPISODES)]))
    simulated = dict(named_arrays(steps.before))
    for name, recorded in named_arrays(starts):
        if recorded.dtype.kind != "f" or recorded.ndim != 2:
            continue
        low, high = simulated[name].min(0), simulated[name].max(0)
        is_outside = (np.abs(recorded - (low + high) / 2) > high - low) & (high > low)
        if is_outside.any(1).all():
            column = int(is_outside.sum(0).argmax())
            start = recorded[is_outside[:, column], column][0]
            yield (
                f"no episode begins as the simulator's do. {name}[{column}] begins at {start:.3g}, where the simulator "
                f"has shown {low[column]:.3g} to {high[column]:.3g}. That is fine for clips from mid-episode. "
                "Otherwise, check the units, and that no wrapper changed the values."
            )


def _flat(space: spaces.Space, batch: Any) -> Tensor:
    """Return all but the images as one table, with discrete values one-hot."""
    parts = zip(leaves(to_tensors(batch, space, th.device("cpu"))), leaves(space), strict=True)
    tables: list[Any] = [
        rows.new_zeros(len(rows), 0) if is_image(part) else preprocess_obs(rows, part) for rows, part in parts
    ]
    return th.cat([table.flatten(1).double() for table in tables], 1)


def _own_columns(before: Tensor, after: Tensor) -> Tensor:
    """Return the inputs whose next value is new: neither a constant, nor a copy of another input now or a step ago."""
    # Equal columns have equal sums under random weights, and others do not.
    weights = np.random.default_rng(0).random((len(before), 1))
    fingerprints = (th.cat([before, after], 1).numpy() * weights).sum(0)
    firsts = np.sort(np.unique(fingerprints, return_index=True)[1]) - before.shape[1]
    return th.from_numpy(firsts[firsts >= 0][-MAX_INPUTS:])
