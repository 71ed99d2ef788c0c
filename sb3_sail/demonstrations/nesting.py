"""Nested lists and dicts. A dict that names its observations holds data, and whatever lies around it is a container."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import fields, is_dataclass
from typing import Any

import numpy as np

from sb3_sail.demonstrations.episode import shape_of
from sb3_sail.demonstrations.episode_rows import is_time_major
from sb3_sail.demonstrations.vocabulary import find_keys, natural_order


def as_dict(item: Any) -> Any:
    """A named tuple or a dataclass as a dict, and anything else as it is."""
    if is_dataclass(item):
        return {field.name: getattr(item, field.name) for field in fields(item)}
    return item._asdict() if hasattr(item, "_asdict") else item


def episodes_in(source: Mapping[Any, Any]) -> list[Any]:
    """The members of a dict that only wraps the data, or that numbers its episodes. Otherwise none."""
    names = [name for name in source if _holds_data(source[name])] if not find_keys(source) else []
    # Neither marks that lie beside the data nor statistics under the data's keys may be passed over in silence.
    others = [source[name] for name in source.keys() - names if names and isinstance(source[name], Mapping)]
    if len({re.sub(r"\d+", "0", str(name)) for name in names}) > 1 or any(map(find_keys, others)):
        return []
    return [source[name] for name in sorted(names, key=natural_order)]


def _holds_data(value: Any) -> bool:
    if isinstance(value := as_dict(value), Mapping):
        return "observations" in find_keys(value) or any(map(_holds_data, value.values()))
    return isinstance(value, list | tuple) and any(map(_holds_data, value[:1]))


def are_steps(items: Sequence[Any]) -> bool:
    """Whether a list has a dict for each step, as opposed to one for each episode."""
    if not items or not all(isinstance(item, Mapping) for item in items):
        return False
    model = max(items[:2], key=len)  # The dict of the reset may hold only an observation.
    keys = find_keys(model)
    shapes = {role: shape_of(model[key]) for role, key in keys.items() if model[key] is not None}
    if "observations" not in shapes:
        return False
    if any(shapes.get(role) == () for role in ("observations", "actions", "rewards")):
        return True
    rows, seen = [item.get(keys["observations"]) for item in items], shapes["observations"]
    if len(items) < 2 or any(shape_of(row) != seen for row in rows):
        return False
    actions = shapes.get("actions", seen)
    if seen[0] - actions[0] not in (0, 1):
        return len(actions) == 1 and "rewards" not in shapes
    # What is left could be an episode. But it is a plain vector, or a batch from a vector environment.
    first = next(iter(rows[0].values())) if isinstance(rows[0], Mapping) else rows[0]
    is_vector = len(seen) == len(actions) == 1 and np.asarray(first).dtype.kind == "f" and "rewards" not in shapes
    return (len(items) > seen[0] and is_vector) or seen[0] == 1 or is_time_major(rows)
