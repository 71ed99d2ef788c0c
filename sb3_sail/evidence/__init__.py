"""What the simulator's own steps say of the demonstrations: whether they fit it, and how they ended."""

from typing import Any

import numpy as np

from sb3_sail.common.clock import Clock
from sb3_sail.common.steps import Step
from sb3_sail.demonstrations.fitting import FittedDemonstrations
from sb3_sail.evidence.endings import EndingEvidence
from sb3_sail.evidence.fit import FitCheck
from sb3_sail.imitation.comparison import Comparison

# Endings are judged again whenever the model's steps have grown by this factor: a better policy reaches new ones.
GROWTH = 1.3


class Evidence:
    """Watches the steps that learning takes, and keeps what they have shown."""

    def __init__(self, comparison: Comparison, clock: Clock) -> None:
        self._comparison, self._clock = comparison, clock
        self._demonstrations: FittedDemonstrations | None = None
        self._fit_check: FitCheck | None = None
        self._endings = EndingEvidence()
        self._checksum = self._judged_at = 0  # Of the demonstrations that the rest is about; in the model's steps.
        self._fits = False
        self._ended: list[int] = []  # The demonstrated steps that were found to end in a terminal state.

    def prepare(self, check_fit: bool) -> bool:
        """Get ready for a call of ``learn``, and return whether the demonstrations are others than before."""
        demonstrations = self._comparison.demonstrations
        if demonstrations is None:
            return False
        if are_new := demonstrations.checksum != self._checksum:
            self._checksum, self._judged_at, self._fits, self._ended = demonstrations.checksum, 0, False, []
        if demonstrations is not self._demonstrations:
            self._demonstrations, self._endings, self._fit_check = demonstrations, EndingEvidence(), None
            demonstrations.terminals[np.intersect1d(demonstrations.open_ends, self._ended).astype(int)] = True
        # Steps that were each scaled by other statistics cannot be compared with anything.
        is_wanted = check_fit and not self._fits and not demonstrations.is_scale_drifting
        self._fit_check = (self._fit_check or FitCheck(demonstrations)) if is_wanted else None
        return are_new

    def observe(self, step: Step) -> None:
        if self._fit_check is not None and self._fit_check.observe(step):
            self._fits, self._fit_check = True, None
        if self._demonstrations is not None and len(self._demonstrations.open_ends):
            self._endings.observe(step)
            is_due = self._clock.steps >= GROWTH * self._judged_at and self._comparison.encoder.fitted
            if is_due and self._endings.is_enough:
                self._judge_endings(self._demonstrations)

    def _judge_endings(self, demonstrations: FittedDemonstrations) -> None:
        comparison, stops = self._comparison, demonstrations.open_ends
        passed = np.concatenate([steps[: 1 + 3 * len(steps) // 4] for steps in comparison.episodes()])
        demonstrations.terminals[stops] = ended = self._endings.judge(comparison, stops, passed)
        if stops[ended].tolist() != self._ended:
            comparison.fit_endings()
        self._ended, self._judged_at = stops[ended].tolist(), self._clock.steps

    def describe(self) -> list[str]:
        """Say what was concluded of the episodes that have no end flag."""
        if (demonstrations := self._comparison.demonstrations) is None or not len(demonstrations.open_ends):
            return []
        n_open, n_ended = len(demonstrations.open_ends), len(self._ended)
        if not self._judged_at:
            found = "They count as cut off, until the simulator ends an episode where they stop."
        elif n_ended in (0, n_open):
            found = (
                "They stop where the simulator ends its own episodes, so they count as terminated."
                if n_ended
                else "The simulator has ended no episode where they stop, so far, so they count as cut off."
            )
        else:
            found = f"{n_ended} stop where the simulator ends its own, and count as terminated. The rest were cut off."
        return [f"Episodes with no end flag: {n_open}. {found}"]

    def state_dict(self) -> dict[str, Any]:
        return {name: getattr(self, f"_{name}") for name in ("checksum", "judged_at", "fits", "ended")}

    def load_state_dict(self, state: dict[str, Any], strict: bool = True) -> None:
        for name, value in state.items():
            setattr(self, f"_{name}", value)
        self._demonstrations = None
