"""Training into a run folder, from the start or from its last checkpoint."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.logger import configure
from stable_baselines3.common.vec_env import VecEnv

from sb3_sail.base import STILL_THE_CLONE
from sb3_sail.demonstrations import DemonstrationError, Demonstrations
from sb3_sail.experiments.algorithms import algorithm_class
from sb3_sail.experiments.arguments import build_arguments
from sb3_sail.experiments.checkpointer import Checkpointer
from sb3_sail.experiments.errors import UsageError
from sb3_sail.experiments.normalization import Normalization, start_normalizing
from sb3_sail.experiments.run_folder import RunFolder
from sb3_sail.experiments.runtime import check_device, count_cores, torch_threads
from sb3_sail.experiments.settings import TrainSettings, default_policy
from sb3_sail.experiments.tasks import FLATTEN, has_tiny_image

Report = Callable[[str], None]


class RunInterrupted(KeyboardInterrupt):
    """Ctrl-C or SIGTERM stopped a run, which ``resume`` can go on with."""

    def __init__(self, run: RunFolder) -> None:
        super().__init__(str(run.path))
        self.run = run


def train(
    settings: TrainSettings,
    out: Path | None = None,
    command: str | None = None,
    trusted: bool = False,
    progress_bar: bool = False,
    report: Report = print,
) -> RunFolder:
    """Start a run, in ``out`` or under ``runs``. Settings that cannot work are refused before its folder is made."""
    if out is not None:
        RunFolder(out).check_unused()
    demonstrations = None
    if settings.demonstrations is not None:
        demonstrations = settings.demonstrations.load(trusted, settings.task)
        settings = replace(settings, demonstrations=settings.demonstrations.absolute())
    settings = settings.with_preset(demonstrations)
    with _training_env(settings) as env:
        settings = replace(settings, policy=settings.policy or default_policy(env.observation_space))
        model = _new_model(settings, env, demonstrations)
        run = RunFolder.fresh(settings) if out is None else RunFolder(out)
        with run.locked():
            run.start(settings, command)
            try:
                _learn(run, model, demonstrations, progress_bar, report)
            except DemonstrationError:
                run.discard()  # The mended command will want the same folder.
                raise
    return run


def resume(
    run: RunFolder, steps: int | None, threads: int | None, device: str | None, progress_bar: bool, report: Report
) -> RunFolder:
    """Go on from the last whole checkpoint, or from the start if there is none, up to a total of ``steps``."""
    settings = replace(run.settings, threads=threads or run.settings.threads, device=device or run.settings.device)
    with run.locked():
        if steps is None and run.is_finished():
            return run
        demonstrations = run.load_demonstrations()
        checkpoint = run.checkpoint() if run.checkpoints() else None
        with _training_env(settings, checkpoint.load_normalization() if checkpoint else None) as env:
            if checkpoint is None:
                model = _new_model(settings, env, demonstrations)
            else:
                model = checkpoint.load_model(settings.device, env=env, demonstrations=demonstrations)
                checkpoint.restore_buffer(model)
            if steps is not None:
                run.extend(steps)
            if not run.is_finished():
                _learn(run, model, demonstrations, progress_bar, report)
    return run


@contextmanager
def _training_env(settings: TrainSettings, saved: Normalization | None = None) -> Iterator[VecEnv]:
    assert settings.n_envs is not None
    check_device(settings.device)
    normalizer = partial(saved, training=True) if saved else start_normalizing if settings.normalize else None
    env = settings.task.make_training_env(settings.n_envs, settings.seed, normalizer, count_cores(settings.threads))
    with closing(env), torch_threads(settings.threads, env.observation_space):
        yield env


def _new_model(settings: TrainSettings, env: VecEnv, demonstrations: Demonstrations | None) -> BaseAlgorithm:
    algorithm = algorithm_class(settings.algo)
    arguments = build_arguments(settings.algo_kwargs)
    try:
        return algorithm(
            settings.policy, env, demonstrations=demonstrations, seed=settings.seed, device=settings.device, **arguments
        )
    except DemonstrationError:
        raise
    except RuntimeError as error:
        if not has_tiny_image(env.observation_space):
            raise
        advice = f"flatten it with {FLATTEN}, for the demonstrations too"
        raise UsageError(f"{settings.task.env_id} shows an image too small for a CNN; {advice}") from error
    except (TypeError, ValueError, AssertionError, NotImplementedError) as error:
        given = ", ".join(f"{name}={value!r}" for name, value in settings.algo_kwargs.items())
        raise UsageError(f"cannot build {algorithm.__name__}({given}): {error}") from error


def _learn(
    run: RunFolder, model: Any, demonstrations: Demonstrations | None, progress_bar: bool, report: Report
) -> None:
    checkpointer = Checkpointer(run, model, report)
    model.set_logger(configure(str(run.tensorboard_path), ["tensorboard", *(["stdout"] if model.verbose else [])]))
    try:
        report(f"Run folder: {run.path}")
        run.save_demonstrations(demonstrations)
        remaining = checkpointer.total_steps - model.num_timesteps
        if remaining > 0 or not run.checkpoints():
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", STILL_THE_CLONE)  # The command's report says so.
                model.learn(remaining, checkpointer, reset_num_timesteps=False, progress_bar=progress_bar)
        if checkpointer.was_interrupted:
            raise KeyboardInterrupt
        checkpointer.finish()
        for sentence in model.inferred:
            report(sentence)
    except KeyboardInterrupt:
        raise RunInterrupted(run) from None
    finally:
        checkpointer.restore_signal_handlers()
        model.logger.close()
