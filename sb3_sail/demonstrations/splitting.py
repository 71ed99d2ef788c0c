"""The one splitter: from arrays, named by their roles in the vocabulary, to episodes."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from math import prod
from typing import Any

import numpy as np

from sb3_sail.common.nested import map_arrays, take
from sb3_sail.demonstrations import boundaries
from sb3_sail.demonstrations.episode import (
    DemonstrationError,
    Episode,
    as_observations,
    by_path,
    count_rows,
    named_arrays,
    noted,
    one_per_step,
    shape_of,
)
from sb3_sail.demonstrations.episode_rows import Extent, episode_rows
from sb3_sail.demonstrations.vocabulary import FLAGS

RESET_ROW = "the first row holds the reset and a dummy action, so each action was paired with the row before its own"


def split(
    given: Mapping[str, Any], extent: Extent = "any", place: Callable[[int], str] = "row {} (counted from 0)".format
) -> list[Episode]:
    """Cut arrays into episodes. ``place`` says what a message calls a row."""
    arrays = {role: values for role, values in given.items() if values is not None}
    if extent != "one" and (rows := episode_rows(arrays)) is not None:
        return [noted(episode, *notes) for row, kind, notes in rows for episode in split(row, kind)]

    observations = as_observations(arrays.get("observations"))
    steps = _per_step(arrays, extent)
    # An episode may say with one value how it ended.
    ending = {role: bool(arrays[role]) for role in FLAGS if role in arrays and role not in steps}
    extent = "likely one" if ending and extent == "any" else extent
    after = _next_observations(arrays, observations)
    n_rows = count_rows(observations)
    n_steps = len(next(iter(steps.values()), range(n_rows - (extent != "any" and after is None))))
    has_last = n_rows == n_steps + 1 and after is None
    _check_lengths(n_rows, has_last, dict(named_arrays(observations)), steps)
    if n_steps == 0:
        return []
    steps |= {role: (np.arange(n_steps) == n_steps - 1) & value for role, value in ending.items()}
    terminals, timeouts = _merged_flags(steps, n_steps)
    flags = terminals | timeouts
    outcomes = _outcomes(arrays)
    steps |= {role: values[-n_steps:] for role, values in outcomes.items() if len(values) - n_steps in (0, 1)}
    if after is not None:
        boundaries.check_next_observations(observations, after, flags)

    if extent == "one" or (has_last and extent != "any"):
        ends, unsplit = np.arange(n_steps) == n_steps - 1, False
        inferred: dict[str, np.ndarray] = {}
    else:
        ends, unsplit, inferred = boundaries.find_ends(
            observations, after, steps, terminals, timeouts, extent != "any", place
        )
    if has_last and ends[:-1].any():
        _check_lengths(n_rows, False, {}, steps)

    closing = np.zeros_like(ends) if has_last else boundaries.closing_rows(steps, ends)
    inferred["the last row has no action, and was read as the last observation"] = closing
    opens = not (has_last or closing.any()) and after is None and boundaries.opens_with_resets(steps, ends)
    if (extent == "any" or ends[:-1].any()) and not (has_last or closing.any() or opens):
        closing = boundaries.autoreset_rows(observations, after, steps.get("rewards"), flags)
        ends = (ends | closing) & ~np.roll(closing, -1)
        inferred = {note: rows & ~closing for note, rows in inferred.items()}
        inferred["the row after the end flag is an autoreset, and was read as the last observation"] = closing
    last_steps = ends | np.roll(closing, -1)
    if "episode" in steps:
        boundaries.check_flags(observations, flags, last_steps, place)
    inferred["an end flag is on before the last step, and was not taken for an end"] = flags & ~last_steps
    inferred[RESET_ROW] = ends & opens
    inferred = {note: rows for note, rows in inferred.items() if rows.any()}

    stops = np.flatnonzero(ends) + 1
    lasts = stops - 1 - closing[stops - 1]
    terminated = terminals[lasts] | terminals[stops - 1]
    if "terminals" not in steps:
        for role, values in outcomes.items():
            if role in steps:
                terminated |= (steps[role][lasts] | steps[role][stops - 1]) & ~timeouts[lasts]
            elif len(values) == len(stops):
                terminated |= values & ~timeouts[lasts]

    episodes = []
    for start, last, stop, ended in zip(np.append(0, stops[:-1]), lasts, stops, terminated, strict=True):
        seen = take(observations, slice(start, stop + has_last))
        taken = slice(start + opens, last + 1)
        if after is not None and not closing[stop - 1]:
            seen = map_arrays(lambda *parts: np.concatenate(parts), seen, take(after, slice(stop - 1, stop)))
        actions, rewards = (steps[role][taken] if role in steps else None for role in ("actions", "rewards"))
        notes = tuple(note for note, rows in inferred.items() if rows[start:stop].any())
        n_taken = taken.stop - taken.start
        episodes.append(Episode(seen, actions, rewards, ended, n_taken, unsplit and not has_last, inferred=notes))
    return episodes


def cut_at(episode: Episode, time_limit: int) -> list[Episode]:
    """The episodes that a time limit made of steps in which its resets go unmarked."""

    def leaps_every(period: int) -> bool:
        lasts = np.arange(period, episode.n_steps, period) - 1 - max(-episode.shift, 0)
        return len(lasts) > 0 and boundaries.resets_after(episode.observations, lasts)

    if episode.n_steps <= time_limit:
        return [episode]
    # A log of the actions that led to each observation may have one more row in each episode, for the reset.
    period = time_limit + (episode.shift > 0 and leaps_every(time_limit + 1))
    if not (episode.unsplit or leaps_every(period)):
        return [episode]
    pieces = []
    for start in range(0, episode.n_steps, period):
        is_last = start + period >= episode.n_steps
        # A shift has paired the last steps before a reset with rows from after it.
        stop = min(start + period - abs(episode.shift), episode.n_steps)
        actions, rewards = (None if rows is None else rows[start:stop] for rows in (episode.actions, episode.rewards))
        seen = take(episode.observations, slice(start, None if is_last else stop + (episode.shift > 0)))
        piece = replace(
            episode, observations=seen, actions=actions, rewards=rewards, n_steps=stop - start, unsplit=False
        )
        if not is_last:
            note = f"no end is marked, so it was cut at the time limit of {time_limit} steps"
            piece = noted(replace(piece, terminated=False, ending_stated=False), note)
        pieces.append(piece)
    return pieces


def _per_step(arrays: Mapping[str, Any], extent: Extent) -> dict[str, np.ndarray]:
    steps = {"actions": _one_action(arrays["actions"])} if "actions" in arrays else {}
    for role in (*FLAGS, "rewards", *(() if extent == "one" else ("episode", "step", "episode_ends"))):
        if role in arrays and (role == "rewards" or shape_of(arrays[role])):
            steps[role] = one_per_step(arrays[role], role)
    for role in steps.keys() & {*FLAGS, "episode_ends"}:
        if len(wrong := np.flatnonzero((steps[role] != 0) & (steps[role] != 1))):
            value = steps[role][wrong[0]]
            raise DemonstrationError(f"the {role} hold {value} in row {wrong[0]}. Give booleans, or 0 and 1.")
        steps[role] = steps[role].astype(bool)
    return steps


def _one_action(values: Any) -> np.ndarray:
    actions = as_observations(values, "actions")
    parts = by_path(actions) or {"": actions}
    if len(parts) > 1:
        raise DemonstrationError(
            f"the actions are a group with the parts {list(parts)}. Choose the one that the environment takes, or join "
            "them with numpy.column_stack, and pass that array to Demonstrations.from_arrays."
        )
    return next(iter(parts.values()))


def _outcomes(arrays: Mapping[str, Any]) -> dict[str, np.ndarray]:
    """True for each step or episode that reached a goal or has no future. Other uses of these names are ignored."""
    outcomes = {}
    for role, final in (("success", 1), ("discount", 0)):
        if role in arrays and prod(shape_of(arrays[role])[1:]) == 1:
            outcomes[role] = np.ravel(arrays[role]) == final
    return outcomes


def _next_observations(arrays: Mapping[str, Any], observations: Any) -> Any:
    if "next_observations" not in arrays:
        return None
    after = as_observations(arrays["next_observations"], "next_observations")
    shapes = [map_arrays(np.shape, part) for part in (observations, after)]
    if shapes[0] != shapes[1]:
        raise DemonstrationError(
            f"the observations have shape {shapes[0]} and the next_observations {shapes[1]}. Give one of each per step."
        )
    return after


def _check_lengths(n_rows: int, has_last: bool, seen: dict[str, np.ndarray], steps: dict[str, np.ndarray]) -> None:
    for name, array in (seen | steps).items():
        if len(array) != n_rows - (has_last and name in steps):
            raise DemonstrationError(
                f"there are {n_rows} observations against {len(array)} {name}. Give one of each per step; "
                "the last observations of episodes belong in next_observations."
            )


def _merged_flags(steps: dict[str, np.ndarray], n_steps: int) -> tuple[np.ndarray, np.ndarray]:
    """Terminals and timeouts. ``dones`` is set for both, so it means whichever the other flags leave."""
    timeouts, dones = (steps.get(role, np.zeros(n_steps, dtype=bool)) for role in ("timeouts", "dones"))
    terminals = steps.get("terminals", dones & ~timeouts)
    return terminals, timeouts | (dones & ~terminals)
