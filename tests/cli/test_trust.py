"""Whatever a file holds or names is not run until the user says so. Here such code leaves a file, `sprung`."""

import base64
import io
import json
import pickle
import shutil
import sys
from pathlib import Path
from zipfile import ZipFile

import cloudpickle
import numpy as np
import pytest
import torch as th
import yaml
from stable_baselines3 import PPO

from sb3_sail.common.nested import merge
from sb3_sail.experiments.model_files import load_model, load_policy
from sb3_sail.experiments.trust import Trust
from tests.released.write import HERE as RELEASED
from tests.released.write import MODELS, demonstrations_for, outputs

MODULE = """
import pathlib, gymnasium, torch
pathlib.Path("sprung").touch()
class Same(gymnasium.Wrapper): pass
class Bend(torch.nn.Tanh): pass
def rate(progress): return 0.001
"""
RUN_COMMANDS = ["evaluate run", "inspect run --plot a.png", "record --model run --out a.npz", "train --resume run"]


class Trap:
    def __reduce__(self):
        return open, ("sprung", "w")


@pytest.fixture(autouse=True)
def run(command):
    shutil.copytree(RELEASED / "run", "run")
    Path("theirs.py").write_text(MODULE)
    yield
    sys.modules.pop("theirs", None)


@pytest.fixture
def remedy(refused):
    """Run a command that must be refused before any code runs, and return the flags that it asks for."""

    def flags(line):
        advice = refused(line).partition("If you trust it, run: ")[2]
        assert not Path("sprung").exists()
        assert advice.startswith(f"sb3-sail {line} ")
        return advice.removeprefix(f"sb3-sail {line} ")

    return flags


def change_settings(changes):
    record = Path("run/run.yml")
    record.write_text(yaml.safe_dump(merge(yaml.safe_load(record.read_text()), {"settings": changes})))


def change_models(fields=None, files=None):
    for path in Path("run").rglob("model.zip"):
        with ZipFile(path) as archive:
            contents = {name: archive.read(name) for name in archive.namelist()} | (files or {})
        contents["data"] = json.dumps(json.loads(contents["data"]) | (fields or {}))
        with ZipFile(path, "w") as archive:
            for name, content in contents.items():
                archive.writestr(name, content)


def pickled(value):
    return {":serialized:": base64.b64encode(value if isinstance(value, bytes) else cloudpickle.dumps(value)).decode()}


@pytest.mark.parametrize(
    "changes",
    [
        {"task": {"imports": ["theirs"]}},
        {"task": {"env_id": "theirs:Pendulum-v1"}},
        {"task": {"wrappers": ["theirs.Same"]}},
        {"algo_kwargs": {"policy_kwargs": {"activation_fn": "import:theirs:Bend"}}},
    ],
)
def test_a_module_that_a_run_names_needs_import(command, remedy, changes):
    change_settings(changes)
    assert [remedy(line) for line in RUN_COMMANDS] == ["--import theirs"] * 4
    command("evaluate run --episodes 1 --import theirs")
    assert Path("sprung").exists()


@pytest.mark.parametrize(
    "name",
    [
        "os.system",
        "subprocess.Popen",
        "torch.load",
        "torch.fx.graph_module.GraphModule",
        "gymnasium.wrappers.RecordVideo",
        "stable_baselines3.common.utils.os.system",
        "stable_baselines3.common.utils.Logger",
        "sb3_sail.__main__.main",
    ],
)
def test_only_known_classes_pass_even_in_known_packages(remedy, name):
    change_settings({"task": {"wrappers": [name]}})
    assert remedy("evaluate run") == "--trusted"


def test_import_admits_a_modules_networks_and_not_its_functions(command, refused):
    change_models({"policy_kwargs": pickled(b"(dVactivation_fn\nctheirs\nBend\nsVnet_arch\n(I4\nls.")})
    assert refused("evaluate run").endswith("--import theirs")
    command("evaluate run --episodes 1 --import theirs")
    change_models({"learning_rate": pickled(b"ctheirs\nrate\n.")})
    assert refused("evaluate run --import theirs").endswith("--trusted")
    command("evaluate run --episodes 1 --trusted")


def test_a_run_cannot_trust_its_own_demonstrations(command, remedy):
    Path("run/demonstrations.npz").unlink()
    Path("run/model.zip").unlink()
    Path("run/.hidden.pkl").write_bytes(pickle.dumps(Trap()))
    change_settings({"demonstrations": {"locations": ["run/.hidden.pkl"], "trusted": True}})
    assert remedy("inspect run") == remedy("train --resume run") == "--trusted"
    command("inspect run --trusted", status=1)
    assert Path("sprung").exists()


@pytest.mark.parametrize(
    "fields",
    [
        {"_last_obs": pickled(np.array([Trap()]))},
        {"learning_rate": pickled(lambda _: open("sprung", "w").close() or 0.001)},
        {"extra": pickled(type("ByValue", (th.nn.Tanh,), {"__module__": "__main__"}))},
        {"extra": pickled(b"cbuiltins\ngetattr\n(ctorch.nn\nTanh\nV__init__\ntR.")},
        {"extra": pickled(b"\x80\x04csb3_sail.policies\nSailPolicy.load\n.")},
        {"extra": pickled(th.nn.Tanh())},
        {"env": "theirs:Pendulum-v1"},
    ],
    ids=["call", "lambda", "class by value", "getattr", "dotted name", "network", "environment"],
)
def test_code_in_any_field_of_a_runs_model_needs_trusted(remedy, fields):
    change_models(fields)
    lines = [*RUN_COMMANDS[:3], "train --resume run --steps 64"]
    assert [remedy(line) for line in lines] == ["--trusted"] * 4


def test_a_zip_is_read_only_as_far_as_acting_needs(command, remedy):
    PPO("MlpPolicy", "Pendulum-v1", lambda _: 0.001, clip_range=lambda _: 0.2).save("run/model.zip")
    line = "record --model run/model.zip --env Pendulum-v1 --overwrite --out a.npz"
    change_models({"_last_obs": pickled(Trap())})
    command(line)
    change_models({"policy_kwargs": pickled(Trap())})
    assert remedy(line) == "--trusted"


@pytest.mark.parametrize("name", sorted(path.stem for path in RELEASED.glob("*.zip")))
def test_the_released_models_open_with_no_flag_but_for_the_users_own_class(name):
    trust = Trust(("tests.released.write",) if name.endswith("subclass") else ())
    with np.load(RELEASED / f"{name}-outputs.npz") as then:
        algorithm, make_env, _ = MODELS[name]
        demonstrations = demonstrations_for(make_env)
        model = load_model(algorithm, RELEASED / f"{name}.zip", trust, demonstrations=demonstrations)
        np.testing.assert_allclose(outputs(model)["policy"], then["policy"], atol=1e-4)
        model.policy = load_policy(RELEASED / f"{name}.zip", trust)
        np.testing.assert_allclose(outputs(model)["policy"], then["policy"], atol=1e-4)


@pytest.mark.parametrize("as_zip", [True, False])
def test_weights_are_only_ever_weights(refused, as_zip):
    weights = io.BytesIO()
    th.save(Trap(), weights, _use_new_zipfile_serialization=as_zip)
    change_models(files={"policy.pth": weights.getvalue()})
    assert "more than weights" in refused("evaluate run")
    assert "more than weights" in refused("record --model run/model.zip --env Pendulum-v1 --out a.npz")
    assert not Path("sprung").exists()


def test_statistics_are_only_ever_arrays(refused):
    np.savez("run/checkpoints/0000000032/normalization.npz", format_version=np.array([Trap()]))
    assert "normalization.npz" in refused("evaluate run")
    assert not Path("sprung").exists()


def test_a_known_name_does_not_open_the_current_folder_to_imports(command):
    before = list(sys.path)
    change_settings({"task": {"imports": ["json"], "wrappers": ["gymnasium.wrappers.FlattenObservation"]}})
    command("evaluate run --episodes 1")
    assert sys.path == before


@pytest.mark.parametrize(
    ("entry", "flags"),
    [
        ({"trusted": True}, "--trusted"),
        ({"import": ["theirs"]}, "--import theirs"),
        ({"import=theirs": True}, "--import theirs"),
        ({"env": "theirs:Pendulum-v1"}, "--import theirs"),
        ({"wrapper": "theirs.Same"}, "--import theirs"),
        ({"set": {"policy_kwargs": {"activation_fn": "import:theirs.Bend"}}}, "--import theirs"),
        ({"set": 'learning_rate="\\x69mport:os.system"'}, "--trusted"),
    ],
)
def test_benchmark_settings_obey_the_same_rule(remedy, entry, flags):
    task = {"env": "Pendulum-v1", "demos": "run/demonstrations.npz"} | entry
    Path("suite.yml").write_text(yaml.safe_dump({"tasks": {"a": task}, "algorithms": {"b": None}}))
    assert remedy("benchmark suite.yml --out out") == flags
    assert not Path("out").exists()
