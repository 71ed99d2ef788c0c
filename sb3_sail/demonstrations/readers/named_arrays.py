"""Arrays under the names that D4RL, Gymnasium and their kin give them, wherever they are stored."""

import warnings
from collections.abc import Collection, Mapping
from typing import Any

from sb3_sail.demonstrations.episode import DemonstrationError, Episode, as_observations, count_rows
from sb3_sail.demonstrations.splitting import split_steps

_NAMES = {
    "observations": ("observations", "obs", "observation", "states"),
    "actions": ("actions", "acts", "action"),
    "rewards": ("rewards", "rews", "reward"),
    "next_observations": ("next_observations", "next_obs", "next_observation", "next_states"),
    "terminals": ("terminals", "terminations", "terminated", "terminal", "dones", "done"),
    "timeouts": ("timeouts", "truncations", "truncated"),
    "episode_starts": ("episode_starts",),
}
_NEVER_ACTIONS = ("infos", "info", "metadata")


def choose_keys(keys: Collection[str]) -> dict[str, str]:
    """For each argument of ``split_steps`` that the source has, its key there."""
    chosen = {}
    for argument, names in _NAMES.items():
        if found := [name for name in names if name in keys]:
            chosen[argument] = found[0]
    if "observations" not in chosen:
        raise DemonstrationError(
            f"found the keys {list(keys)}, but expected 'observations' and optionally {list(_NAMES)[1:]}. "
            "Rename them, or pass the arrays to Demonstrations.from_arrays."
        )
    unused = [key for key in keys if key not in (*chosen.values(), *_NEVER_ACTIONS)]
    if "actions" not in chosen and unused:
        warnings.warn(
            f"The demonstrations have no key 'actions', so only states are read. Unused: {unused}.", stacklevel=2
        )
    return chosen


def read_dict(arrays: Mapping[str, Any]) -> list[Episode]:
    """A dict with one row per step, or with one episode."""
    values = {argument: arrays[key] for argument, key in choose_keys(arrays).items() if arrays[key] is not None}
    # An episode may say with one value how it ended.
    ending = {name: values.pop(name) for name in ("terminals", "timeouts") if _is_scalar(values.get(name, []))}
    if any(name in values for name in ("terminals", "timeouts", "episode_starts")):
        if ending:
            raise DemonstrationError(
                f"the {next(iter(ending))} are one value, but other flags are not. Give one per step."
            )
        return split_steps(**values)
    terminated = bool(ending.get("terminals", False))
    observations = as_observations(values.get("observations"))
    if "next_observations" not in values:
        return [Episode(observations, values.get("actions"), values.get("rewards"), terminated)]
    n_steps = count_rows(observations)
    return split_steps(**values, terminals=[terminated and step == n_steps - 1 for step in range(n_steps)])


def _is_scalar(value: Any) -> bool:
    return isinstance(value, int | float) or getattr(value, "ndim", None) == 0
