"""Bringing what a release stored in a model up to today's format."""

import math
from typing import Any

import numpy as np
import torch as th

from sb3_sail.common.extractors import Extractor

FORMAT_VERSION = 8
ADDED_BUFFERS = (".tail", "log_noise_scale")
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
        settings["ratio_kwargs"] = settings.pop("ratio_settings", {"gradient_penalty": 0.3})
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
    if version <= 7:
        settings.pop("anchor_decay", None)
        settings["ratio_kwargs"].pop("ending_cost", None)
        settings |= {"check_fit": False} | ({} if "head_type" in settings else {"critic_warm_up": 500})
        if "optimizer_kwargs" in settings["policy_kwargs"]:  # That was enough to get Adam.
            settings["policy_kwargs"] = {"optimizer_class": th.optim.Adam} | settings["policy_kwargs"]
    settings["format_version"] = FORMAT_VERSION


def upgrade_extractor(settings: dict[str, Any]) -> None:
    """Format 6 treated this package's extractors as any other if they were subclassed, or in one of SB3's policies."""
    extractor = settings["policy_kwargs"].get("features_extractor_class")
    if not (settings["format_version"] == 6 and isinstance(extractor, type) and issubclass(extractor, Extractor)):
        return
    is_subclass = not extractor.__module__.startswith("sb3_sail.")
    is_own_policy = hasattr(settings["policy_class"], "fit_inputs")
    if is_subclass and is_own_policy:
        given = {name: value for name, value in settings["policy_kwargs"].items() if value is not None}
        settings["policy_kwargs"] = {"net_arch": [128, 128], "standardize_inputs": False} | given
    if (is_subclass or not is_own_policy) and settings.get("ratio_input") != "motion":
        settings["ratio_input"] = "all"


def upgrade_policy_weights(weights: dict[str, Any], missing: set[str]) -> None:
    """Add the buffers that 0.2.0's policies lack. At 0, inputs are clipped as they were, and the noise is unscaled."""
    if all(key.endswith(ADDED_BUFFERS) for key in missing):
        weights |= {key: th.tensor(0.0) for key in missing}


def upgrade_tracker_weights(weights: dict[str, Any], prefix: str) -> None:
    weights.pop(prefix + "fitted_for_flight", None)  # Format 6 has it, and never needs it.


def upgrade_source(source: dict[str, Any]) -> dict[str, Any]:
    """Some run folders say that their demonstrations are trusted, which a file cannot grant."""
    return {name: value for name, value in source.items() if name != "trusted"}


def upgrade_parameters(parameters: dict[str, Any], present: dict[str, Any]) -> dict[str, Any]:
    """Return a model's parameters under today's names. ``present`` has today's, for what an earlier format lacks."""
    for old in [name for name in parameters if name.removeprefix("reference.").startswith(("encoder", "ratio_model"))]:
        parameters["comparison." + old.removeprefix("reference.")] = parameters.pop(old)
    if "history" in parameters:
        _upgrade_comparison(parameters, present)
        _upgrade_versions(parameters, present)
    return parameters


def _upgrade_comparison(parameters: dict[str, Any], present: dict[str, Any]) -> None:
    """Format 7's ratio model had a view, which is now the encoder's map and the merged endings."""
    encoder, ratio = (dict(parameters[f"comparison.{name}"]) for name in ("encoder", "ratio_model"))
    if "partners" in encoder:
        encoder["input_map.partners"] = encoder.pop("partners")[: len(ratio["view.weights"])]
        encoder |= {f"input_map.{name}": ratio.pop(f"view.{name}") for name in ("weights", "goals", "goal_slopes")}
        names = {"center": "ending", "axes": "ending_axes", "reach": "ending_reach"}
        ratio |= {f"endings.{new}": ratio.pop(f"view.{old}") for new, old in names.items()}
    for name, stored in (("comparison.encoder", encoder), ("comparison.ratio_model", ratio)):
        clipping = {key: th.tensor(0.0) for key in present[name] if key.endswith(".tail")}
        parameters[name] = present[name] | clipping | stored


def _upgrade_versions(parameters: dict[str, Any], present: dict[str, Any]) -> None:
    """Format 7 had five lists of weights, and format 6 only the policy. What the user held becomes the one to beat."""
    history, keeper = parameters.pop("history"), parameters.pop("keeper", {})
    names = [name for name in present["versions"]["learner"] if not name.endswith(ADDED_BUFFERS)]
    log_scale, has_started = math.log(history["noise_scale"]), bool(history["started"])
    versions: dict[str, Any] = {
        new: dict(zip(names, keeper[old], strict=True)) if keeper and has_started else {}
        for new, old in (("learner", "learner"), ("average", "average"), ("clone", "kept"))
    }
    if "log_noise_scale" in present["versions"]["learner"]:
        versions["average"]["log_noise_scale"] = th.tensor(log_scale)
        if keeper.get("kept_at", True):  # The clone's noise was never scaled.
            versions["clone"]["log_noise_scale"] = th.tensor(log_scale)
            added = {key: th.tensor(0.0) for key in present["policy"] if key.endswith(ADDED_BUFFERS)}
            parameters["policy"] = added | parameters["policy"] | {"log_noise_scale": th.tensor(log_scale)}
    parameters["versions"] = versions | {
        "has_started": has_started,
        "has_clone": has_started,
        "gives_average": False,
        "was_handed_weights": False,
        "averaged_at": keeper.get("averaged_at", 0),
        "cloned_at": keeper.get("kept_at", 0),
        "log_noise_scale": log_scale,
    }
    parameters["clock"] = {"steps": keeper.get("steps", 0), "age": keeper.get("age", 0.0)}
    parameters |= {name: present[name] for name in ("guard", "evidence")}
