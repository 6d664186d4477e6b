"""A Gaussian process over the clock, for a curve that is smooth but for bumps and noise."""

import math
from collections.abc import Callable, Sequence
from statistics import NormalDist


def shortfall(of: NormalDist, value: float) -> float:
    """The expected amount by which it lies below `value`."""
    return (value - of.mean) * of.cdf(value) + of.variance * of.pdf(value)


def _dot(a: Sequence[float], b: Sequence[float]) -> float:
    return sum(x * y for x, y in zip(a, b, strict=False))


class GaussianProcess:
    """The posterior of a function, from its prior mean and covariance and noisy samples."""

    def __init__(
        self,
        mean: Callable[[float], float],
        covariance: Callable[[float, float], float],
        noise: float,
        points: Sequence[tuple[float, float]],
    ) -> None:
        self._mean, self._covariance = mean, covariance
        self._inputs: list[float] = []
        self._factor: list[list[float]] = []  # Cholesky's, a row at a time
        self._whitened: list[float] = []
        for x, value in points:
            row = self._solve(x)
            pivot = math.sqrt(covariance(x, x) + noise**2 - _dot(row, row))
            self._whitened.append((value - mean(x) - _dot(row, self._whitened)) / pivot)
            self._factor.append([*row, pivot])
            self._inputs.append(x)

    def _solve(self, x: float) -> list[float]:
        solved: list[float] = []
        for known, row in zip(self._inputs, self._factor, strict=True):
            solved.append((self._covariance(x, known) - _dot(row, solved)) / row[-1])
        return solved

    def difference(self, origin: float, x: float) -> NormalDist:
        """The posterior of f(x) - f(origin)."""
        row = [a - b for a, b in zip(self._solve(x), self._solve(origin), strict=True)]
        between = self._covariance
        prior = between(x, x) + between(origin, origin) - 2 * between(x, origin)
        mean = self._mean(x) - self._mean(origin) + _dot(row, self._whitened)
        return NormalDist(mean, math.sqrt(max(prior - _dot(row, row), 1e-12)))
