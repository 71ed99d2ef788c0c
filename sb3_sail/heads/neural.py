"""The default head: a network whose output layer is solved, never stored."""

import math
from collections.abc import Sequence

import torch as th
from torch import Tensor, nn
from torch.nn import functional as F

from sb3_sail import backward_td
from sb3_sail.common.arguments import require_count, require_range
from sb3_sail.common.layers import descend, in_blocks, mlp, with_terminal_flag
from sb3_sail.common.soap import Soap
from sb3_sail.heads.base import Head, HeadContext
from sb3_sail.heads.scores import N_PROJECTIONS
from sb3_sail.heads.transitions import States, Transitions

BATCH_SIZE = 256
N_PAIRS = 32  # Of those, the steps that also serve backward TD, for which the network must see both ends.
N_FORECASTS = 2  # The ratio and the reward to come.
# Scores are nearly all noise. At this size they shape the features without drowning the forecasts.
PROJECTION_SCALE = 0.05
# The hidden layers need bounded targets, also where the solve is undiscounted.
MAX_GAMMA = 0.99
# Targets are made once a batch. With short traces, news of a fall would take dozens of batches to reach its cause.
MIN_TRACE_DECAY = 0.95


class NeuralHead(Head):
    """Features from hidden layers that learn backward TD on projected scores, and forecast what the read-out weighs.

    :param net_arch: The sizes of the hidden layers.
    :param learning_rate: The step size of those layers.
    :param weight_decay: As AdamW's. It makes those layers forget what only held for an earlier policy.
    :param momentum: Adam's first decay rate. Around a periodic gait, TD diverges if this and the step are both high.
    :param transitions_per_update: Those layers take one step for this many new transitions.
    """

    def __init__(
        self,
        context: HeadContext,
        readout: str = "ratio",
        net_arch: Sequence[int] = (128, 128),
        learning_rate: float = 1e-3,
        weight_decay: float = 0.0,
        momentum: float = 0.9,
        transitions_per_update: int = 40,
    ) -> None:
        super().__init__(context, readout)
        require_range("head_kwargs['weight_decay']", weight_decay, 0)
        require_range("head_kwargs['momentum']", momentum, 0, 0.999)
        require_count("head_kwargs['transitions_per_update']", transitions_per_update)
        self._weight_decay, self.transitions_per_update = weight_decay, transitions_per_update
        *hidden, output = mlp(context.n_inputs + 1, N_FORECASTS + N_PROJECTIONS, net_arch)
        self.hidden, self.output = nn.Sequential(*hidden), output
        self.optimizer = Soap(self.parameters(), learning_rate, momentum)
        self._optimizer_settings = {name: self.optimizer.defaults[name] for name in ("lr", "betas")}

    def features(self, states: States) -> Tensor:
        known = th.stack([th.ones_like(states.ratio), states.terminal, states.ratio], 1)
        return in_blocks(self._features, with_terminal_flag(states.embedded, states.terminal), known)

    def _features(self, inputs: Tensor, known: Tensor) -> Tensor:
        hidden = self.hidden(inputs)
        return th.cat([known, self.output(hidden)[:, :N_FORECASTS], hidden], 1)

    def learn_features(self, window: Transitions, n_updates: int, gamma: float, trace_decay: float) -> None:
        self.optimizer.param_groups[0].update(self._optimizer_settings)  # `load` may have brought another.
        gamma, trace_decay = min(gamma, MAX_GAMMA), max(trace_decay, MIN_TRACE_DECAY)
        inputs = with_terminal_flag(window.states.embedded, window.states.terminal)
        to_come = self._forecast_targets(window, inputs, gamma, trace_decay).flatten(0, 1)
        rows = window.rows[th.randint(len(window.rows), (n_updates, BATCH_SIZE), device=inputs.device)]
        paired = rows[:, :N_PAIRS]
        state_rows = th.cat([window.before.flatten()[rows], window.after.flatten()[paired]], 1)
        scores = PROJECTION_SCALE * window.projected_scores.flatten(0, 1)[paired]
        carries = gamma * ~window.first.flatten()[paired][..., None]
        for states, forecast, score, carry in zip(state_rows, to_come[rows], scores, carries, strict=True):
            before, after = self.output(self.hidden(inputs.index_select(0, states))).split(BATCH_SIZE)
            forecast_loss = N_FORECASTS * F.mse_loss(before[:, :N_FORECASTS], forecast)
            td_loss = F.mse_loss(after[:, N_FORECASTS:], score + carry * before[:N_PAIRS, N_FORECASTS:].detach())
            descend(self.optimizer, forecast_loss + td_loss)
        kept = math.exp(-n_updates * self._weight_decay * self.optimizer.param_groups[0]["lr"])
        th._foreach_mul_([parameter.detach() for parameter in self.parameters()], kept)

    @th.no_grad()
    def _forecast_targets(self, window: Transitions, inputs: Tensor, gamma: float, trace_decay: float) -> Tensor:
        terminal = window.terminal
        ratio = window.states.ratio[window.after] * backward_td.absorbing_mass(terminal, gamma)
        reward = window.reward / window.reward.square().mean().sqrt().clamp_min(1e-8)
        gain = (1 - gamma) * th.stack([ratio, reward], -1)
        outputs = in_blocks(lambda block: self.output(self.hidden(block)), inputs)
        forecast = outputs[:, :N_FORECASTS][window.after] * ~terminal[..., None]
        return backward_td.lambda_returns(gain, forecast, window.done, gamma, trace_decay)
