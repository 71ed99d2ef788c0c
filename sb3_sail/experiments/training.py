"""Training into a run folder, from the start or from its last checkpoint."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.logger import configure
from stable_baselines3.common.vec_env import VecEnv

from sb3_sail.demonstrations import DemonstrationError, Demonstrations
from sb3_sail.experiments.algorithms import algorithm_class
from sb3_sail.experiments.arguments import build_arguments
from sb3_sail.experiments.errors import UsageError
from sb3_sail.experiments.keeper import RunKeeper
from sb3_sail.experiments.normalization import start_normalizing
from sb3_sail.experiments.run_folder import RunFolder
from sb3_sail.experiments.runtime import check_device, torch_threads
from sb3_sail.experiments.settings import TrainSettings, default_policy
from sb3_sail.experiments.sources import episode_returns
from sb3_sail.experiments.tasks import Normalizer


@dataclass(frozen=True)
class TrainResult:
    """What a run came to."""

    run: RunFolder
    demonstrator_return: float | None
    evaluations: list[dict[str, Any]]

    @property
    def cloned_return(self) -> float:
        return self.evaluations[0]["mean_return"]

    @property
    def final_return(self) -> float:
        return self.evaluations[-1]["mean_return"]


class RunInterrupted(KeyboardInterrupt):
    """Ctrl-C or SIGTERM stopped a run, which ``resume`` can go on with."""

    def __init__(self, run: RunFolder) -> None:
        super().__init__(str(run.path))
        self.run = run


def train(
    settings: TrainSettings,
    out: Path | str | None = None,
    *,
    command: str | None = None,
    progress_bar: bool = False,
    report: Callable[[str], None] = lambda line: None,
) -> TrainResult:
    """Start a run. Settings that cannot work are refused before its folder is made."""
    if out is not None:
        RunFolder(out).check_unused()
    demonstrations = None
    if settings.demonstrations is not None:
        demonstrations = settings.demonstrations.load()
        settings = replace(settings, demonstrations=settings.demonstrations.absolute())
    settings = settings.with_preset(has_actions=demonstrations is not None and demonstrations.has_actions)
    with _training_env(settings, start_normalizing if settings.normalize else None) as env:
        settings = replace(settings, policy=settings.policy or default_policy(env.observation_space))
        model = _new_model(settings, env, demonstrations)
        run = RunFolder.fresh(settings) if out is None else RunFolder(out)
        with run.locked():
            run.start(settings, command)
            return _learn(run, model, demonstrations, progress_bar, report)


def resume(
    path: Path | str,
    *,
    threads: int | None = None,
    device: str | None = None,
    progress_bar: bool = False,
    report: Callable[[str], None] = lambda line: None,
) -> TrainResult:
    """Go on with a run from its last whole checkpoint, or from the start if it has none."""
    run = RunFolder(path)
    settings = replace(run.settings, threads=threads or run.settings.threads, device=device or run.settings.device)
    with run.locked(), ExitStack() as stack:
        demonstrations = run.load_demonstrations()
        if run.checkpoints():
            checkpoint = run.checkpoint()
            normalization = checkpoint.load_normalization()
            normalizer = None if normalization is None else partial(normalization, training=True)
            env = stack.enter_context(_training_env(settings, normalizer))
            model = checkpoint.load_model(env=env, demonstrations=demonstrations, device=settings.device)
        else:
            env = stack.enter_context(_training_env(settings, start_normalizing if settings.normalize else None))
            model = _new_model(settings, env, demonstrations)
        return _learn(run, model, demonstrations, progress_bar, report)


@contextmanager
def _training_env(settings: TrainSettings, normalizer: Normalizer | None) -> Iterator[VecEnv]:
    assert settings.n_envs is not None
    check_device(settings.device)
    env = settings.task.make_vec_env(settings.n_envs, settings.seed, normalizer)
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
    except (TypeError, ValueError, AssertionError, NotImplementedError) as error:
        given = ", ".join(f"{name}={value!r}" for name, value in settings.algo_kwargs.items())
        raise UsageError(f"cannot build {algorithm.__name__}({given}): {error}") from error


def _learn(
    run: RunFolder,
    model: BaseAlgorithm,
    demonstrations: Demonstrations | None,
    progress_bar: bool,
    report: Callable[[str], None],
) -> TrainResult:
    total_steps = run.settings.steps
    assert total_steps is not None
    keeper = RunKeeper(run, total_steps, report)
    with _logging_to(run, model):
        try:
            report(f"Run folder: {run.path}")
            run.save_demonstrations(demonstrations)
            keeper.init_callback(model)
            if model.num_timesteps < total_steps or not run.checkpoints():
                remaining = total_steps - model.num_timesteps
                model.learn(remaining, keeper, reset_num_timesteps=False, progress_bar=progress_bar)
            if keeper.stopped:
                raise KeyboardInterrupt
            keeper.finish()
        except KeyboardInterrupt:
            raise RunInterrupted(run) from None
        finally:
            keeper.restore_signal_handlers()
    returns = None if demonstrations is None else episode_returns(demonstrations)
    return TrainResult(run, None if returns is None else float(np.mean(returns)), run.evaluations())


@contextmanager
def _logging_to(run: RunFolder, model: BaseAlgorithm) -> Iterator[None]:
    logger = configure(str(run.tensorboard_path), ["tensorboard", *(["stdout"] if model.verbose else [])])
    model.set_logger(logger)
    with closing(logger):
        yield
