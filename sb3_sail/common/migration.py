"""Bringing what a release stored in a model up to today's format."""

from typing import Any

import numpy as np
from stable_baselines3.common.save_util import load_from_zip_file

from sb3_sail.common.extractors import Extractor

FORMAT_VERSION = 7
# An optimizer keeps its settings as they were given, and format 6 stored NumPy's numbers as such.
NUMPY_SCALARS: list[Any] = [np.float64().__reduce__()[0], np.dtype, *(type(np.dtype(code)) for code in "efdil")]


def without_numpy_scalars(parameters: dict[str, dict]) -> dict[str, dict]:
    """Make the optimizers' settings plain numbers, which torch loads with no list of allowed classes."""
    for state in parameters.values():
        for group in state.get("param_groups", ()):
            group |= {name: np.array(value).tolist() for name, value in group.items() if _has_numpy(value)}
    return parameters


def _has_numpy(value: Any) -> bool:
    return any(map(_has_numpy, value)) if isinstance(value, tuple) else isinstance(value, np.generic)


def upgrade_settings(settings: dict[str, Any]) -> None:
    """Rewrite a model's attributes in place. It keeps the settings that it was trained with."""
    version = settings["format_version"]
    if version > FORMAT_VERSION:
        raise ValueError(
            f"The model has format version {version}, and this release reads up to {FORMAT_VERSION}. Upgrade sb3-sail."
        )
    if version == 6:
        # ReplaySAIL's were not stored.
        settings["ratio_kwargs"] = settings.pop("ratio_settings", {"gradient_penalty": 0.3, "ending_cost": 0.0})
        settings |= {"keep_best": False, "sparsity": 0.0}
        if settings.pop("_updates_follow_transitions", False):
            settings["gradient_steps"] = None
        if "head_type" in settings:
            settings |= {"rollout_size": settings.pop("_transitions_per_batch"), "window_batches": 8}
            pace = {"transitions_per_update": settings.pop("_transitions_per_head_update")}
            defaults = settings.pop("_neural_head_kwargs") | pace
            if getattr(settings["head_type"], "__name__", settings["head_type"]) in ("mlp", "NeuralHead"):
                settings["head_kwargs"] = defaults | settings["head_kwargs"]
        upgrade_extractor(settings)
    settings["format_version"] = FORMAT_VERSION


def upgrade_extractor(settings: dict[str, Any]) -> None:
    """Format 6 treated this package's extractors as any other if they were subclassed, or in one of SB3's policies."""
    extractor = settings["policy_kwargs"].get("features_extractor_class")
    if not (isinstance(extractor, type) and issubclass(extractor, Extractor)):
        return
    is_subclass = not extractor.__module__.startswith("sb3_sail.")
    is_own_policy = hasattr(settings["policy_class"], "fit_inputs")
    if is_subclass and is_own_policy:
        given = {name: value for name, value in settings["policy_kwargs"].items() if value is not None}
        settings["policy_kwargs"] = {"net_arch": [128, 128], "standardize_inputs": False} | given
    if (is_subclass or not is_own_policy) and settings.get("ratio_input") != "motion":
        settings["ratio_input"] = "all"


def upgrade_parameters(path_or_dict: Any, device: Any, present: dict[str, Any]) -> dict[str, Any]:
    """Return what ``set_parameters`` was given as a dict, under today's names. ``present`` has what format 6 lacks."""
    is_dict = isinstance(path_or_dict, dict)
    parameters = dict(path_or_dict if is_dict else load_from_zip_file(path_or_dict, load_data=False, device=device)[1])
    for name in ("encoder", "ratio_model", "ratio_model.optimizer"):
        if name in parameters:
            today = present[f"reference.{name}"]
            added = {key: value for key, value in today.items() if key.startswith(("view.", "partners"))}
            parameters[f"reference.{name}"] = added | parameters.pop(name)
    # With no keeper, the next `learn` starts from the policy's weights.
    return {"keeper": present["keeper"]} | parameters
