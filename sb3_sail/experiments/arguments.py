"""Keyword arguments as text and as plain data, and the objects that they name. Nothing here is passed to ``eval``."""

import os
import pkgutil
import re
import sys
from collections.abc import Iterable, Iterator
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import yaml

from sb3_sail.common.nested import merge
from sb3_sail.experiments.errors import UsageError


class _Loader(yaml.SafeLoader):
    """YAML that also reads ``3e-4`` and ``None`` as Python does."""


_Loader.add_implicit_resolver("tag:yaml.org,2002:float", re.compile(r"^[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+$"), None)
_Loader.add_implicit_resolver("tag:yaml.org,2002:null", re.compile("^None$"), ["N"])


def parse_value(text: str | bytes) -> Any:
    """Read YAML."""
    try:
        return yaml.load(text, _Loader)
    except yaml.YAMLError as error:
        raise UsageError(f"cannot read {text!r} as a value; write it as 0.5, true, text, [1, 2] or {{a: 1}}") from error


def parse_assignments(assignments: Iterable[str] | None) -> dict[str, Any]:
    """Read ``NAME=VALUE`` pairs. A dot reaches into a dict, as in ``policy_kwargs.net_arch=[64, 64]``."""
    arguments: dict[str, Any] = {}
    for assignment in assignments or ():
        name, _, text = assignment.partition("=")
        if not name or not text:
            raise UsageError(f"expected NAME=VALUE, got {assignment!r}")
        value = parse_value(text)
        for key in reversed(name.split(".")):
            value = {key.strip(): value}
        arguments = merge(arguments, value)
    return arguments


def build_arguments(arguments: dict[str, Any]) -> dict[str, Any]:
    """Turn ``import:torch.nn.Tanh`` into that object, and ``linear:3e-4`` into a schedule that falls to zero."""
    return {name: _build(name, value) for name, value in arguments.items()}


def objects_named(arguments: dict[str, Any]) -> Iterator[str]:
    """What ``build_arguments`` would import."""
    for value in arguments.values():
        if isinstance(value, dict):
            yield from objects_named(value)
        elif isinstance(value, str) and value.startswith("import:"):
            yield value.removeprefix("import:")


def _build(name: str, value: Any) -> Any:
    from stable_baselines3.common.utils import LinearSchedule

    if isinstance(value, dict):
        return build_arguments(value)
    if name == "train_freq" and isinstance(value, list):
        return tuple(value)
    kind, _, rest = value.partition(":") if isinstance(value, str) else ("", "", "")
    try:
        if kind == "import" and rest:
            return import_object(rest)
        return LinearSchedule(float(rest), 0.0, end_fraction=1.0) if kind == "linear" and rest else value
    except ValueError as error:
        raise UsageError(f"{name}={value}: {error}") from error


def import_object(name: str) -> Any:
    """Import ``module.name`` or ``module:name``."""
    dotted = name.replace(":", ".")
    import_user_module(dotted.partition(".")[0])
    try:
        return pkgutil.resolve_name(dotted)
    except (ImportError, AttributeError, ValueError) as error:
        raise UsageError(f"cannot import {name!r}: {error}") from error


def import_user_module(module: str) -> None:
    """Import a module that is installed or lies in the current folder."""
    try:
        # Only if need be: from then on, a file in that folder could stand in for any optional package.
        if module not in sys.modules and find_spec(module.partition(".")[0]) is None:
            search_current_folder()
        import_module(module)
    except (ImportError, TypeError, ValueError) as error:
        raise UsageError(f"cannot import {module!r} ({error}); give a module's name, such as my_envs") from error


def search_current_folder() -> None:
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
