"""SOAP, a stochastic optimizer for dense layers. This module does not import torch."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from mpc2c.signals import Array


@dataclass(frozen=True)
class SoapConfig:
    momentum: float = 0.9
    variance_decay: float = 0.99
    covariance_decay: float = 0.98
    eigenbasis_interval: int = 10  # steps between eigendecompositions
    warmup_steps: int = 20
    epsilon: float = 1e-12


class SoapPreconditioner:
    """SOAP (Vyas et al., 2024) for one matrix: Adam in the eigenbasis of the gradient covariances.

    On small layers it costs little more than Adam and reaches a much lower loss.
    """

    def __init__(self, shape: tuple[int, ...], config: SoapConfig = SoapConfig()) -> None:
        self._config, self._step_count = config, 0
        self._mean, self._variance = np.zeros(shape), np.zeros(shape)
        self._row_covariance, self._column_covariance = (np.zeros((n, n)) for n in shape)
        self._left_basis, self._right_basis = (np.eye(n) for n in shape)

    def compute_direction(self, gradient: Array) -> Array:
        """Update the moments, and return the step to subtract at a learning rate of 1."""
        config, decay = self._config, self._config.covariance_decay
        self._row_covariance = decay * self._row_covariance + gradient @ gradient.T
        self._column_covariance = decay * self._column_covariance + gradient.T @ gradient
        if self._step_count % config.eigenbasis_interval == 0:
            self._update_eigenbasis()
        self._step_count += 1
        left, right = self._left_basis, self._right_basis
        self._mean += (1 - config.momentum) * (gradient - self._mean)
        rotated_gradient = left.T @ gradient @ right
        self._variance += (1 - config.variance_decay) * (rotated_gradient**2 - self._variance)
        mean = left.T @ self._mean @ right / (1 - config.momentum**self._step_count)
        deviation = np.sqrt(self._variance / (1 - config.variance_decay**self._step_count))
        return left @ (mean / (deviation + config.epsilon)).clip(-1, 1) @ right.T

    def _update_eigenbasis(self) -> None:
        left = np.linalg.eigh(self._row_covariance)[1]
        right = np.linalg.eigh(self._column_covariance)[1]
        left_rotation, right_rotation = left.T @ self._left_basis, self._right_basis.T @ right
        self._variance = left_rotation**2 @ self._variance @ right_rotation**2
        self._left_basis, self._right_basis = left, right


def minimize_soap(
    matrices: Sequence[Array],
    compute_gradients: Callable[[int], Sequence[Array]],
    *,
    step_count: int,
    learning_rate: float,
    cooldown_slope: float,
    config: SoapConfig = SoapConfig(),
) -> None:
    """Update `matrices` in place by SOAP. `compute_gradients(step)` returns one gradient for each.

    The learning rate rises linearly over the warm-up, and falls linearly to zero over the last
    `step_count / cooldown_slope` steps.
    """
    preconditioners = [SoapPreconditioner(matrix.shape, config) for matrix in matrices]
    for step in range(step_count):
        gradients = compute_gradients(step)
        warmup, cooldown = (step + 1) / config.warmup_steps, 1 - step / step_count
        step_size = learning_rate * min(1, warmup, cooldown_slope * cooldown)
        for matrix, soap, gradient in zip(matrices, preconditioners, gradients, strict=True):
            matrix -= step_size * soap.compute_direction(gradient)
