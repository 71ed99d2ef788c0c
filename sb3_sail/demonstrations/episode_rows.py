"""Arrays that say outright what their episodes are: by a row for each, or by a list of their ends or lengths."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from sb3_sail.demonstrations.episode import DemonstrationError, as_observations, as_rows, shape_of, take_rows
from sb3_sail.demonstrations.vocabulary import FLAGS

# Fewer entries than this in a row of actions are more likely the parts of one action than the steps of an episode.
_FEWEST_STEPS = 8
_DATA = ("observations", "next_observations", "actions", "rewards", *FLAGS)


def episode_rows(arrays: Mapping[str, Any]) -> Iterator[dict[str, Any]] | None:
    """The arrays of each episode, or None if they are steps that have yet to be split."""
    data = {role: arrays[role] for role in _DATA if role in arrays}
    lengths = np.ravel(arrays["lengths"]).astype(int) if shape_of(arrays.get("lengths")) else None
    if holds_episodes(arrays):
        return _rows(data, lengths)
    if shape_of(arrays.get("episode_ends")) and np.max(arrays["episode_ends"], initial=0) > 1:
        lengths = np.diff(np.ravel(arrays["episode_ends"]).astype(int), prepend=0)
    # A table may repeat its episode's length in every row.
    return None if lengths is None or len(lengths) == shape_of(data.get("observations"))[0] else _slices(data, lengths)


def holds_episodes(arrays: Mapping[str, Any]) -> bool:
    """Whether the first axis counts episodes, and the second their steps."""
    observations = arrays.get("observations")
    seen, actions = shape_of(observations), shape_of(arrays.get("actions"))
    if len(seen) < 2:
        return False
    shapes = [shape_of(arrays[role]) for role in ("rewards", *FLAGS) if role in arrays]
    matching = [len(shape) > 1 and shape[0] == seen[0] and seen[1] - shape[1] in (0, 1) for shape in [actions, *shapes]]
    if not (matching[0] if actions else len(seen) > 2):
        return False
    if any(matches and shape[1] > 1 for matches, shape in zip(matching[1:], shapes, strict=True)):
        return True
    if _is_ragged(observations) or (shape_of(arrays.get("lengths")) == seen[:1] and np.max(arrays["lengths"]) > 1):
        return True
    if not actions or len(seen) == 2:
        return False
    if "rewards" in arrays or (shapes and seen[1] == actions[1]):  # One value for each episode, or for each step.
        return actions[1] >= _FEWEST_STEPS and _is_smoother(observations, along=1)
    return actions[1] >= (2 if len(actions) > 2 else _FEWEST_STEPS)


def _is_ragged(values: Any) -> bool:
    if isinstance(values, Mapping):
        return any(map(_is_ragged, values.values()))
    is_listed = isinstance(values, list | tuple) or getattr(values, "dtype", None) == np.dtype(object)
    return is_listed and len({shape_of(row)[:1] for row in values}) > 1


def _rows(data: dict[str, Any], lengths: np.ndarray | None) -> Iterator[dict[str, Any]]:
    n_episodes, width = shape_of(data["observations"])[:2]
    for role, values in (data if lengths is None else data | {"lengths": lengths}).items():
        if shape_of(values)[:1] != (n_episodes,):
            raise DemonstrationError(f"there are {n_episodes} episodes, but the {role} have shape {shape_of(values)}.")
    is_block = not _is_ragged(data["observations"])
    if lengths is None and n_episodes > width and _is_smoother(data["observations"], along=0):
        raise DemonstrationError(
            f"the observations have shape {data['observations'].shape} and look like (steps, environments, ...). "
            "Give a list with a dict of arrays for each environment."
        )
    for index in range(n_episodes):
        row = take_rows(data, index)
        length = lengths[index] if lengths is not None else _unpadded_length(row) if is_block else None
        if length is not None:
            n_stored = min(shape_of(values)[0] for role, values in row.items() if role not in FLAGS)
            if not 0 < length <= n_stored:
                raise DemonstrationError(f"the lengths give episode {index} {length} steps, but it has {n_stored}.")
            padding = slice(length - n_stored or None)
            row = {role: take_rows(values, padding) if shape_of(values) else values for role, values in row.items()}
            row.setdefault("timeouts", np.zeros(length))  # Counts the steps, where there are only observations.
        yield row


def _unpadded_length(row: dict[str, Any]) -> int | None:
    """Rows of one size are often padded with zeros after the flag that ends the episode."""
    flags = [np.ravel(row[role]) != 0 for role in ("terminals", "timeouts", "dones") if shape_of(row.get(role))]
    if not flags or not (flagged := np.any(flags, axis=0))[:-1].any():
        return None
    length = int(flagged.argmax()) + 1
    rest = [np.nan_to_num(as_rows(row[role], role)[length:]) for role in ("actions", "rewards") if role in row]
    tail = take_rows(as_observations(row["observations"]), slice(length + 1, None))
    rest += [np.nan_to_num(part) for part in (tail.values() if isinstance(tail, dict) else [tail])]
    if not any(part.any() for part in rest):
        return length
    if not flagged[-1] and not (flagged[1:] & flagged[:-1]).any():
        raise DemonstrationError(
            f"the arrays have a row for each episode, but a row goes on after its end at step {length - 1}. "
            "If it is padded, add 'lengths'. If it holds several episodes, give one row per step."
        )
    return None


def _is_smoother(observations: Any, along: int) -> bool:
    """Whether they change much less along one of the first two axes than along the other, as they do in time."""
    if not isinstance(observations, np.ndarray) or observations.dtype.kind != "f" or min(observations.shape[:2]) < 2:
        return False
    this, other = (np.abs(np.diff(observations[:64, :64], axis=axis)).mean() for axis in (along, 1 - along))
    return bool(0 < 2 * this < other)


def _slices(data: dict[str, Any], lengths: np.ndarray) -> Iterator[dict[str, Any]]:
    data = {role: as_observations(values, role) for role, values in data.items()}
    stops, counts = np.cumsum(lengths), {role: shape_of(values)[0] for role, values in data.items()}
    n_steps = int(lengths.sum())
    for role, count in counts.items():
        other = n_steps + len(lengths) if role == "observations" else len(lengths) if role in FLAGS else n_steps
        if count not in (n_steps, other) or (lengths < 1).any():
            raise DemonstrationError(
                f"the episodes end before the rows {stops.tolist()}, but there are {count} {role}. "
                "Give rising episode_ends, each the row after an episode's last, or lengths that add up."
            )
    for index, (start, stop) in enumerate(zip(stops - lengths, stops, strict=True)):
        # Each array has a row for each step, for each episode, or for each step and each last observation.
        rows = {len(lengths): index, n_steps + len(lengths): slice(start + index, stop + index + 1)}
        rows[n_steps] = slice(start, stop)
        yield {"timeouts": np.zeros(stop - start)} | {role: take_rows(data[role], rows[counts[role]]) for role in data}
