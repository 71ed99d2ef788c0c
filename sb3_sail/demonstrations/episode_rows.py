"""Arrays that say outright what their episodes are: by a row for each, or by a list of their ends or lengths."""

import warnings
from collections.abc import Iterator, Mapping
from typing import Any, Literal

import numpy as np

from sb3_sail.common.nested import map_arrays, take
from sb3_sail.demonstrations.episode import DemonstrationError, as_observations, named_arrays, shape_of
from sb3_sail.demonstrations.vocabulary import FLAGS, HINTS

# What arrays hold: any number of episodes, exactly one, or one unless they clearly show more, as a dict in a list.
Extent = Literal["any", "one", "likely one"]
# Some arrays, what they hold, and what was inferred to get them.
Part = tuple[dict[str, Any], Extent, list[str]]

# Fewer entries than this in a row of actions are more likely the parts of one action than the steps of an episode.
_FEWEST_STEPS = 8
_SAMPLED = 64
_ROUGH = 0.6
_SURPLUS = ((0, 0), (0, 1), (1, 0))
_DATA = ("observations", "next_observations", "actions", "rewards", *FLAGS)


def episode_rows(arrays: Mapping[str, Any]) -> Iterator[Part] | None:
    """The arrays of each episode, or None if they are steps that have yet to be split."""
    data = {role: arrays[role] for role in _DATA if role in arrays}
    hints = {role: arrays[role] for role in HINTS if role in arrays and not isinstance(arrays[role], Mapping)}
    lengths = np.ravel(arrays["lengths"]).astype(int) if shape_of(arrays.get("lengths")) else None
    if holds_episodes(arrays):
        return _rows(data, hints, lengths)
    if shape_of(arrays.get("episode_ends")) and np.max(arrays["episode_ends"], initial=0) > 1:
        lengths = np.diff(np.ravel(arrays["episode_ends"]).astype(int), prepend=0)
    # A table may repeat its episode's length in every row.
    if lengths is None or len(lengths) == shape_of(data.get("observations"))[0]:
        return None
    return _slices(data, hints, lengths)


def holds_episodes(arrays: Mapping[str, Any]) -> bool:
    """Whether the first axis counts episodes, and the second their steps."""
    observations = arrays.get("observations")
    seen, actions = shape_of(observations), shape_of(arrays.get("actions"))
    if len(seen) < 2:
        return False
    shapes = [shape_of(arrays[role]) for role in ("rewards", *FLAGS) if role in arrays]
    # Whichever axis counts the steps may have one more observation.
    matching = [(seen[0] - s[0], seen[1] - s[1]) in _SURPLUS if len(s) > 1 else False for s in [actions, *shapes]]
    if actions[:1] == (seen[0] - 1,) and not is_time_major(observations):
        return False
    if not (matching[0] if actions else len(seen) > 2):
        return False
    if any(matches and shape[1] > 1 for matches, shape in zip(matching[1:], shapes, strict=True)):
        return True
    if actions and seen[1] > 1 and seen[:2] in (shape_of(arrays.get(role)) for role in ("mask", "is_pad")):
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


def is_time_major(observations: Any) -> bool:
    """Whether they follow on from each other along the first axis, as steps do, and along the second do not."""
    if len(shape := shape_of(observations)) < 2 or shape[0] < _FEWEST_STEPS or _is_ragged(observations):
        return False
    first = take(dict(observations) if isinstance(observations, Mapping) else observations, slice(_SAMPLED))
    arrays = [array[:, :_SAMPLED] for _, array in named_arrays(as_observations(first)) if array.ndim > 1]
    if any(array.dtype.kind not in "biuf" or array.shape[:2] != arrays[0].shape[:2] for array in arrays):
        return False
    columns = [array.reshape(*array.shape[:2], -1) for array in arrays]
    sample = np.nan_to_num(np.dstack([part[..., :: 1 + part.shape[2] // _SAMPLED] for part in columns]).astype(float))

    def roughness(axis: int) -> np.ndarray:
        """Von Neumann's ratio: about 1 for any values in a random order, and near 0 along a smooth path."""
        if not (moves := np.ptp(sample, axis=axis).any(axis=0)).any():
            return np.array(np.nan)
        gaps = np.square(np.diff(sample[..., moves], axis=axis)).mean(axis=(0, 1))
        ratios = gaps / sample[..., moves].var(axis=axis, ddof=1).mean(axis=0) / 2
        # The smoothest columns count apart, since speeds that swing at every step would hide smooth positions.
        return np.array([ratios.mean(), np.quantile(ratios, 0.25)])

    along, across = roughness(0), roughness(1)
    return bool(((across > _ROUGH) & (along < _ROUGH * np.minimum(across, 1))).any())


def _rows(data: dict[str, Any], hints: dict[str, Any], lengths: np.ndarray | None) -> Iterator[Part]:
    n_episodes, width = shape_of(data["observations"])[:2]
    is_block, notes = not _is_ragged(data["observations"]), []
    if is_swapped := (lengths is None or len(lengths) == width) and is_time_major(data["observations"]):
        data, hints = (map_arrays(_swapped, as_observations(part)) if part else {} for part in (data, hints))
        notes.append(f"the axes were read as (steps, episodes, ...), with {n_episodes} rows of {width}")
        n_episodes = width
    elif lengths is None and n_episodes > width and _is_smoother(data["observations"], along=0):
        raise DemonstrationError(
            f"the observations have shape {data['observations'].shape} and look like (steps, environments, ...). "
            "Give a list with a dict of arrays for each environment."
        )
    for role, values in (data if lengths is None else data | {"lengths": lengths}).items():
        if shape_of(values)[:1] != (n_episodes,):
            raise DemonstrationError(f"there are {n_episodes} episodes, but the {role} have shape {shape_of(values)}.")
    hints = {role: values for role, values in hints.items() if shape_of(values)[:1] == (n_episodes,)}
    mask = _mask(hints, data["observations"]) if is_block and lengths is None else None
    for index in range(n_episodes):
        row = take(data, index)
        n_stored = min(shape_of(values)[0] for role, values in row.items() if role not in FLAGS)
        start, stop = 0, None if lengths is None else lengths[index]
        if mask is not None:
            real = np.flatnonzero(mask[index])
            if not len(real):
                continue
            start, stop = real[0], real[-1] + 1 - (len(mask[index]) - n_stored)
            if (np.diff(real) > 1).any():
                raise DemonstrationError(f"the mask of episode {index} has gaps. If it marks no padding, leave it out.")
        elif lengths is None and is_block:
            stop = _unpadded_length(row, n_stored, may_go_on=is_swapped)
        row |= take(hints, index)
        if stop is None or (is_swapped and lengths is None and stop - start == n_stored):
            yield row, "any" if is_swapped else "one", notes
            continue
        if not start < stop <= n_stored:
            raise DemonstrationError(f"the lengths give episode {index} {stop} steps, but it has {n_stored}.")
        kept = slice(start, stop - n_stored or None)
        row = {role: take(values, kept) if shape_of(values) else values for role, values in row.items()}
        row.setdefault("timeouts", np.zeros(stop - start))  # Counts the steps, where there are only observations.
        yield row, "one", notes + ["rows of padding were dropped"] * int(lengths is None and stop - start < n_stored)


def _swapped(array: np.ndarray) -> np.ndarray:
    return array.swapaxes(0, 1) if array.ndim > 1 else array


def _mask(hints: dict[str, Any], observations: Any) -> np.ndarray | None:
    """True at the real steps of each episode."""
    width = shape_of(observations)[1]
    for role, real in (("mask", 1), ("is_pad", 0)):
        if shape_of(hints.get(role))[1:] in ((width,), (width - 1,), (width, 1), (width - 1, 1)):
            mask = np.reshape(hints[role], (len(hints[role]), -1)) == real
            # Libraries disagree on which way round a padding mask goes, but padding is the part that never changes.
            moves = np.array([_moves(take(observations, index)) for index in range(min(len(mask), _SAMPLED))])
            # Where there is one more observation than the mask has steps, the last one lies among the padding.
            in_real, in_padding = (
                (moves[:, : side.shape[1] - 1] & side[:, 1:] & side[:, :-1]).sum(axis=1).max() > width - side.shape[1]
                for side in (mask[:_SAMPLED], ~mask[:_SAMPLED])
            )
            mask = ~mask if in_padding and not in_real else mask
            # Some code calls "not done" a mask, and that is off at the last step alone.
            return None if mask[:, :-1].all() or not mask.any() else mask
    return None


def _unpadded_length(row: dict[str, Any], n_stored: int, may_go_on: bool) -> int | None:
    """Rows of one size are often padded with zeros or NaN, after the flag that ends the episode if there is one."""
    seen = [array for _, array in named_arrays(as_observations(row["observations"]))]
    logged = [as_observations(row[role], role) for role in ("actions", "rewards") if role in row]
    n_seen = max(map(_n_filled, seen))
    n_logged = max((_n_filled(array) for part in logged for _, array in named_arrays(part)), default=0)
    flags = [np.ravel(row[role]) != 0 for role in ("terminals", "timeouts", "dones") if shape_of(row.get(role))]
    if not flags or not (flagged := np.any(flags, axis=0))[:-1].any():
        length = max(n_seen - (len(seen[0]) - n_stored), n_logged)
        # A lone discrete observation is often zero in earnest.
        is_telling = seen[0].dtype.kind == "f" or sum(array[0].size for array in seen) > 2
        if is_telling and 0 < length < n_stored:
            return length
        if is_telling and n_stored >= _FEWEST_STEPS and not _moves(row["observations"], slice(-3, None)).any():
            warnings.warn(
                "An episode ends in observations that do not change. If they are padding, add the key 'lengths'.",
                stacklevel=1,
            )
        return None
    length = int(flagged.argmax()) + 1
    if n_logged <= length and n_seen <= length + 1:
        return length
    if flagged[length:].all() and not _moves(row["observations"], slice(length + len(seen[0]) - n_stored, None)).any():
        return length
    if not (may_go_on or flagged[-1] or (flagged[1:] & flagged[:-1]).any()):
        raise DemonstrationError(
            f"the arrays have a row for each episode, but a row goes on after its end at step {length - 1}. "
            "If it is padded, add 'lengths'. If it holds several episodes, give one row per step."
        )
    return None


def _moves(observations: Any, rows: slice = slice(None)) -> np.ndarray:
    """Whether each of those rows of an episode, from the second on, differs from the one before."""
    arrays = [np.nan_to_num(array[rows]) for _, array in named_arrays(as_observations(observations))]
    return np.any([(array[1:] != array[:-1]).any(axis=tuple(range(1, array.ndim))) for array in arrays], axis=0)


def _n_filled(array: np.ndarray) -> int:
    """The number of rows, without those at the end that hold only zeros or NaN."""
    if np.nan_to_num(array[-1:]).any():
        return len(array)
    return len(np.trim_zeros(np.nan_to_num(array).reshape(len(array), -1).any(axis=1), "b"))


def _is_smoother(observations: Any, along: int) -> bool:
    """Whether they change much less along one of the first two axes than along the other, as they do in time."""
    if not isinstance(observations, np.ndarray) or observations.dtype.kind != "f" or min(observations.shape[:2]) < 2:
        return False
    this, other = (np.abs(np.diff(observations[:64, :64], axis=axis)).mean() for axis in (along, 1 - along))
    return bool(0 < 2 * this < other)


def _slices(data: dict[str, Any], hints: dict[str, Any], lengths: np.ndarray) -> Iterator[Part]:
    n_steps = int(lengths.sum())
    hints = {role: values for role, values in hints.items() if shape_of(values)[:1] in ((n_steps,), lengths.shape)}
    data = {role: as_observations(values, role) for role, values in (data | hints).items()}
    stops, counts = np.cumsum(lengths), {role: shape_of(values)[0] for role, values in data.items()}
    for role, count in counts.items():
        other = n_steps + len(lengths) if role == "observations" else len(lengths) if role in FLAGS + HINTS else n_steps
        if count not in (n_steps, other) or (lengths < 1).any():
            raise DemonstrationError(
                f"the episodes end before the rows {stops.tolist()}, but there are {count} {role}. "
                "Give rising episode_ends, each the row after an episode's last, or lengths that add up."
            )
    for index, (start, stop) in enumerate(zip(stops - lengths, stops, strict=True)):
        # Each array has a row for each step, for each episode, or for each step and each last observation.
        rows = {len(lengths): index, n_steps + len(lengths): slice(start + index, stop + index + 1)}
        rows[n_steps] = slice(start, stop)
        part = {role: take(data[role], rows[counts[role]]) for role in data}
        yield {"timeouts": np.zeros(stop - start)} | part, "one", []
