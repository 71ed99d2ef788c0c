"""In a process of its own, since importing RL Zoo patches Gymnasium."""

import json
import subprocess
import sys

from sb3_sail import Demonstrations
from sb3_sail.envs.atari import make_atari
from sb3_sail.experiments.algorithms import CLASS_NAMES, algorithm_class

LAUNCH_EACH = """
import json, sys
from sb3_sail.zoo import main
for arguments in json.loads(sys.argv[1]):
    sys.argv[1:] = arguments.split()
    main()
"""
SHORT_ROLLOUTS = {"sail": "n_steps:16", "replay-sail": "buffer_size:1000"}


def test_zoo_trains_reloads_and_goes_on_training(tmp_path):
    Demonstrations.record(lambda _: 0, "CartPole-v1", 1, seed=0).save(tmp_path / "left.npz")
    (tmp_path / "mine.yml").write_text(
        "CartPole-v1: {policy: MlpPolicy, n_timesteps: 32, n_steps: 32, normalize: true, demonstrations: left.npz}"
    )
    algos = list(CLASS_NAMES)
    common = "--env CartPole-v1 --seed 0 --eval-freq -1"
    commands = []
    for algo in algos:
        settings = f"-n 64 --hyperparams demonstrations:'left.npz' n_envs:2 pretrain_steps:20 {SHORT_ROLLOUTS[algo]}"
        commands += [
            f"train --algo {algo} {common} -f logs {settings}",
            f"train --algo {algo} {common} -f more -i logs/{algo}/CartPole-v1_1/CartPole-v1.zip {settings}",
            f"enjoy --algo {algo} --env CartPole-v1 -f logs --no-render --deterministic -n 50",
        ]
    commands.append(f"train {common} -f own --conf-file mine.yml --hyperparams pretrain_steps:20")
    done = subprocess.run(
        [sys.executable, "-c", LAUNCH_EACH, json.dumps(commands)], cwd=tmp_path, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr

    for folder, algo in [*((folder, algo) for folder in ("logs", "more") for algo in algos), ("own", "sail")]:
        model = algorithm_class(algo).load(tmp_path / folder / algo / "CartPole-v1_1" / "CartPole-v1.zip")
        assert model.num_timesteps == (32 if folder == "own" else 64)
        assert model.reward_coef == 0, "the demonstrations did not reach the class"
    # Always pushing left drops the pole within a dozen steps.
    lengths = [int(line.split()[-1]) for line in done.stdout.splitlines() if line.startswith("Episode Length")]
    assert len(lengths) >= 4 * len(algos) and max(lengths) <= 12


def test_zoo_trains_on_an_atari_game_with_its_evaluation_environment(tmp_path):
    Demonstrations.record(lambda _: 2, make_atari("ALE/Pong-v5", max_num_frames_per_episode=120), 1).save(
        tmp_path / "pong.npz"
    )
    settings = "demonstrations:'pong.npz' n_envs:1 pretrain_steps:1 n_steps:8 n_epochs:1"
    command = f"train --env ALE/Pong-v5 -f logs -n 8 --hyperparams {settings}"
    done = subprocess.run([sys.executable, "-m", "sb3_sail.zoo", *command.split()], cwd=tmp_path, capture_output=True)
    assert done.returncode == 0, done.stderr
    (path,) = tmp_path.glob("logs/sail/*/ALE-Pong-v5.zip")
    assert algorithm_class("sail").load(path).observation_space.shape == (4, 84, 84)
