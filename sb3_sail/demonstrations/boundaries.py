"""Where episodes end in arrays with one row per step, and which rows are no steps."""

from collections.abc import Callable
from typing import Any

import numpy as np

from sb3_sail.common.nested import map_arrays
from sb3_sail.demonstrations.episode import DemonstrationError, count_rows, named_arrays

_ROWS_COMPARED_AT_ONCE = 1024
_ROWS_SAMPLED = 64
# A reset moves the observation at least this many times as far as a step does.
_FAR = 4
# A column that moves by less than this share of its range counts as still.
_STILL = 0.01
# Fewer rewards than this may all differ from zero by chance.
_TELLING_COUNT = 8


def find_ends(
    observations: Any,
    after: Any,
    steps: dict[str, np.ndarray],
    terminals: np.ndarray,
    timeouts: np.ndarray,
    likely_one: bool,
    place: Callable[[int], str],
) -> tuple[np.ndarray, bool, dict[str, np.ndarray]]:
    """True in each episode's last row; whether resets at a time limit may be unmarked; and inferred ends by kind."""
    ends = np.zeros_like(terminals)
    inferred = {}
    if "episode" in steps:
        ends[:-1] = steps["episode"][1:] != steps["episode"][:-1]
        firsts = np.flatnonzero(np.append(True, ends[:-1]))
        repeats = np.delete(firsts, np.unique(steps["episode"][firsts], return_index=True)[1])
        _refuse(repeats, place, "goes back to an earlier episode. Give each its own name, and sort the rows by it.")
        unsplit = False
    else:
        marks = [steps[role] for role in ("episode_terminals", "is_last", "episode_ends") if role in steps]
        marks += [np.roll(steps["episode_starts"], -1)] if "episode_starts" in steps else []
        ends |= np.any(marks, axis=0)
        unmarked = np.append(~(ends | terminals | timeouts)[:-1], False)
        if "step" in steps:
            restarts = (steps["step"] == steps["step"].min()) & (steps["step"] < np.roll(steps["step"], 1))
            inferred["the steps are counted anew"] = np.roll(restarts, -1)
        if after is not None:
            inferred["next_observations differs from the following row"] = find_jumps(observations, after)
        ends |= np.any(list(inferred.values()), axis=0)
        ends[-1] = False
        unsplit = not (marks or "step" in steps or likely_one or ends.any() or timeouts[:-1].any())
        inferred = {f"no end is marked, so it ends where {why}": rows & unmarked for why, rows in inferred.items()}
        if "success" in steps and unsplit and after is None and not terminals[:-1].any():
            ends = _resets_after_success(observations, steps["success"])
            inferred["no end is marked, so it ends where a success goes off and a reset seems to follow"] = ends.copy()
            goes_off = np.append(steps["success"][:-1] & ~steps["success"][1:], False)
            inferred["a success goes off where no reset shows, and was not taken for an end"] = goes_off & ~ends
        # With next observations that never jump, a dict in a list is one episode whatever its flags say.
        if ends.any() or after is None or not likely_one:
            ends |= _flagged_ends(observations, timeouts, ends, likely_one or bool(ends.any()))
            lengths = np.diff(np.flatnonzero(ends), prepend=-1)
            are_regular = len(lengths) > 1 and (lengths == lengths[0]).all()
            shown = likely_one or are_regular or (ends & ~timeouts).any()
            ends |= _flagged_ends(observations, terminals, ends, shown)
    ends[-1] = True
    if "step" in steps:
        disordered = np.flatnonzero((steps["step"][1:] <= steps["step"][:-1]) & ~ends[:-1]) + 1
        _refuse(disordered, place, "has a step that does not follow the row before. Sort the rows, and delete repeats.")
    return ends, unsplit, inferred


def _resets_after_success(observations: Any, success: np.ndarray) -> np.ndarray:
    """A success may stay on or flicker while its episode goes on, so it ends one only where it goes off at a reset."""
    ends = np.zeros_like(success)
    rows = np.flatnonzero(success[:-1] & ~success[1:])
    if len(rows):
        moved, *usual = (_gaps(observations, rows + by, rows + by + 1).sum(axis=1) for by in (0, -2, -1, 1, 2))
        leaps = _leaps(observations, rows) > _FAR
        ends[rows] = leaps & (moved > _FAR / 2 * np.max(usual, axis=0))  # At a contact, only some columns leap.
        # Where it mostly marks ends, or never stays on, the benefit of the doubt goes the other way.
        if leaps.mean() > 0.5 or (success[-1] and success.sum() == len(rows) + 1):
            ends[rows] |= ~goes_on(observations, rows)
    return ends


def check_next_observations(observations: Any, after: Any, flags: np.ndarray) -> None:
    """Refuse next observations that repeat their own row, though the following row has moved on."""
    rows = np.flatnonzero(~flags[:-1])[:_ROWS_SAMPLED]

    def equal(one: np.ndarray, other: np.ndarray) -> np.ndarray:
        return (one == other).all(axis=tuple(range(1, one.ndim)))

    seen, later = (dict(named_arrays(part)) for part in (observations, after))
    repeats = np.array([equal(seen[name][rows], later[name][rows]) for name in seen])
    stuck = repeats & [~equal(seen[name][rows], seen[name][rows + 1]) for name in seen]
    # One key alone, such as a goal, may rightly change only at resets.
    if stuck.sum(axis=1).max() > (1 if repeats.all() else max(len(rows) / 2, 1)):
        raise DemonstrationError(
            "the next_observations equal the observations of their own rows, so the environment reused its array. "
            "Record again, and copy each observation before the next step."
        )


def check_flags(observations: Any, flags: np.ndarray, ends: np.ndarray, place: Callable[[int], str]) -> None:
    """Refuse a lone end flag in the middle of a named episode: either it or the name is wrong."""
    if not _stays_on(observations, flags, ends):
        strays = np.flatnonzero(flags & ~np.roll(flags, -1) & ~ends)
        _refuse(strays, place, "is marked as an end, but its episode goes on. Mend the flag or the episode's name.")


def closing_rows(steps: dict[str, np.ndarray], ends: np.ndarray) -> np.ndarray:
    """Last rows that hold only an observation: their action is blank or, under RLDS's ``is_last``, always zero."""
    closing = np.zeros_like(ends)
    if "actions" in steps and steps["actions"].dtype.kind in "biuf":
        rows = np.flatnonzero(ends & ~np.roll(ends, 1))
        actions = steps["actions"][rows]
        closing[rows] = np.isnan(actions).all(axis=tuple(range(1, actions.ndim)))
        if "is_last" in steps and len(rows := rows[steps["is_last"][rows]]):
            closing[rows] |= not any(steps[role][rows].any() for role in ("actions", "rewards") if role in steps)
    return closing


def opens_with_resets(steps: dict[str, np.ndarray], ends: np.ndarray) -> bool:
    """Whether each first row holds a reset with a dummy action, so that later rows hold the action that led to them."""
    firsts = np.roll(ends, 1)
    if "actions" not in steps or (firsts & ends).any():
        return False
    logged = [steps[role] for role in ("actions", "rewards") if role in steps]
    if any(array.dtype.kind not in "iuf" or np.nan_to_num(array[firsts]).any() for array in logged):
        return False
    if np.isnan(steps["actions"][firsts]).all():
        return True
    if "discount" in steps or steps.keys() >= {"episode_starts", "is_last"}:
        # These are the keys of Dreamer and DrQ. RLDS has them too, and there an operator may begin by waiting.
        seconds = steps["actions"][np.roll(firsts, 1)]
        if seconds.any() if seconds.dtype.kind == "f" else "rewards" in steps:
            return True
    # Otherwise all other steps must earn something, and the zeros must not just be a start from rest.
    earned = steps["rewards"][~(firsts | ends)] if "rewards" in steps else np.zeros(0)
    if len(earned) < _TELLING_COUNT or not earned.all():
        return False
    return any((np.abs(array[1]) > 2 * np.abs(array[2] - 1.0 * array[1])).any() for array in logged)


def autoreset_rows(observations: Any, after: Any, rewards: np.ndarray | None, flags: np.ndarray) -> np.ndarray:
    """The rows that Gymnasium's vector environments add after each end, from the last state to the reset."""
    follows = np.append(False, flags[:-1] & ~flags[1:])
    rows, never = np.flatnonzero(follows), np.zeros_like(follows)
    if not len(rows) or (rewards is not None and rewards[rows].astype(bool).any()):
        return never
    if after is not None and find_jumps(observations, after)[rows - 1].any():
        return never
    # Such a row earns nothing, which settles it where every other step but the last earns something.
    if rewards is not None and rewards[~(follows | flags)].astype(bool).all() and not flags[0]:
        return follows
    if not len(rows := rows[rows < len(flags) - 1][:_ROWS_SAMPLED]):
        return never
    # The reset lies before such a row or after it. A step that is sudden in every episode is no reset.
    into = _suddenness(observations, rows - 1, [rows - 2, rows - 3, rows - 4])
    out_of = _suddenness(observations, rows, [rows + 1, rows + 2, rows + 3, rows * 0, rows * 0 + 1])
    leaps = np.median(out_of / np.maximum(into, 1)) > _FAR / 2 and np.median(out_of) > _FAR
    # Or the row after each is much more like the very first observation, too often to be chance.
    before, since = (_gaps(observations, at, at * 0).sum(axis=1) for at in (rows, rows + 1))
    returns = (
        len(rows) >= (4 if after is None and since.any() else 2)
        and (before > _FAR / 2 * since).all()
        and before.sum() > _FAR * since.sum()
    )
    # Or some column, such as a goal or a dealer's card, changes after such rows and nowhere else.
    early = np.arange(min(len(flags) - 1, 4 * _ROWS_SAMPLED))
    parts = np.split(early, range(_ROWS_SAMPLED, len(early), _ROWS_SAMPLED))  # All at once, images take much memory.
    moves = np.vstack([_gaps(observations, part, part + 1) > 0 for part in parts])
    redrawn = ((moves.sum(axis=0) > 1) & ~moves[~follows[early]].any(axis=0)).any()
    return follows if leaps or returns or redrawn else never


def resets_after(observations: Any, rows: np.ndarray) -> bool:
    """Whether the observations clearly leap after most of those rows."""
    return bool(np.median(_leaps(observations, rows)) > _FAR)


def unmarked_resets(observations: Any) -> np.ndarray:
    """The early rows after which the observations leap back to about where they began."""
    rows = np.arange(min(count_rows(observations) - 1, _ROWS_COMPARED_AT_ONCE))
    before, since = (_gaps(observations, at, at * 0).sum(axis=1) for at in (rows, rows + 1))
    rows = rows[before > _FAR * since]
    return rows[_leaps(observations, rows) > _FAR] if len(rows) else rows


def _leaps(observations: Any, rows: np.ndarray) -> np.ndarray:
    return _suddenness(observations, rows, [rows + by for by in range(-4, 5) if by])


def find_jumps(observations: Any, after: Any) -> np.ndarray:
    """True at each step whose next observation is not the following row's observation."""
    jumps = np.zeros(count_rows(observations), dtype=bool)

    def compare(before: np.ndarray, after: np.ndarray) -> None:
        if before.dtype.kind not in "biuf" or after.dtype.kind not in "biuf":
            return  # Refused later, with the other checks.
        samples = [np.nan_to_num(array[_spread(array)], posinf=0, neginf=0) for array in (before, after)]
        rounding = max(map(_rounding, samples), key=lambda info: info.eps)
        # Text and arithmetic lose digits too, so a sliver of each column's range is allowed, whatever its units.
        atol = 1e-5 * np.ptp(samples[0].astype(float), axis=0) + rounding.smallest_subnormal
        for start in range(0, len(jumps) - 1, _ROWS_COMPARED_AT_ONCE):
            rows = slice(start, min(start + _ROWS_COMPARED_AT_ONCE, len(jumps) - 1))
            pair = before[1:][rows], after[rows]
            same = np.isclose(*pair, float(rounding.eps), atol) if before.dtype.kind == "f" else np.equal(*pair)
            same |= ~np.isfinite(pair[0]) | ~np.isfinite(pair[1])  # Refused later, at its place in its episode.
            jumps[rows] |= ~same.reshape(len(same), -1).all(axis=1)

    map_arrays(compare, observations, after)
    return jumps


def _rounding(sample: np.ndarray) -> np.finfo:
    """Of the type that the values have been through: doubles are often widened singles."""
    with np.errstate(over="ignore"):
        is_single = (sample.astype(np.float32) == sample).all()
    return np.finfo(np.float16 if sample.dtype == np.float16 else np.float32 if is_single else np.float64)


def _flagged_ends(observations: Any, flags: np.ndarray, known: np.ndarray, all_are_known: bool) -> np.ndarray:
    """Each flagged row. A flag that stays on ends its episode where it goes off, unless other signs show every end."""
    if not _stays_on(observations, flags, known):
        return flags
    if all_are_known:
        return known
    ends = flags & ~np.roll(flags, -1)
    rows = np.flatnonzero(ends[:-1])
    ends[rows] = ~goes_on(observations, rows)  # Such a flag has only left the goal.
    return ends


def _stays_on(observations: Any, flags: np.ndarray, known: np.ndarray) -> bool:
    """Whether flags in consecutive rows are one flag that stays on, as opposed to episodes of one step."""
    pairs = flags[:-1] & flags[1:]
    inner = np.flatnonzero(pairs & ~known[:-1])
    if 2 * len(inner) <= pairs.sum():
        return False
    reaches_an_end = known[:-1][inner[inner < len(pairs) - 1] + 1].any()
    never_alone = not flags[0] and (np.append(pairs, False) | np.append(False, pairs))[flags].all()
    # Episodes of one step would begin as far from each other as from the very first observation.
    return bool(
        reaches_an_end
        or never_alone
        or goes_on(observations, inner[:_ROWS_SAMPLED]).mean() > 0.5
        or _FAR * _distance(observations, inner, inner + 1) < _distance(observations, inner + 1, inner * 0)
    )


def goes_on(observations: Any, rows: np.ndarray) -> np.ndarray:
    """Whether clearly no reset follows each row. That shows only where steps are small."""
    spread = _spread(observations)
    are_small = 0 < _FAR * _distance(observations, spread, spread + 1) < _distance(observations, spread, spread[::-1])
    return are_small & (_suddenness(observations, rows, [rows - 1, rows - 2, rows - 3]) <= _FAR / 2)


def _distance(observations: Any, rows: np.ndarray, others: np.ndarray) -> float:
    return float(np.median(_gaps(observations, rows[:_ROWS_SAMPLED], others[:_ROWS_SAMPLED]).sum(axis=1)))


def _suddenness(observations: Any, rows: np.ndarray, usual: list[np.ndarray]) -> np.ndarray:
    """How many times as far some column moves after each row as it does after any of that row's usual ones."""
    step, sample, *others = (_gaps(observations, at, at + 1) for at in (rows, _spread(observations), *usual))
    least = np.where(sample > 0, sample, 1).min(axis=0).clip(_STILL)  # A discrete column cannot move by less.
    return (step / (np.max(others, axis=0) + least)).max(axis=1)


def _spread(observations: Any) -> np.ndarray:
    return np.linspace(0, count_rows(observations) - 1, _ROWS_SAMPLED, dtype=int)


def _gaps(observations: Any, rows: np.ndarray, others: np.ndarray) -> np.ndarray:
    """How far each column lies apart in some pairs of rows, in units of its range."""
    gaps = [np.zeros((len(rows), 1))]
    for _, array in named_arrays(observations):
        if array.dtype.kind in "biuf":
            is_image = array.ndim > 2 and array[0].size > 1024
            array = array[:, ::8, ::8] if is_image else array  # Some pixels are enough.
            one, other, sample = (
                np.nan_to_num(array[at.clip(0, len(array) - 1)]).astype(float).reshape(len(at), array[0].size)
                for at in (rows, others, _spread(array))
            )
            scale = np.ptp(sample, axis=0)
            gap = np.abs(one - other) / np.where(scale > 0, scale, np.inf)
            gaps.append(gap.mean(axis=1, keepdims=True) if is_image else gap)  # Single pixels jump at every step.
    return np.hstack(gaps)


def _refuse(rows: np.ndarray, place: Callable[[int], str], complaint: str) -> None:
    if len(rows):
        raise DemonstrationError(f"{place(int(rows[0]))} {complaint}")
