"""What code a file may name. Trust comes from the user's command line, and never from a file."""

import io
import pickle
import sys
from collections.abc import Iterable
from dataclasses import dataclass
from enum import EnumMeta
from fnmatch import fnmatchcase
from importlib import import_module
from pathlib import Path
from typing import Any

import gymnasium as gym
import torch as th
from stable_baselines3.common.buffers import BaseBuffer

from sb3_sail.experiments.arguments import import_user_module, objects_named, search_current_folder
from sb3_sail.experiments.errors import Untrusted

# A pickle may build the classes that are defined in these, which only hold data.
DATA_MODULES = """
    gymnasium.spaces.* sb3_sail.common.schedules
    stable_baselines3.common.noise stable_baselines3.common.type_aliases stable_baselines3.common.utils
""".split()  # noqa: SIM905
# A file may name the classes that are defined in these, since none runs text or writes a file.
NAMED_MODULES = """
    torch.nn.modules.activation torch.nn.modules.linear torch.nn.modules.normalization torch.optim.* ale_py
    gymnasium.wrappers.common gymnasium.wrappers.stateful_* gymnasium.wrappers.transform_*
    stable_baselines3.*.policies stable_baselines3.common.torch_layers stable_baselines3.common.sb2_compat.*
    stable_baselines3.common.buffers sb3_contrib.*.policies
    sb3_sail.policies sb3_sail.cnn sb3_sail.sprites* sb3_sail.heads* sb3_sail.common.* sb3_sail.envs.*
""".split()  # noqa: SIM905
# What pickles of plain data, arrays and a space's random generator are built with. NumPy 1 has `core` for `_core`.
KNOWN_BUILDERS = """
    builtins.set builtins.frozenset builtins.slice builtins.range collections.deque collections.OrderedDict
    numpy.dtype numpy.ndarray numpy.float32 numpy.float64 numpy._core.numeric._frombuffer
    numpy._core.multiarray.scalar numpy._core.multiarray._reconstruct
    numpy.random._pickle.__generator_ctor numpy.random._pickle.__bit_generator_ctor numpy.random._pcg64.PCG64
    numpy.random.bit_generator.SeedSequence numpy.random.bit_generator.__pyx_unpickle_SeedSequence
""".split()  # noqa: SIM905
# `--import MODULE` adds the module's classes of these kinds.
IMPORTED_KINDS = (th.nn.Module, th.optim.Optimizer, gym.Wrapper, BaseBuffer)
# `--import torch.fx` would look harmless, and admit a class that runs text. These take `--trusted`.
LIBRARIES = {"torch", "numpy", "gymnasium", "stable_baselines3", *sys.stdlib_module_names}


@dataclass(frozen=True)
class Trust:
    """What the user gave as ``--import``, which is imported at once, and as ``--trusted``."""

    imports: tuple[str, ...] = ()
    everything: bool = False

    def __post_init__(self) -> None:
        for module in self.imports:
            import_user_module(module)
        if self.everything:
            search_current_folder()

    @property
    def flags(self) -> list[str]:
        return [*(f"--import={module}" for module in self.imports), *["--trusted"] * self.everything]

    def check_settings(
        self, path: Path, env_id: str, imports: Iterable[str], wrappers: Iterable[str], algo_kwargs: dict[str, Any]
    ) -> None:
        """Refuse settings from the file at ``path`` that name code which the user has not allowed."""
        if self.everything:
            return
        names = [*(wrapper.partition("=")[0] for wrapper in wrappers), *objects_named(algo_kwargs)]
        objects = [name.replace(":", ".").rpartition(".")[::2] for name in names]
        _require_loaded(path, [*imports, *env_id.split(":")[:-1], *(module for module, _ in objects)])
        for module, name in objects:
            self.find_class(path, module, name)

    def unpickle(self, path: Path, data: bytes) -> Any:
        """Read a pickle from the file at ``path``. A function, or a class stored by value, is code."""
        if self.everything:
            return pickle.loads(data)
        unpickler = _Unpickler(data, path, self)
        return unpickler.with_real_classes(unpickler.load())

    def find_class(self, path: Path, module: str, name: str) -> type:
        """The class that the file at ``path`` names, if it may."""
        _require_loaded(path, [module])
        found = vars(sys.modules[module]).get(name)
        if isinstance(found, type):
            # Where it is defined counts, since a module also holds whatever it imports.
            home = found.__module__
            if _is_known(home):
                return found
            if issubclass(found, IMPORTED_KINDS) and _is_importable(home):
                if any(f"{home}.".startswith(f"{given}.") for given in self.imports):
                    return found
                raise Untrusted(f"{path} names the class {home}.{name}", ("--import", home))
        raise Untrusted(f"{path} names {f'{module}.{name}'!r}, which is not a known class and could run any code")


class _Unpickler(pickle.Unpickler):
    """Gives a pickle empty stand-ins for networks and the like: from a real one, it could reach any method."""

    def __init__(self, data: bytes, path: Path, trust: Trust) -> None:
        super().__init__(io.BytesIO(data))
        self.path, self.trust = path, trust
        self.real_classes: dict[type, type] = {}

    def find_class(self, module: str, name: str) -> Any:
        def refuse(*_: Any, **__: Any) -> None:
            raise Untrusted(f"{self.path} calls {f'{module}.{name}'!r}, which could run any code")

        if (module, name) == ("builtins", "getattr"):  # Some releases of Python 3.11 store an enum's members so.
            return lambda kind, key: kind[key] if isinstance(kind, EnumMeta) else refuse()
        if f"{module}.{name}".replace("numpy.core.", "numpy._core.") in KNOWN_BUILDERS:
            return super().find_class(module, name)
        found = self.trust.find_class(self.path, module, name)
        if _is_known(found.__module__, DATA_MODULES):
            return found
        stand_in = type(name, (), {"__new__": refuse})
        self.real_classes[stand_in] = found
        return stand_in

    def with_real_classes(self, value: Any) -> Any:
        if type(value) is dict:
            return {key: self.with_real_classes(part) for key, part in value.items()}
        if type(value) in (list, tuple):
            return type(value)(map(self.with_real_classes, value))
        return self.real_classes.get(value, value) if isinstance(value, type) else value


def _require_loaded(path: Path, modules: list[str]) -> None:
    """Naming a module that is loaded already runs nothing."""
    for module in filter(_is_known, modules):
        import_module(module)
    if missing := [module for module in dict.fromkeys(modules) if not sys.modules.get(module)]:
        flags = tuple(word for module in missing for word in ("--import", module))
        message = f"{path} names {', '.join(map(repr, missing))}, and importing a module runs its code"
        raise Untrusted(message, flags if all(map(_is_importable, missing)) else ("--trusted",))


def _is_known(module: str, patterns: Iterable[str] = (*DATA_MODULES, *NAMED_MODULES)) -> bool:
    return any(fnmatchcase(module, pattern) for pattern in patterns)


def _is_importable(module: str) -> bool:
    parts = module.split(".")
    return all(part.isidentifier() and part != "__main__" for part in parts) and parts[0] not in LIBRARIES
