"""The callback that keeps a run folder up to date while its model learns."""

import math
import signal
import threading
import time
from collections.abc import Callable
from typing import Any

from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.callbacks import BaseCallback

from sb3_sail.base import ImitationAlgorithm
from sb3_sail.experiments.evaluation import evaluate, format_scores
from sb3_sail.experiments.normalization import Normalization
from sb3_sail.experiments.run_folder import RunFolder

QUARTERS = 4
EARLIEST_END = 0.5  # Of the preset's steps.
# Figures by the names that SB3's EvalCallback gives them.
LOGGED = {"mean_reward": "mean_return", "mean_ep_length": "mean_length", "success_rate": "success_rate"}
# Launchers such as `timeout` deliver one signal twice. Only a later one is the user insisting on a stop.
ECHO_SECONDS = 1.0


class Checkpointer(BaseCallback):
    """Save checkpoints, evaluate after cloning and at each quarter, and turn Ctrl-C into a saved stop.

    Evaluations are only reported: nothing here chooses a policy by them.
    """

    model: ImitationAlgorithm

    def __init__(self, run: RunFolder, model: BaseAlgorithm, report: Callable[[str], None]) -> None:
        super().__init__()
        self.init_callback(model)
        self.run, self.total_steps, self.report = run, run.settings.steps or 0, report
        self.was_interrupted = False
        self._stop_requested_at: float | None = None
        earlier = [row for row in run.evaluations() if row["steps"] <= model.num_timesteps]
        self._last_evaluated: int = earlier[-1]["steps"] if earlier else -1
        self._seconds: float = earlier[-1]["seconds"] if earlier else 0.0
        self._evaluated_policy: int | None = None  # The same one would play the same episodes again.
        self._last_saved = -math.inf
        self._steps_learned_from = 0
        self._learning_since = time.monotonic()
        self._previous_handlers: dict[int, Any] = {}

    def finish(self) -> None:
        """Save and evaluate the policy that ``learn`` left."""
        self._save()
        self.run.publish()
        if self._last_evaluated < self.model.num_timesteps:
            self._evaluate()

    def restore_signal_handlers(self) -> None:
        """Let Ctrl-C interrupt at once again."""
        while self._previous_handlers:
            signal.signal(*self._previous_handlers.popitem())

    def _on_training_start(self) -> None:
        # Not sooner: cloning would ignore the request, and leaves nothing to resume until it ends.
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM):
                self._previous_handlers[number] = signal.signal(number, self._request_stop)

    def _request_stop(self, *_: Any) -> None:
        if self._stop_requested_at is None:
            self._stop_requested_at = time.monotonic()
        elif time.monotonic() - self._stop_requested_at > ECHO_SECONDS:
            raise KeyboardInterrupt

    def _on_rollout_start(self) -> None:
        self._steps_learned_from = self.model.num_timesteps
        if self._quarter(self.model.num_timesteps) > self._quarter(self._last_evaluated):
            self._save()
            self._evaluate()
        elif time.monotonic() - self._last_saved >= self.run.settings.checkpoint_seconds:
            self._save()

    def _on_step(self) -> bool:
        if self._stop_requested_at is not None:
            # The unfinished rollout is dropped, so a resumed run takes those steps again.
            self.model.num_timesteps = self._steps_learned_from
            self._save()
            self.was_interrupted = True
        elif self.run.settings.may_end_early and self._is_done():
            self.total_steps = self.model.num_timesteps
            self.run.set_total(self.total_steps)
            self.report("Play has stopped coming nearer to the demonstrations, so the run ends here.")
            return False
        return not self.was_interrupted

    def _is_done(self) -> bool:
        is_due = self.model.num_timesteps >= EARLIEST_END * self.total_steps
        return is_due and not self.model.reward_coef and self.model.guard.has_settled()

    def _save(self) -> None:
        self.run.save_checkpoint(self.model)
        self._last_saved = time.monotonic()

    def _quarter(self, steps: int) -> int:
        return min(QUARTERS * steps // max(self.total_steps, 1), QUARTERS)

    def _evaluate(self) -> None:
        self._seconds += time.monotonic() - self._learning_since
        settings, steps = self.run.settings, self.model.num_timesteps
        normalization = Normalization.of(self.model.get_vec_normalize_env())
        if self.model.kept_at != self._evaluated_policy or normalization is not None:
            self._figures = evaluate(self.model, settings.task, settings.eval_episodes, normalization)
        figures, self._evaluated_policy = self._figures, self.model.kept_at
        when = {"quarter": self._quarter(steps), "steps": steps, "seconds": self._seconds}
        self.run.add_evaluation(when | {"kept_at": self.model.kept_at, "inferred": self.model.inferred} | figures)
        self._last_evaluated = steps
        for tag, name in LOGGED.items():
            if figures[name] is not None:
                self.logger.record(f"eval/{tag}", figures[name])
        self.logger.dump(steps)
        self.report(f"{steps:>11,} steps: return {format_scores(figures)}")
        self._learning_since = time.monotonic()
