"""HDF5 files: one row per step (D4RL, d3rlpy 1), a group for each episode (robomimic and its kin), or d3rlpy 2's."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from sb3_sail.common.nested import map_arrays
from sb3_sail.demonstrations.boundaries import goes_on
from sb3_sail.demonstrations.episode import DemonstrationError, Episode, named_arrays
from sb3_sail.demonstrations.episode_rows import Extent
from sb3_sail.demonstrations.readers.options import ReadOptions, require
from sb3_sail.demonstrations.splitting import split
from sb3_sail.demonstrations.vocabulary import HINTS, choose_keys, find_keys, natural_order

_EPISODE_NAME = re.compile(r"/((demo|traj|ep|rollout|trial|run|take|seq)[a-z]*[-_ ]?\d[^/]*|\d+)$", re.IGNORECASE)
JPEG_FRAMES = (
    "its frames are stored as JPEG, and a policy that learns from those fails on the environment's exact frames. "
    "Record with Minari's jpeg_encoding=False, or leave the camera out with observation_keys. "
    "To use them all the same, give list(dataset.iterate_episodes())."
)


def read_hdf5(path: Path, options: ReadOptions, only: Sequence[str] | None = None) -> list[Episode]:
    """The episodes of the whole file, or ``only`` of those groups."""
    with require("h5py", "h5py").File(path, "r") as file:
        _check_self_contained(file)
        if options.mask is not None:
            only = _masked(file, options.mask)
        # Listed twice, since open datasets take memory: the size of all is checked before any is read.
        options.reserve(
            sum(leaf.nbytes for part, _, _ in _parts(file, only, options) for _, leaf in named_arrays(part))
        )
        episodes: list[Episode] = []
        for part, extent, ordered in _parts(file, only, options):
            found = split(arrays := map_arrays(_read, part), extent)
            if extent == "likely one" and len(found) > 1 and all(episode.terminated for episode in found[:-1]):
                # Whatever a group is called, a flag that no reset follows, at once or a row later, ends nothing.
                cuts = np.cumsum([episode.n_steps for episode in found[:-1]])
                if goes_on(arrays["observations"], np.r_[cuts - 1, cuts]).all():
                    found = split(arrays, "one")
            episodes += [replace(episode, ordered=True) for episode in found] if ordered else found
        return episodes


def _check_self_contained(file: Any) -> None:
    import h5py

    def complaint(name: str, link: Any) -> str | None:
        if isinstance(link, h5py.ExternalLink):
            return f"{name!r} is an external link to another file, which is never read"
        if isinstance(link, h5py.HardLink) and isinstance(node := file[name], h5py.Dataset):
            if node.external or node.is_virtual:
                return f"{name!r} is virtual or has external storage in another file, which is never read"
            settings = node.id.get_create_plist()  # `filter_ids` needs h5py 3.16.
            if not all(h5py.h5z.filter_avail(settings.get_filter(i)[0]) for i in range(settings.get_nfilters())):
                return f"{name!r} needs a compression filter that h5py has not loaded"
        return None

    if cause := file.visititems_links(complaint):
        raise DemonstrationError(f"{cause}. Save the data itself into one plain file.")


def _masked(file: Any, mask: str) -> list[str]:
    masks = list(file.get("mask", ()))
    if mask not in masks:
        raise DemonstrationError(f"there is no mask {mask!r}. Its masks are {masks}.")
    if file["mask"][mask].size > len(file["data"]):
        raise DemonstrationError(f"the mask {mask!r} names more episodes than there are.")
    return [f"data/{name}" for name in sorted(file["mask"][mask].asstr()[()], key=natural_order)]


def _parts(file: Any, only: Sequence[str] | None, options: ReadOptions) -> Iterator[tuple[dict, Extent, bool]]:
    """The datasets of each part by role, how many episodes they hold, and whether their keys keep an order."""
    if only is None and "num_episodes" in file and "columns" in file:
        yield from ((arrays, "one", True) for arrays in _d3rlpy_episodes(file))
        return
    groups = (_of_one_series(list(_groups(file))) or [file]) if only is None else [file[name] for name in only]
    for group in groups:
        is_episode = _EPISODE_NAME.search(group.name) is not None
        # robomimic's and Isaac Lab's `states` are the simulator's.
        names = [name for name in group if name != "states" or not group.name.startswith("/data/demo")]
        found = find_keys(names)
        if is_episode and not ("observations" in found and len(group[found["observations"]])):
            raise DemonstrationError(
                f"{group.name} was recorded without observations. Replay the trajectories with an obs mode "
                "(ManiSkill), or extract observations with dataset_states_to_obs.py (robomimic)."
            )
        nodes = {role: group[key] for role, key in choose_keys(names).items()}
        # Isaac Lab says in an attribute whether the episode succeeded.
        if (key := find_keys(list(group.attrs)).get("success")) and "success" not in nodes:
            nodes["success"] = np.array([group.attrs[key]]).ravel()
        nodes = {role: node for role, node in nodes.items() if role not in HINTS or _is_numeric(node)}
        if not is_episode and "meta/episode_ends" in file:
            nodes["episode_ends"] = file["meta/episode_ends"]
        seen = nodes["observations"]
        ordered = hasattr(seen, "keys") and bool(seen.id.get_create_plist().get_link_creation_order())
        arrays = {role: _datasets(node, options if "observations" in role else None) for role, node in nodes.items()}
        yield arrays, "one" if is_episode else "likely one" if len(groups) > 1 else "any", ordered


def _is_numeric(node: Any) -> bool:
    return not hasattr(node, "keys") and node.dtype.kind in "biuf"


def _groups(group: Any) -> Iterator[Any]:
    """The outermost groups that hold observations or actions, in numerical order."""
    if find_keys(list(group)).keys() & {"observations", "actions"}:
        yield group
        return
    for name in sorted(group, key=natural_order):
        if hasattr(member := group[name], "keys"):
            yield from _groups(member)


def _of_one_series(groups: list[Any]) -> list[Any]:
    """Beside numbered groups, one outside their series may be an episode, or something else such as statistics."""
    series = {group.name: re.sub(r"\d+", "0", group.name) for group in groups}
    sizes = Counter(series.values())
    strays = {name for name in series if sizes[series[name]] == 1 and not _EPISODE_NAME.search(name)}
    if 0 < len(strays) < len(groups):
        raise DemonstrationError(
            f"the groups {sorted(strays)[:20]} hold observations, but are not numbered like the episodes. "
            "Rename them like those if they are episodes, or delete them."
        )
    return groups


def _d3rlpy_episodes(file: Any) -> Iterator[dict[str, Any]]:
    for index in range(int(file["num_episodes"][()])):
        parts: dict[str, Any] = {}  # A tuple of observations is stored as observations_3_0, observations_3_1...
        while (name := f"observations_{index}_{len(parts)}") in file:
            parts[str(len(parts))] = file[name]
        arrays = {role: file[f"{role}_{index}"] for role in ("actions", "rewards")}
        yield arrays | {
            "observations": parts or file[f"observations_{index}"],
            "terminals": file[f"terminated_{index}"],
        }


def _datasets(node: Any, options: ReadOptions | None = None) -> Any:
    """A dataset, or those below a group by their paths, as in ``agent/qpos``. Text is left out."""
    if not hasattr(node, "keys"):
        return node
    leaves: dict[str, Any] = {}
    for name, member in node.items():
        name, below = name.removeprefix("_index_"), _datasets(member)  # Minari numbers the parts of a Tuple.
        if isinstance(below, dict):
            leaves |= {f"{name}/{key}": leaf for key, leaf in below.items()}
        elif require("h5py", "h5py").check_string_dtype(below.dtype) is None:
            leaves[name] = below
    return {key: leaves[key] for key in options.chosen(leaves)} if options and leaves else leaves


def _read(dataset: Any) -> np.ndarray:
    if dataset.dtype == object or (dataset.dtype == np.uint8 and dataset.ndim == 2):
        if dataset.ndim and len(dataset) and bytes(dataset[0][:3]) == b"\xff\xd8\xff":
            raise DemonstrationError(JPEG_FRAMES)
        if dataset.dtype == object and require("h5py", "h5py").check_string_dtype(dataset.dtype) is None:
            raise DemonstrationError(f"the rows of {dataset.name} vary in length. Give one row of numbers per step.")
    return dataset[()]
