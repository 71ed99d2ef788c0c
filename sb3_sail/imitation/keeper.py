"""Keeping the best policy so far, while another goes on learning."""

from collections.abc import Sequence
from copy import deepcopy
from typing import Any, NamedTuple

import numpy as np
from stable_baselines3.common.logger import Logger
from torch import Tensor

from sb3_sail.common.weights import Weights

# Each judged episode's distance from the demonstrations, and its return.
Record = list[tuple[float, float]]

WEIGHTS = ("learner", "average", "candidate", "kept", "clone")
COUNTS = (
    "steps",
    "judged_steps",
    "round_steps",
    "last_round_at",
    "averaged_at",
    "candidate_at",
    "kept_at",
    "short_calls",
)
FIELDS = (*COUNTS, "age", "candidate_age", "doubts_clone", "conditions")
RECORDS = ("candidate", "recent", "best", "clone")
# A few episodes say little. Successive candidates are alike, so they share a record unless their own ones disagree.
SHARED_ROUNDS = 3
# A candidate must beat the clone by this many standard errors. On distance alone, it must also gain this share:
# less than that is style, and says nothing of skill.
MARGIN, MIN_GAIN = 0.5, 0.1
# A later policy has learned from more, and the best record was partly luck. So a candidate may be behind that by
# this share of its gain over the clone, plus so many standard errors, in its own episodes and in the shared ones.
TOLERANCE, OWN_ERRORS, SHARED_ERRORS = 0.03, 0.8, 1.5
# At equal weights. The reward measures what the user wants, where the distance stands in for it.
REWARD_PRIORITY = 4.0
# Where episodes outlast this much learning, as among very many environments, a newer average takes over in mid-play.
STALE_AGE = 24_000
# Learning has settled when so many episodes all lie within this share of the best policy's gain over the clone.
SETTLED_EPISODES, SETTLED_SHARE = 8, 0.05


class Estimate(NamedTuple):
    """A policy's mean cost, and its standard error."""

    mean: float
    error: float

    @classmethod
    def of(cls, record: Record, coefs: np.ndarray) -> "Estimate":
        costs = np.dot(record, coefs)
        return cls(costs.mean(), costs.std(ddof=1) / len(costs) ** 0.5)

    def exceeds(self, bar: float, bars_error: float, n_errors: float) -> bool:
        return self.mean > bar + n_errors * np.hypot(self.error, bars_error)


class Keeper:
    """Holds the policy's several sets of weights. Between updates the policy itself has the kept ones.

    The ``learner`` explores and is updated, and ``average`` follows it. From time to time the average becomes the
    ``candidate``, plays some episodes, and is ``kept`` if it does better than the ``clone`` and no worse than the best.

    :param places: The policy's parameters and buffers that learning can change.
    """

    def __init__(self, places: Sequence[Tensor]) -> None:
        self.learner, self.average, self.candidate, self.kept, self.clone = (Weights(places) for _ in WEIGHTS)
        self.steps = self.judged_steps = self.round_steps = 0  # In the model's life, those judged, and in this round.
        self.last_round_at = self.averaged_at = self.candidate_at = self.kept_at = 0  # The clone is of step 0.
        self.age = self.candidate_age = 0.0  # Steps as the default schedules count them.
        self.doubts_clone = False
        self.short_calls = 0  # Calls of `learn` in a row that reset the environments, and were shorter than an episode.
        self.conditions: dict[str, int] = {}
        self.records: dict[str, Record] = {name: [] for name in RECORDS}
        self._places = places

    def follow_policy(self) -> None:
        """Start again from the policy's weights. They were cloned, or the user set them."""
        for name in WEIGHTS:
            getattr(self, name).assign(self._places)
        self.kept_at, self.conditions = 0, {}

    def judge_under(self, conditions: dict[str, int], judged_share: float) -> None:
        """Records hold only under the same conditions. Under new ones, the kept policy takes the clone's place."""
        self.clone.assign(self.kept.values)
        self.records, self.conditions = {name: [] for name in RECORDS}, conditions
        self.judged_steps = int(judged_share * self.steps)

    def update_average(self, last_share: float) -> None:
        """Count the learner in. The average lags as far as a plain mean over this last share of all steps would."""
        elapsed, self.averaged_at = self.steps - self.averaged_at, self.steps
        span = last_share * self.steps / 2
        self.average.blend(self.learner.values, elapsed / (elapsed + span) if span else 1.0, with_buffers=True)
        if self.candidate_at and self.round_steps and self.age - self.candidate_age > STALE_AGE:
            self._field(self.average, self.steps)

    def keep(self, weights: Weights, step: int) -> None:
        self.kept.assign(weights.values)
        self.kept.install()
        self.kept_at = step

    def nominate(self) -> None:
        """Choose who plays the next round: the average, unless more must be known of the clone."""
        is_clones_turn = self.doubts_clone or not self.records["clone"]
        self._field(*((self.clone, 0) if is_clones_turn else (self.average, self.steps)))
        self.round_steps, self.doubts_clone = 0, False

    def _field(self, weights: Weights, step: int) -> None:
        self.candidate.assign(weights.values)
        self.candidate_at, self.candidate_age = step, self.age

    def decide(self, distance_coef: float, reward_coef: float, logger: Logger) -> None:
        """End a round: keep the candidate or drop it, on its record."""
        if self.candidate_at == 0:
            self.records["clone"] += self.records["candidate"]
        else:
            self._compare(np.array([distance_coef, -REWARD_PRIORITY * reward_coef]))
        for name in ("candidate", "clone"):
            logger.record(f"sail/{name}_distance", np.mean(self.records[name], 0)[0])
        logger.record("sail/kept_at", self.kept_at)
        self.records["candidate"], self.last_round_at = [], self.steps

    def _compare(self, coefs: np.ndarray) -> None:
        records = self.records
        # Distances and returns each count in units of their own spread.
        coefs = coefs / np.std([episode for record in records.values() for episode in record], 0).clip(1e-12)
        own = Estimate.of(records["candidate"], coefs)
        self._add_to_recent(own, coefs)
        recent, clone = Estimate.of(records["recent"], coefs), Estimate.of(records["clone"], coefs)
        best = Estimate.of(records["best"], coefs) if records["best"] else clone

        gain, doubt = clone.mean - recent.mean, np.hypot(recent.error, clone.error)
        beats_clone = gain > MARGIN * doubt and own.mean < clone.mean
        # A few lucky episodes must not keep the clone in its place for good.
        n_wanted = len(records["recent"]) * (2 if gain > -doubt else 1)
        self.doubts_clone = not beats_clone and len(records["clone"]) < n_wanted
        bar = best.mean + TOLERANCE * (clone.mean - best.mean)
        is_behind = own.exceeds(bar, best.error, OWN_ERRORS) or recent.exceeds(bar, best.error, SHARED_ERRORS)
        has_reward = coefs[1] != 0
        if beats_clone and (has_reward or gain > MIN_GAIN * clone.mean) and not is_behind:
            self.keep(self.candidate, self.candidate_at)
            if recent.mean < best.mean:
                records["best"] = records["recent"]

    def _add_to_recent(self, own: Estimate, coefs: np.ndarray) -> None:
        """Pool the candidate's episodes with those of the last few, unless the two disagree."""
        episodes, earlier = self.records["candidate"], self.records["recent"]
        before = Estimate.of(earlier, coefs) if earlier else own
        agree = abs(own.mean - before.mean) < 2 * np.hypot(own.error, before.error)
        self.records["recent"] = (earlier + episodes)[-SHARED_ROUNDS * len(episodes) :] if agree else list(episodes)

    def has_settled(self) -> bool:
        """Whether every episode of the last few rounds came about as near as the best policy's did."""
        recent, best, clone = ([distance for distance, _ in self.records[name]] for name in ("recent", "best", "clone"))
        if len(recent) < SETTLED_EPISODES or not best or self.records["candidate"]:
            return False
        return bool(max(recent) - np.mean(best) < SETTLED_SHARE * (np.mean(clone) - np.mean(best)))

    def state_dict(self) -> dict[str, Any]:
        weights = {name: getattr(self, name).values for name in WEIGHTS}
        return weights | {name: getattr(self, name) for name in FIELDS} | {"records": deepcopy(self.records)}

    def load_state_dict(self, state: dict[str, Any], strict: bool = True) -> None:
        for name in WEIGHTS:
            getattr(self, name).assign(state[name])
        for name in FIELDS:
            setattr(self, name, state[name])
        self.records = deepcopy(state["records"])
