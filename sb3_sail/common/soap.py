"""SOAP (Vyas et al., 2024): Adam, in the axes along which a weight matrix's gradients are uncorrelated."""

from collections.abc import Callable, Iterable
from typing import Any

import torch as th
from torch import Tensor
from torch.optim.adam import adam

COVARIANCE_DECAY = 0.99
STEPS_PER_REFRESH = 48
STEPS_PER_SAMPLE = 3  # Of the gradient, for its covariance.
# A longer side keeps its own axes, since finding others takes time cubic in its length.
MAX_SIDE = 320
SIDES = ("rows", "columns")


class Soap(th.optim.Adam):
    """The optimizer of policies with Box actions, and of the neural head.

    States along one gait are strongly correlated, so Adam is slow to learn how to answer a small deviation from it.
    Its state is Adam's plus the axes, which start as the identity. So it goes on from a state that Adam saved.
    """

    def __init__(self, params: Iterable[Tensor], lr: float, momentum: float = 0.9, **adam_kwargs: Any) -> None:
        if adam_kwargs.get("amsgrad"):
            raise ValueError("Soap has no `amsgrad`. For Adam, set `optimizer_class` in `policy_kwargs`.")
        settings: dict[str, Any] = {
            "betas": (float(momentum), COVARIANCE_DECAY),
            "fused": not adam_kwargs.get("foreach"),
        }
        super().__init__(params, lr, **settings | adam_kwargs)

    @th.no_grad()
    def step(self, closure: Callable[[], float] | None = None) -> None:  # type: ignore[override]
        if closure is not None:
            raise ValueError("Soap takes no closure.")
        for group in self.param_groups:
            if parameters := [parameter for parameter in group["params"] if parameter.grad is not None]:
                self._step_group(parameters, group)

    def _step_group(self, parameters: list[Any], group: dict[str, Any]) -> None:
        states = [self.state[parameter] for parameter in parameters]
        moved, gradients = [], []
        for parameter, state in zip(parameters, states, strict=True):
            if not state:
                state.update(step=th.zeros((), device=parameter.device))
                state.update(exp_avg=th.zeros_like(parameter), exp_avg_sq=th.zeros_like(parameter))
            if group["weight_decay"]:  # Adam would see zeros in the place of a matrix.
                parameter.grad.add_(parameter, alpha=group["weight_decay"])
            is_matrix = parameter.ndim > 1
            gradients.append(_turned_gradient(parameter, state) if is_matrix else parameter.grad)
            moved.append(th.zeros_like(parameter) if is_matrix else parameter)  # Adam leaves only its step in zeros.
        means, squares, counts = ([state[name] for state in states] for name in ("exp_avg", "exp_avg_sq", "step"))
        settings = {name: group[name] for name in ("lr", "eps", "maximize", "fused")}
        settings["beta1"], settings["beta2"] = group["betas"]
        adam(moved, gradients, means, squares, [], counts, amsgrad=False, weight_decay=0.0, **settings)
        for parameter, state, step in zip(parameters, states, moved, strict=True):
            if step is not parameter:
                back = (None if axes is None else axes.T for axes in _axes(state))
                parameter.add_(_turn(step.flatten(1), *back).view_as(parameter))


def _turned_gradient(matrix: Any, state: dict[str, Any]) -> Tensor:
    gradient = matrix.grad.flatten(1)
    _follow_gradients(state, gradient)
    turned = _turn(gradient, *_axes(state)).view_as(matrix)
    # Fused Adam takes the gradient to lie in memory as the weights do.
    return turned if turned.stride() == matrix.stride() else th.empty_like(matrix).copy_(turned)


def _axes(state: dict[str, Any]) -> tuple[Tensor | None, Tensor | None]:
    return state.get("rows_axes"), state.get("columns_axes")


def _turn(matrix: Tensor, rows: Tensor | None, columns: Tensor | None) -> Tensor:
    matrix = matrix if rows is None else rows.T @ matrix
    return matrix if columns is None else matrix @ columns


def _follow_gradients(state: dict[str, Any], gradient: Tensor) -> None:
    """Update each side's covariance. Now and then, move to its eigenvectors, and take Adam's moments along."""
    step = int(state["step"])
    is_due = step % STEPS_PER_REFRESH == 0 or step in (1, 3, 7, 15)
    if step % STEPS_PER_SAMPLE and not is_due:
        return
    changes: list[Tensor | None] = [None, None]
    for index, (side, factor) in enumerate(zip(SIDES, (gradient, gradient.T), strict=True)):
        if factor.shape[0] > MAX_SIDE:
            continue
        if f"{side}_axes" not in state:
            state[f"{side}_axes"] = th.eye(len(factor), dtype=factor.dtype, device=factor.device)
            state[f"{side}_covariance"] = factor.new_zeros(len(factor), len(factor))
        covariance = state[f"{side}_covariance"].addmm_(factor, factor.T, beta=COVARIANCE_DECAY**STEPS_PER_SAMPLE)
        if is_due:
            axes = _eigenvectors(covariance)
            changes[index], state[f"{side}_axes"] = state[f"{side}_axes"].T @ axes, axes
    if is_due:
        squares = [None if change is None else change.square() for change in changes]
        for name, turns in (("exp_avg", changes), ("exp_avg_sq", squares)):
            state[name].copy_(_turn(state[name].flatten(1), *turns).view_as(state[name]))


def _eigenvectors(covariance: Tensor) -> Tensor:
    # Dead units leave rows of zeros, on which single precision can fail to converge. Some GPUs have no double.
    return th.linalg.eigh(covariance.cpu().double()).eigenvectors.to(covariance)
