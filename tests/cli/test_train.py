import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch as th
import yaml
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from sb3_sail import SAIL, Demonstrations, ReplaySAIL
from sb3_sail.defaults import PRESETS
from sb3_sail.experiments.evaluation import format_mean
from sb3_sail.experiments.run_folder import RunFolder
from sb3_sail.experiments.settings import TrainSettings
from sb3_sail.experiments.sources import DemonstrationSource
from sb3_sail.experiments.tasks import Task
from sb3_sail.experiments.training import train

ROOT = Path(__file__).parents[2]


def weights(run):
    return th.nn.utils.parameters_to_vector(SAIL.load(Path(run, "model.zip")).policy.parameters())


def test_a_run_folder_holds_the_whole_record(command, train_line, line_demos):
    printed = command(f"{train_line} --episodes 1 --seed 3").out
    (run,) = Path("runs").iterdir()

    record = yaml.safe_load((run / "run.yml").read_text())
    assert record["format_version"] == 1
    assert record["command"].startswith("sb3-sail train --env Line-v0")
    assert record["settings"]["seed"] == 3
    assert record["versions"]["torch"] == th.__version__
    assert len(Demonstrations.load(run / "demonstrations.npz")) == 1
    assert SAIL.load(run / "model.zip").num_timesteps == 128

    evaluations = json.loads((run / "evaluations.json").read_text())
    assert [(row["quarter"], row["steps"]) for row in evaluations] == [(0, 0), (1, 32), (2, 64), (3, 96), (4, 128)]
    events = EventAccumulator(str(run / "tensorboard")).Reload()
    logged = {event.step: event.value for event in events.Scalars("eval/mean_reward")}
    assert logged == pytest.approx({row["steps"]: row["mean_return"] for row in evaluations})
    assert "sail/td_error" in events.Tags()["scalars"]

    assert f"Demonstrator's return: {format_mean([Demonstrations.load(line_demos)[0].rewards.sum()])}\n" in printed
    assert f"Cloned return:         {format_mean(evaluations[0]['returns'])}\n" in printed
    assert f"Final return:          {format_mean(evaluations[-1]['returns'])}\n" in printed
    assert "eval/success_rate" not in events.Tags()["scalars"]
    assert f"tensorboard --logdir {run / 'tensorboard'}" in printed


def test_the_model_is_what_learn_leaves_whatever_the_evaluations_say(command, train_line, line_demos):
    command(f"{train_line} --out paid")
    command(f"{train_line} --out fined --env-arg pay=-1")
    env = Task("Line-v0").make_vec_env(2, seed=0)
    plain = SAIL("MlpPolicy", env, demonstrations=line_demos, pretrain_steps=20, n_steps=16, n_epochs=1, seed=0)
    expected = th.nn.utils.parameters_to_vector(plain.learn(128).policy.parameters())
    assert th.equal(weights("paid"), expected)
    assert th.equal(weights("fined"), expected)


def test_replay_sail_trains_from_states_only_and_resumes(command, line_demos, monkeypatch):
    line = f"train --env Line-v0 --import toy_envs --demos {line_demos} --states-only --algo replay-sail --steps 128"
    with monkeypatch.context() as patch:
        patch.setenv("TOY_SIGNAL", "SIGINT")
        command(f"{line} --n-envs 1 --set learning_starts=8 --env-arg interrupt_at=50 --out run", status=130)
    command("train --resume run --no-progress")
    assert [row["steps"] for row in RunFolder("run").evaluations()] == [0, 32, 64, 96, 128]
    assert not Demonstrations.load("run/demonstrations.npz").has_actions
    assert ReplaySAIL.load("run/model.zip")._n_updates > 10
    command("inspect run --plot run.png")


@pytest.mark.parametrize(("kept_at", "line"), [(0, "The clone was never beaten"), (32, "policy of step 32 was kept")])
def test_it_says_which_policy_was_kept(command, train_line, monkeypatch, kept_at, line):
    monkeypatch.setattr(SAIL, "kept_at", property(lambda model: min(kept_at, model.num_timesteps)))
    assert line in command(f"{train_line} --steps 64 --out run").out
    assert [row["kept_at"] for row in RunFolder("run").evaluations()] == [0, kept_at, kept_at]


def test_zero_steps_only_clones(command, train_line):
    assert "never beaten" not in command(f"{train_line} --steps 0 --out run").out
    assert [row["steps"] for row in RunFolder("run").evaluations()] == [0]
    command("train --resume run")
    assert len(RunFolder("run").evaluations()) == 1
    command("inspect run --plot run.png")


def test_no_run_is_overwritten(command, refused, train_line, line_run):
    before = (line_run / "model.zip").read_bytes()
    assert "already holds a run" in refused(f"{train_line} --out {line_run}")
    assert (line_run / "model.zip").read_bytes() == before
    Path("notes").mkdir()
    Path("notes/.hidden").write_text("mine")
    assert "not an empty folder" in refused(f"{train_line} --out notes")
    assert "not an empty folder" in refused(f"{train_line} --out notes/.hidden")
    assert len({RunFolder.fresh(RunFolder(line_run).settings).path for _ in range(3)}) == 3


def test_algorithm_arguments_reach_the_model(command, train_line):
    command(
        f"{train_line} --out run --set learning_rate=linear:3e-4 --set weight_decay=1e-3 "
        "--set 'policy_kwargs.net_arch=[7, 5]' --set policy_kwargs.activation_fn=import:torch.nn.ELU"
    )
    model = SAIL.load("run/model.zip")
    assert (model.weight_decay, model.lr_schedule(0.5)) == (0.001, pytest.approx(1.5e-4))
    first, activation, *_ = model.policy.mlp_extractor.policy_net
    assert first.out_features == 7 and isinstance(activation, th.nn.ELU)


def test_dict_observations_get_their_policy_and_statistics(command, toy_envs, quick):
    Demonstrations.record(lambda _: np.array([0.5]), gym.make("Line-v0", as_dict=True), 1, seed=0).save("dict.npz")
    command(f"train --env Line-v0 --env-arg as_dict=true --demos dict.npz --steps 32 {quick} --normalize --out run")
    assert RunFolder("run").settings.policy == "MultiInputPolicy"
    assert command("evaluate run --episodes 2 --json").json["returns"] == RunFolder("run").evaluations()[-1]["returns"]
    command("inspect run --plot run.png")


def test_a_module_in_the_current_folder_registers_its_environment(command, train_line, toy_envs):
    Path("my_lines.py").write_text(
        "import gymnasium, toy_envs\ngymnasium.register('MyLine-v0', toy_envs.Line, max_episode_steps=4)"
    )
    command(f"{train_line} --env MyLine-v0 --import my_lines --steps 0 --out run")
    assert RunFolder("run").evaluations()[0]["lengths"] == [4, 4]


def test_presets_fill_in_only_what_was_left_unsaid():
    hopper = TrainSettings(Task("Hopper-v5"), None).with_preset()
    assert (hopper.n_envs, hopper.steps, hopper.algo_kwargs) == (16, 250_000, {})
    pong = TrainSettings(Task("ALE/Pong-v5"), None, steps=0, algo_kwargs={"gamma": 0.5}).with_preset()
    assert (pong.policy, pong.steps, pong.algo_kwargs["gamma"]) == ("CnnPolicy", 0, 0.5)


@pytest.mark.parametrize("threads", [None, 2])
def test_on_vectors_torch_takes_one_thread_and_gets_its_own_back(tmp_path, line_demos, threads):
    source = DemonstrationSource((str(line_demos),))
    settings = TrainSettings(Task("Line-v0"), source, steps=0, threads=threads, algo_kwargs={"pretrain_steps": 1})
    seen, before = set(), th.get_num_threads()
    th.set_num_threads(3)
    try:
        train(settings, tmp_path / "run", report=lambda _: seen.add(th.get_num_threads()))
        assert (seen, th.get_num_threads()) == ({1}, 3)
    finally:
        th.set_num_threads(before)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--env Lime-v0", "unknown environment Lime-v0"),
        ("--env CartPole-v1", "shape (2,)"),
        ("--env-arg colour=red", "colour"),
        ("--import no_such_module", "no_such_module"),
        ("--demos missing.npz", "missing.npz"),
        ("--episodes 4", "holds 3"),
        ("--max-gib 1e-9", "--max-gib"),
        ("--algo ppo", "sail or replay-sail"),
        ("--policy Transformer", "Transformer"),
        ("--policy CnnPolicy", "images"),
        ("--set gamma", "NAME=VALUE"),
        ("--set gamma=2", "gamma"),
        ("--set gamma=[1,", "cannot read"),
        ("--set gama=0.9", "gama"),
        ("--set seed=1", "--seed"),
        ("--set head=import:torch.Nothing", "Nothing"),
        ("--seed 999999999", "kept for evaluation"),
        ("--wrapper gymnasium.wrappers.Nothing", "cannot import 'gymnasium.wrappers.Nothing'"),
        ("--wrapper gymnasium.wrappers.TimeLimit", "max_episode_steps"),
        ("--wrapper gymnasium.wrappers.TimeLimit=3", "under gymnasium.wrappers.TimeLimit"),
        ("--wrapper builtins.id", "must return an environment"),
        ("--wrapper gymnasium.wrappers.NormalizeObservation", "use --normalize"),
        ("--device abacus", "abacus"),
    ],
)
def test_a_mistake_is_one_line_and_leaves_no_folder(refused, train_line, flags, cause):
    assert cause in refused(f"{train_line} {flags}")
    assert not Path("runs").exists()


@pytest.mark.parametrize("line", ["train --steps many", "train --stesp 5", "fly", "evaluate", "train --n-envs 0"])
def test_a_command_line_that_does_not_parse_is_one_line(refused, line):
    refused(line, status=2)


@pytest.mark.parametrize("failure", [ConnectionResetError, EOFError, FileNotFoundError])
def test_an_environments_failure_keeps_its_traceback(command, train_line, failure):
    with pytest.raises(failure):
        command(f"{train_line} --env-arg failure={failure.__name__}")


def test_the_success_rate_is_printed_stored_and_logged(command, train_line):
    printed = command(f"{train_line} --env-arg goal_key=is_success --steps 0 --eval-episodes 6 --out run").out
    (evaluation,) = RunFolder("run").evaluations()
    assert evaluation["success_rate"] == np.mean(evaluation["successes"]) > 0
    rate = format_mean(evaluation["successes"])
    assert printed.count(f"success rate {rate}\n") == 3
    (event,) = EventAccumulator("run/tensorboard").Reload().Scalars("eval/success_rate")
    assert event.value == pytest.approx(evaluation["success_rate"])
    assert f"Success rate: {rate}\n" in command("evaluate run --episodes 6").out


def test_text_in_an_observation_gets_a_remedy_that_works_and_stays_with_the_run(command, refused, train_line):
    line = f"{train_line} --steps 0 --wrapper toy_envs:WithMission --out run"
    complaint = refused(line)
    assert "the observation 'mission' of Line-v0 is a Text" in complaint
    command(f"{line} {complaint.partition('leave it out with ')[2]} --wrapper gymnasium.wrappers.FlattenObservation")
    assert len(yaml.safe_load(Path("run/run.yml").read_text())["settings"]["task"]["wrappers"]) == 3
    assert "--import toy_envs" in refused("evaluate run")
    figures = command("evaluate run --import toy_envs --episodes 2 --json").json
    assert figures["returns"] == RunFolder("run").evaluations()[0]["returns"]
    assert "FlattenObservation" in refused(f"{train_line} --env Blackjack-v1")


def test_a_newer_or_damaged_run_is_refused(refused, line_run):
    shutil.copytree(line_run, "run")
    record = Path("run/run.yml")
    record.write_text(record.read_text().replace("format_version: 1", "format_version: 2"))
    assert "upgrade" in refused("evaluate run")
    record.write_text("")
    assert "cannot read run/run.yml" in refused("evaluate run")
    assert "not a run folder" in refused("evaluate elsewhere")


@pytest.mark.parametrize("start", ["-m sb3_sail", "scripts/train_mujoco.py", "scripts/train_atari.py"])
def test_help_does_not_import_torch(start):
    arguments = [sys.executable, "-X", "importtime", *start.split(), "--help"]
    done = subprocess.run(arguments, cwd=ROOT, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "Usage: sb3-sail" in done.stdout
    assert "typer" in imported and "torch" not in imported


@pytest.mark.parametrize(("flag", "steps"), [("", 66), ("--steps 128", 128)])
def test_a_run_that_was_given_no_steps_ends_once_it_has_settled(command, train_line, monkeypatch, flag, steps):
    monkeypatch.setitem(PRESETS["default"]["sail"], "steps", 132)
    monkeypatch.setattr("sb3_sail.imitation.guard.Guard.has_settled", lambda _: True)
    command(f"{train_line.replace('--steps 128', flag)} --out run")
    assert RunFolder("run").is_finished() and RunFolder("run").evaluations()[-1]["steps"] == steps
    command("train --resume run --steps 192")
    assert RunFolder("run").evaluations()[-1]["steps"] >= 192


@pytest.mark.parametrize("mission", [False, True])
def test_a_grid_too_small_for_a_cnn_gets_a_remedy_that_works(command, refused, toy_envs, mission):
    line = f"train --import toy_envs --env Line-v0 --wrapper 'toy_envs:WithGrid={{mission: {mission}}}' --steps 0"
    np.savez("grids.npz", observations=np.arange(4 * 147).reshape(4, 7, 7, 3) % 9)
    np.savez("flat.npz", observations=np.arange(4 * 147).reshape(4, 147) % 9)
    remedy = re.search(r"--wrapper.*FlattenObservation", refused(f"{line} --demos grids.npz"))[0]
    command(f"{line} {remedy} --demos flat.npz --eval-episodes 1 --out run")
    assert yaml.safe_load(Path("run/run.yml").read_text())["settings"]["policy"] == "MlpPolicy"


def test_several_cores_give_the_run_that_one_does(command, train_line):
    for threads in (1, 2):
        command(f"{train_line} --n-envs 8 --set keep_best=false --threads {threads} --out run{threads}")
    one, two = (RunFolder(f"run{threads}").evaluations()[-1]["returns"] for threads in (1, 2))
    assert two == pytest.approx(one, rel=1e-3) != RunFolder("run1").evaluations()[0]["returns"]


def test_the_demo_starts_from_a_clone_that_falls_and_leaves_a_picture(command):
    printed = command("demo --steps 0 --out run").out
    assert float(printed.split("Clone:")[1].split()[0]) < 0.5
    assert Path("run/clone-and-result.png").read_bytes().startswith(b"\x89PNG")
