"""Files that the release wrote must open, act as they did, and go on learning."""

import json
import shutil

import numpy as np
import pytest
import torch as th

from sb3_sail.cli import main
from tests.released import write, write_format_7
from tests.released.write import HERE, outputs
from tests.released.write_format_7 import demonstrations_for

# SB3 only warns of what it cannot unpickle.
pytestmark = pytest.mark.filterwarnings("error::UserWarning", "ignore:The policy is still")

MODELS = write.MODELS | {f"format-7/{name}": recipe for name, recipe in write_format_7.MODELS.items()}


def load(name, path=None):
    algorithm, make_env, _ = MODELS[name]
    return algorithm.load(path or HERE / name, make_env(), "cpu", demonstrations=demonstrations_for(make_env))


def updates_of(model, name):
    return int(model.get_parameters()[name]["state"][0]["step"])


@pytest.mark.parametrize("name", MODELS)
def test_a_model_computes_what_it_did_also_when_saved_again(name, tmp_path):
    load(name).save(tmp_path / "again")
    with np.load(HERE / f"{name}-outputs.npz") as then:
        for model in (load(name), load(name, tmp_path / "again")):
            th.testing.assert_close(outputs(model), dict(then), atol=1e-4, rtol=0)


@pytest.mark.parametrize("name", MODELS)
def test_a_model_goes_on_from_its_optimizers_state(name):
    model = load(name)
    before = updates_of(model, "comparison.ratio_model.optimizer")
    assert model.learn(320, reset_num_timesteps=False).num_timesteps == 640
    assert 0 < before < updates_of(model, "comparison.ratio_model.optimizer")


@pytest.mark.parametrize("name", ["run", "format-7/run"])
def test_a_run_folder_scores_what_it_did_and_resumes(name, tmp_path, capsys):
    run = shutil.copytree(HERE / name, tmp_path / "run")
    evaluations = json.loads((run / "evaluations.json").read_text())
    assert main(["evaluate", str(run), "--episodes", "2", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["returns"] == pytest.approx(evaluations[-1]["returns"], rel=1e-4)

    # As if it had been stopped after cloning.
    shutil.rmtree(run / "checkpoints" / "0000000032")
    (run / "model.zip").unlink()
    (run / "evaluations.json").write_text(json.dumps(evaluations[:1]))
    assert main(["train", "--resume", str(run), "--no-progress"]) == 0
    assert [evaluation["steps"] for evaluation in json.loads((run / "evaluations.json").read_text())] == [0, 32]
