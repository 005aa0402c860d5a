"""Levenberg-Marquardt for nonlinear least squares, on torch tensors."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import islice
from typing import Any

import torch
from torch import Tensor


@contextmanager
def single_torch_thread() -> Iterator[None]:
    """Limit torch to one thread: the tensors are small, and its idle threads slow NumPy's."""
    thread_count = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(thread_count)


@dataclass(frozen=True)
class LevenbergMarquardtConfig:
    damping_factor: float = 3.0
    difference_step: float = 0.1  # fraction of the step, for the second directional derivative
    max_acceleration_ratio: float = 0.75  # |acceleration| / |velocity| above which a step fails


@dataclass(frozen=True, eq=False)
class LeastSquaresIterate:
    parameters: Tensor
    loss: float
    """The sum of squared residuals plus the weight decay term."""
    damping: float
    """The initial damping for a similar problem, such as the next batch."""
    step_count: int
    """The number of accepted steps."""


def iterate_levenberg_marquardt(
    compute_residuals: Callable[[Tensor], Tensor],
    compute_jacobian: Callable[[Tensor], Tensor],
    initial_parameters: Tensor,
    *,
    damping: float = 1e-2,
    weight_decay: float | Tensor = 0.0,
    geodesic_acceleration: bool = False,
    step_scales: float | Tensor = 1.0,
    max_rejections: int = 40,
    config: LevenbergMarquardtConfig = LevenbergMarquardtConfig(),
) -> Iterator[LeastSquaresIterate]:
    """Yield the initial point and each accepted step, until `max_rejections` in a row fail.

    Minimizes `|r(x)|^2 + sum(weight_decay x^2)` in the dtype of `initial_parameters`. A step solves

        (J'J + diag(weight_decay + damping / step_scales^2)) step = -(J'r + weight_decay x),

    where the Jacobian J is (residuals, parameters) and may be a transposed view. Geodesic
    acceleration adds a second-order correction, for one more residual evaluation per step.
    """

    def compute_loss(parameters: Tensor, residuals: Tensor) -> float:
        return float(residuals @ residuals + (weight_decay * parameters) @ parameters)

    residuals = compute_residuals(initial_parameters)
    loss = compute_loss(initial_parameters, residuals)
    iterate = LeastSquaresIterate(initial_parameters, loss, damping, 0)
    while True:
        yield iterate
        parameters = iterate.parameters
        jacobian = compute_jacobian(parameters)
        hessian = _compute_gram_matrix(jacobian)
        diagonal = hessian.diagonal() + weight_decay
        gradient = residuals @ jacobian + weight_decay * parameters
        # Damping below the diagonal's rounding error has no effect, and takes rejections to undo.
        min_damping = torch.finfo(parameters.dtype).eps * float((diagonal * step_scales**2).mean())
        damping = max(iterate.damping, min_damping)
        for _ in range(max_rejections):
            hessian.diagonal().copy_(diagonal + damping / step_scales**2)
            factor, is_indefinite = torch.linalg.cholesky_ex(hessian)
            step = None if is_indefinite else -_solve_cholesky(factor, gradient)
            if geodesic_acceleration and step is not None:
                h = config.difference_step
                difference = (compute_residuals(parameters + h * step) - residuals) / h
                second_derivative = 2 / h * (difference - jacobian @ step)
                acceleration = _solve_cholesky(factor, second_derivative @ jacobian)
                max_norm = config.max_acceleration_ratio * (step / step_scales).norm()
                is_small = (acceleration / step_scales).norm() <= max_norm
                step = step - acceleration / 2 if is_small else None
            if step is not None:
                trial = parameters + step
                trial_residuals = compute_residuals(trial)
                if (loss := compute_loss(trial, trial_residuals)) < iterate.loss:
                    damping /= config.damping_factor
                    iterate = LeastSquaresIterate(trial, loss, damping, iterate.step_count + 1)
                    residuals = trial_residuals
                    break
            damping *= config.damping_factor
        else:
            return


def minimize_levenberg_marquardt(
    compute_residuals: Callable[[Tensor], Tensor],
    compute_jacobian: Callable[[Tensor], Tensor],
    initial_parameters: Tensor,
    *,
    max_steps: int,
    loss_tolerance: float = 0.0,
    **options: Any,
) -> LeastSquaresIterate:
    """Run `iterate_levenberg_marquardt` with `options` until `max_steps` or `loss_tolerance`."""
    iterates = iterate_levenberg_marquardt(
        compute_residuals, compute_jacobian, initial_parameters, **options
    )
    for iterate in islice(iterates, max_steps + 1):
        if iterate.loss <= loss_tolerance:
            break
    return iterate


def _compute_gram_matrix(matrix: Tensor) -> Tensor:
    # NumPy detects that the product is symmetric and does half the work; torch does not.
    view = matrix.detach().numpy()
    return torch.from_numpy(view.T @ view)


def _solve_cholesky(factor: Tensor, vector: Tensor) -> Tensor:
    # Faster than torch.cholesky_solve, which copies the factor.
    forward = torch.linalg.solve_triangular(factor, vector[:, None], upper=False)
    return torch.linalg.solve_triangular(factor.mT, forward, upper=True)[:, 0]
