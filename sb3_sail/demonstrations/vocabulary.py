"""The names under which every format may store its arrays or columns."""

import re
import warnings
from collections.abc import Collection

from sb3_sail.demonstrations.episode import DemonstrationError

# Each role, and its other names. Where a source has several of them, the first is read.
_OTHER_NAMES = {
    "observations": "obs observation states state observation.state",
    "next_observations": "next_obs next_observation next_states next_state",
    "actions": "acts action acs",
    "rewards": "rews reward next.reward",
    "terminals": "terminations terminated terminal is_terminal next.terminated",
    "timeouts": "truncations truncated timeout next.truncated",
    "dones": "done next.done",
    "episode_starts": "episode_start is_first",
    "episode_terminals": "",
    "is_last": "",
    "episode": "episode_id episode_index episode_ids",
    "step": "frame_index",
    "episode_ends": "",
    "lengths": "episode_lengths",
    "success": "is_success successes next.success",
    "discount": "discounts",
    "mask": "masks existence_mask attention_mask valid_mask valid is_valid",
    "is_pad": "is_padding padding_mask pad_mask",
}
NAMES = {
    role: tuple(prefix + name for prefix in ("", "expert_", "demo_") for name in (role, *others.split()))
    for role, others in _OTHER_NAMES.items()
}
FLAGS = ("terminals", "timeouts", "dones", "episode_starts", "episode_terminals", "is_last")
# Names that also serve for other things. They count only where their arrays have a fitting shape.
HINTS = ("success", "discount", "mask", "is_pad")


def normal(name: object) -> str:
    return "_".join(str(name).casefold().replace("-", " ").split())


def natural_order(name: object) -> list:
    """A sorting key that puts run2 before run10."""
    return [int(part) if index % 2 else part for index, part in enumerate(re.split(r"(\d+)", str(name)))]


def find_keys(keys: Collection[str]) -> dict[str, str]:
    """The key of each role that is among them."""
    known = {normal(key): key for key in keys}
    return {role: known[name] for role, names in NAMES.items() for name in reversed(names) if name in known}


def choose_keys(keys: Collection[str]) -> dict[str, str]:
    """As ``find_keys``, for a source that must hold observations."""
    chosen = find_keys(keys)
    if "observations" not in chosen:
        raise DemonstrationError(
            f"found the keys {list(keys)}, but expected 'observations' and optionally 'actions', 'rewards', "
            "'next_observations', 'terminals' and 'timeouts'. Rename them, or use Demonstrations.from_arrays."
        )
    unused = [key for key in keys if key not in (*chosen.values(), "infos", "info", "metadata")]
    if "actions" not in chosen and unused:
        warnings.warn(f"There is no key 'actions', so only states are read. Unused: {unused[:20]}.", stacklevel=2)
    warn_of_other_features(chosen["observations"], unused)
    return chosen


def warn_of_other_features(read: str, unused: Collection[str]) -> None:
    if others := [name for name in unused if str(name).startswith("observation.")]:
        warnings.warn(f"Only {read!r} is read as the observation, and not {others[:20]}.", stacklevel=3)
