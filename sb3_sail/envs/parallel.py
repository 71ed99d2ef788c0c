"""Stepping environments on several cores."""

import multiprocessing
import signal
import traceback
from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import chain
from multiprocessing.connection import Connection
from multiprocessing.util import Finalize
from operator import methodcaller
from typing import Any

import gymnasium as gym
import numpy as np
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv
from stable_baselines3.common.vec_env.base_vec_env import (
    CloudpickleWrapper,
    VecEnvIndices,
    VecEnvObs,
    VecEnvStepReturn,
)

from sb3_sail.common.nested import map_arrays


class ParallelVecEnv(VecEnv):
    """Gives the results of ``DummyVecEnv``, with each of several processes stepping a group of the environments.

    ``SubprocVecEnv`` has a process and a message for each environment, which costs more than most simulators' steps.

    :param env_fns: A function that makes each environment.
    :param n_processes: Counts this process, which steps the first group.
    """

    def __init__(self, env_fns: Sequence[Callable[[], gym.Env]], n_processes: int) -> None:
        self._groups = np.array_split(np.arange(len(env_fns)), min(n_processes, len(env_fns)))
        own, *others = ([env_fns[index] for index in group] for group in self._groups)
        self._own = DummyVecEnv(own)  # First, so that an environment that cannot be made says so here.
        self._pipes: list[Connection] = []
        self._workers = []
        for makers in others:
            mine, theirs = multiprocessing.Pipe()
            self._pipes.append(mine)
            arguments = (theirs, self._pipes, CloudpickleWrapper(makers))
            self._workers.append(multiprocessing.Process(target=_serve, args=arguments))  # A daemon could start none.
            self._workers[-1].start()
            theirs.close()
            Finalize(self, mine.close, exitpriority=0)  # At exit, before Python waits for the worker.
        self._replies("could not be made in a worker process, so ask for one process (`--threads 1`)")
        super().__init__(len(env_fns), self._own.observation_space, self._own.action_space)
        self.metadata = self._own.metadata

    def _run(self, jobs: Sequence[Callable[[VecEnv], Any]]) -> list[Any]:
        """Run one job on each group, all at once."""
        for pipe, job in zip(self._pipes, jobs[1:], strict=True):
            pipe.send(job)
        try:
            results = [jobs[0](self._own)]
        finally:
            replies = self._replies("failed in a worker process")
        return results + replies

    def _replies(self, complaint: str) -> list[Any]:
        replies = [pipe.recv() for pipe in self._pipes]
        for _, failure in replies:
            if failure:
                raise RuntimeError(f"An environment {complaint}:\n{failure}")
        return [result for result, _ in replies]

    def reset(self) -> VecEnvObs:
        jobs = [_Reset([self._seeds[i] for i in group], [self._options[i] for i in group]) for group in self._groups]
        observations, infos = zip(*self._run(jobs), strict=True)
        self._reset_seeds()
        self._reset_options()
        self.reset_infos = [info for part in infos for info in part]
        return _join(observations)

    def step_async(self, actions: np.ndarray) -> None:
        self._actions = actions

    def step_wait(self) -> VecEnvStepReturn:
        results = self._run([methodcaller("step", self._actions[group]) for group in self._groups])
        observations, rewards, dones, infos = zip(*results, strict=True)
        return _join(observations), _join(rewards), _join(dones), [info for part in infos for info in part]

    def _ask(self, indices: VecEnvIndices, method: str, *args: Any, **kwargs: Any) -> list[Any]:
        wanted = list(self._get_indices(indices))
        shares = [[index for index in group.tolist() if index in wanted] for group in self._groups]
        places = [np.searchsorted(group, share).tolist() for group, share in zip(self._groups, shares, strict=True)]
        results = self._run([methodcaller(method, *args, indices=each, **kwargs) for each in places])
        answers = dict(zip(chain(*shares), chain(*(part or () for part in results)), strict=False))
        return [answers.get(index) for index in wanted]  # `set_attr` gives none.

    def has_attr(self, attr_name: str) -> bool:
        return self._own.has_attr(attr_name)

    def get_attr(self, attr_name: str, indices: VecEnvIndices = None) -> list[Any]:
        return self._ask(indices, "get_attr", attr_name)

    def set_attr(self, attr_name: str, value: Any, indices: VecEnvIndices = None) -> None:
        self._ask(indices, "set_attr", attr_name, value)

    def env_method(self, method_name: str, *args: Any, indices: VecEnvIndices = None, **kwargs: Any) -> list[Any]:
        return self._ask(indices, "env_method", method_name, *args, **kwargs)

    def env_is_wrapped(self, wrapper_class: type[gym.Wrapper], indices: VecEnvIndices = None) -> list[bool]:
        return self._ask(indices, "env_is_wrapped", wrapper_class)

    def get_images(self) -> Sequence[np.ndarray | None]:
        return list(chain(*self._run([methodcaller("get_images")] * len(self._groups))))

    def close(self) -> None:
        for pipe in self._pipes:
            pipe.close()
        self._own.close()
        for worker in self._workers:
            worker.join()


class _Reset:
    def __init__(self, seeds: list[int | None], options: list[dict[str, Any]]) -> None:
        self._seeds, self._options = seeds, options

    def __call__(self, env: VecEnv) -> tuple[VecEnvObs, list[dict[str, Any]]]:
        env._seeds, env._options = self._seeds, self._options
        return env.reset(), env.reset_infos


def _join(parts: Sequence[Any]) -> Any:
    return map_arrays(lambda *arrays: np.concatenate(arrays), *parts)


def _serve(pipe: Connection, parents_ends: list[Connection], makers: CloudpickleWrapper) -> None:
    """Run jobs until the pipe closes, as it also does when the parent dies."""
    for end in parents_ends:
        end.close()
    try:
        env = DummyVecEnv(makers.var)
    except Exception:
        pipe.send((None, traceback.format_exc()))
        return
    # Signals reach the whole process group, and the parent may want to save first.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: None)  # Programs that an environment starts would inherit SIG_IGN.
    with suppress(EOFError, ConnectionError):
        pipe.send((None, None))
        while True:
            job = pipe.recv()
            try:
                pipe.send((job(env), None))
            except Exception:
                pipe.send((None, traceback.format_exc()))
    env.close()
