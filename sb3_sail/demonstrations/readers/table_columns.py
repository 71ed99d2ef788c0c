"""Which columns of a table hold what."""

import re
import warnings
from collections.abc import Mapping, Sequence

from sb3_sail.demonstrations.episode import DemonstrationError
from sb3_sail.demonstrations.vocabulary import HINTS, NAMES, normal, warn_of_other_features

Columns = Mapping[str, str | Sequence[str] | None]

_ROLES = [role for role in NAMES if role == "success" or role not in HINTS]
# The keys of `columns` are the roles, and these.
_KEYS = {role: role for role in _ROLES} | {"reward": "rewards", "terminated": "terminals", "truncated": "timeouts"}
_VECTORS = ("observations", "next_observations", "actions")


def names_observations(header: Sequence[str], columns: Columns) -> bool:
    """Whether a line of text could be the header."""
    names = [normal(name) for name in header]
    if "observations" in columns:
        return any(normal(name) in names for name in _listed(columns["observations"]))
    return any(_split_number(name)[0] in NAMES["observations"] for name in names)


def no_observations(header: Sequence[str], columns: Columns) -> DemonstrationError:
    expected = _listed(columns["observations"]) if "observations" in columns else "episode, obs_0..., action_0..."
    return DemonstrationError(
        f"found the columns {list(header)}, but expected {expected}. Rename them, or give their names with "
        "Demonstrations.load(path, columns=dict(observations=[...], actions=[...], episode=...))."
    )


def find_columns(header: Sequence[str], columns: Columns, warn: bool = True) -> dict[str, list[int]]:
    """The positions of the columns of each role that the table has."""
    if unknown := [role for role in columns if role not in _KEYS]:
        raise DemonstrationError(f"columns has the keys {unknown}. Choose from {list(_KEYS)}.")
    columns = {_KEYS[key]: given for key, given in columns.items()}
    names = [normal(name) for name in header]
    roles = {role: _given_positions(header, names, role, _listed(given)) for role, given in columns.items()}
    taken = {position for positions in roles.values() for position in positions}
    free = ["" if position in taken else name for position, name in enumerate(names)]
    roles |= {role: _default_positions(header, free, role) for role in _ROLES if role not in columns}
    if not roles["observations"]:
        raise no_observations(header, columns)

    used = {position for positions in roles.values() for position in positions}
    unused = [header[position] for position, name in enumerate(names) if name and position not in used]
    if warn and "observations" not in columns:
        warn_of_other_features(header[roles["observations"][0]], unused)
    for role, consequence in (("actions", "only states are read"), ("episode", "only flags can end an episode")):
        if warn and unused and not roles[role] and role not in columns:
            warnings.warn(
                f"The table has no {role} column, so {consequence}. If it is among {unused}, name it with "
                f"Demonstrations.load(path, columns=dict({role}=...)).",
                stacklevel=2,
            )
    return {role: positions for role, positions in roles.items() if positions}


def _given_positions(header: Sequence[str], names: list[str], role: str, wanted: list[str]) -> list[int]:
    if len(wanted) > 1 and role not in _VECTORS:
        raise DemonstrationError(f"columns gives {wanted} for {role!r}. Name one column.")
    positions = []
    for name in wanted:
        # Letter case counts only where it tells two columns apart, as in x and X.
        found = [position for position, other in enumerate(header) if other == name]
        found = found or [position for position, other in enumerate(names) if other == normal(name)]
        if len(found) != 1:
            raise DemonstrationError(
                f"{len(found)} of the columns {list(header)} are called {name!r}. Name one of them."
            )
        positions += found
    return positions


def _default_positions(header: Sequence[str], names: list[str], role: str) -> list[int]:
    parts = [_split_number(name) if role in _VECTORS else (name, -1) for name in names]
    for stem in NAMES[role]:
        found = sorted((number, position) for position, (other, number) in enumerate(parts) if other == stem)
        if not found:
            continue
        numbers = [number for number, _ in found]
        if numbers not in ([-1], list(range(len(found))), list(range(1, len(found) + 1))):
            raise DemonstrationError(
                f"the columns {[header[position] for _, position in found]} have a repeat or a gap. "
                f"Mend the header, or name the ones to read with Demonstrations.load(path, columns=dict({role}=...))."
            )
        return [position for _, position in found]
    return []


def _split_number(name: str) -> tuple[str, int]:
    match = re.fullmatch(r"(\D+?)[_.\[]?(\d+)]?", name)
    return (match[1], int(match[2])) if match else (name, -1)


def _listed(names: str | Sequence[str] | None) -> list[str]:
    return [names] if isinstance(names, str) else [str(name) for name in names or ()]
