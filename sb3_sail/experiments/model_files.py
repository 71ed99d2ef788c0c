"""SB3's zip files, opened under the user's trust. Their ``data`` is JSON, any field of which may be a pickle."""

import base64
import inspect
import io
import json
import pickle
from pathlib import Path
from typing import Any
from zipfile import ZipFile

import torch as th
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.utils import ConstantSchedule
from stable_baselines3.common.vec_env.patch_gym import _convert_space

from sb3_sail.common.migration import upgrade_extractor
from sb3_sail.experiments.errors import Untrusted, UsageError, reading
from sb3_sail.experiments.trust import Trust

KIND = "a Stable-Baselines3 model"


def saved_steps(path: Path) -> int:
    with reading(path, KIND), ZipFile(path) as archive:
        return int(json.loads(archive.read("data"))["num_timesteps"])


def load_model(algorithm: Any, path: Path, trust: Trust, **kwargs: Any) -> Any:
    """Load a whole model with the algorithm's own ``load``, once every part of the file has passed."""
    with reading(path, KIND), ZipFile(path) as archive:
        if not trust.everything:
            data = json.loads(archive.read("data"))
            if data.get("env") is not None:  # `load` would make it, and an id can name a module.
                raise Untrusted(f"{path} holds an environment, which could run any code")
            # Handed over ready made, so that SB3 unpickles nothing itself.
            kwargs["custom_objects"] = {key: _decode(path, data[key], trust) for key in data if _is_pickle(data[key])}
            # Not every release of SB3 asks torch for weights only.
            for name in archive.namelist():
                if name.endswith(".pth"):
                    _read_weights(path, archive.read(name))
        return algorithm.load(path, **kwargs)


def load_policy(path: Path, trust: Trust) -> BasePolicy:
    """Load only the policy, of any algorithm. Schedules are often pickled code, and acting needs none."""
    if not (found := [name for name in (path, Path(f"{path}.zip")) if name.is_file()]):
        raise UsageError(f"there is no model at {path}")
    with reading(path, KIND), ZipFile(found[0]) as archive:
        data = json.loads(archive.read("data"))
        needed = ("policy_class", "policy_kwargs", "observation_space", "action_space")
        policy_class, policy_kwargs, *spaces = (_decode(path, data[name], trust) for name in needed)
        settings = {"format_version": data.get("format_version"), "policy_class": policy_class}
        upgrade_extractor(settings := settings | {"policy_kwargs": policy_kwargs})
        offered = {"lr_schedule": ConstantSchedule(0.0), "use_sde": data.get("use_sde", False)}
        arguments = {name: offered[name] for name in offered.keys() & inspect.signature(policy_class).parameters}
        policy = policy_class(*map(_convert_space, spaces), **arguments | settings["policy_kwargs"])
        policy.load_state_dict(_read_weights(path, archive.read("policy.pth")))
        return policy


def _is_pickle(field: Any) -> bool:
    return isinstance(field, dict) and ":serialized:" in field


def _decode(path: Path, field: Any, trust: Trust) -> Any:
    return trust.unpickle(path, base64.b64decode(field[":serialized:"])) if _is_pickle(field) else field


def _read_weights(path: Path, data: bytes) -> Any:
    try:
        # Before torch 2.6, `weights_only` did not guard the formats that are not zip files.
        if data.startswith(b"PK\x03\x04"):
            return th.load(io.BytesIO(data), map_location="cpu", weights_only=True)
    except (pickle.UnpicklingError, RuntimeError):
        pass
    raise UsageError(f"{path} has a .pth file that is damaged, or holds more than weights")
