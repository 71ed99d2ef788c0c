"""Loading a model with other arguments, and getting and setting its parameters."""

import inspect
from typing import Any, TypeVar

import torch as th
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.save_util import load_from_zip_file
from stable_baselines3.common.type_aliases import GymEnv

from sb3_sail.common.migration import NUMPY_SCALARS, upgrade_parameters, without_numpy_scalars
from sb3_sail.imitation.versions import Versions

SelfAlgorithm = TypeVar("SelfAlgorithm", bound="StoredAlgorithm")

# The arguments that can change the shapes of the stored networks.
SHAPING_ARGUMENTS = ("head_kwargs", "ratio_kwargs", "ratio_input", "freeze_convolutions", "use_sde")


class StoredAlgorithm(BaseAlgorithm):
    """The part of SB3's contract that is about files."""

    versions: Versions

    @classmethod
    def load(
        cls: type[SelfAlgorithm],
        path: Any,
        env: GymEnv | None = None,
        device: th.device | str = "auto",
        custom_objects: dict[str, Any] | None = None,
        print_system_info: bool = False,
        force_reset: bool = True,
        **kwargs: Any,
    ) -> SelfAlgorithm:
        """Load a model, as in SB3. Each further argument is one of the constructor's, and is applied or refused."""
        if unknown := kwargs.keys() - (inspect.signature(cls).parameters.keys() - {"policy", "_init_setup_model"}):
            raise ValueError(
                f"`{cls.__name__}.load` cannot apply {', '.join(f'`{name}`' for name in sorted(unknown))}."
            )
        arguments = (path, env, device, custom_objects, print_system_info, force_reset)
        try:
            with th.serialization.safe_globals(NUMPY_SCALARS):
                return super().load(*arguments, _changes=dict(kwargs))
        except _MismatchError as error:
            if names := [f"`{name}`" for name in kwargs if name in SHAPING_ARGUMENTS]:
                raise ValueError(f"The stored weights do not fit the new {' or '.join(names)}.") from error
            raise

    def get_parameters(self) -> dict[str, dict]:
        return without_numpy_scalars(super().get_parameters())

    def set_parameters(self, load_path_or_dict: Any, exact_match: bool = True, device: Any = "auto") -> None:
        given, present = load_path_or_dict, self.get_parameters()
        given = given if isinstance(given, dict) else load_from_zip_file(given, load_data=False, device=device)[1]
        parameters = upgrade_parameters(dict(given), present)
        if "policy" in parameters:
            weights = parameters.pop("policy")
            if not exact_match and self.versions.has_started:
                # Else its whole weights without their scaling would pass for those of one of SB3's policies.
                weights = present["policy"] | weights
            prefix = "_orig_mod." if hasattr(self.policy, "_orig_mod") else ""
            # First, since its other versions take from it what they do not store.
            parameters = {"policy": {prefix + name: value for name, value in weights.items()}} | parameters
        try:
            super().set_parameters(parameters, exact_match, device)
        except RuntimeError as error:
            raise _MismatchError(*error.args) from error


class _MismatchError(RuntimeError):
    """Stored weights do not fit the model's networks."""
