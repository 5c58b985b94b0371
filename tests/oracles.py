"""The rules as their papers state them, in float64 on a [clients, values] matrix."""

import math
from statistics import NormalDist

import numpy as np
import pytest


def trimmed_mean(x, fraction):
    cut = max(math.floor(round(fraction * len(x), 9)), 1)
    return np.sort(x, 0)[cut : len(x) - cut].mean(0)


def krum_order(x, f, members=None):
    """Members from best to worst; of equal scores, the one nearer to half the cohort."""
    members = list(range(len(x))) if members is None else members
    squares = ((x[:, None] - x) ** 2).sum(2)
    radii = np.sort(squares)[:, len(x) // 2]

    def key(i):
        distances = np.sort(squares[i, members])[1:]
        return distances[: max(len(members) - f - 2, 1)].sum(), radii[i], x[i].sum()

    return sorted(members, key=key)


def krum(x, f, selected=1):
    return x[krum_order(x, f)[:selected]].mean(0)


def bulyan(x, f):
    left, chosen = list(range(len(x))), []
    while len(left) > 2 * f:
        chosen.append(krum_order(x, f, left)[0])
        left.remove(chosen[-1])
    ordered = np.sort(x[chosen], 0)
    nearest = np.argsort(np.abs(ordered - np.median(ordered, 0)), 0, kind="stable")
    return np.take_along_axis(ordered, nearest[: len(x) - 4 * f], 0).mean(0)


def geometric_median(x, weights=None):
    weights = np.ones(len(x)) if weights is None else np.asarray(weights, float)
    point = np.median(x, 0) + 1e-3
    for _ in range(3000):
        pulls = weights / np.maximum(np.linalg.norm(x - point, axis=1), 1e-12)
        point = pulls @ x / pulls.sum()
    return point


def clip(x, norm):
    return x * norm / np.maximum(np.linalg.norm(x, axis=1, keepdims=True), norm)


def zero(x, norm):
    return np.where(np.abs(x).max(1, keepdims=True) > norm, 0, x)


def mean(x, weights):
    return np.average(x, 0, weights)


def mix(x, f):
    squares = ((x[:, None] - x) ** 2).sum(2)
    return x[np.argsort(squares, 1, kind="stable")[:, : len(x) - f]].mean(1)


def rank_clip(x, f):
    norms = np.sort(np.linalg.norm(x, axis=1))[::-1]
    return clip(x, norms[2 * f * (len(x) - f) // len(x)])


def centered_clipping(x, radius, iterations=1, centre=0):
    for _ in range(iterations):
        centre = centre + clip(x - centre, radius).mean(0)
    return centre


def alie(honest, f):
    n = len(honest) + f
    return honest.mean(0) + NormalDist().inv_cdf((n - (n // 2 + 1 - f)) / n) * honest.std(0, ddof=1)


def min_max(honest):
    """By bisection, as in the paper."""
    widest, low, high = np.linalg.norm(honest[:, None] - honest, axis=2).max(), 0, 100
    for _ in range(60):
        point = honest.mean(0) - (middle := (low + high) / 2) * honest.std(0, ddof=1)
        fits = np.linalg.norm(honest - point, axis=1).max() <= widest
        low, high = (middle, high) if fits else (low, middle)
    return point


def pld_epsilon(*settings):
    """By dp-accounting's own accountant, at a delta of 1e-5, for (multiplier, rate, rounds)."""
    import dp_accounting as dp

    accountant = dp.pld.PLDAccountant(value_discretization_interval=1e-3)
    for multiplier, rate, rounds in settings:
        event = dp.GaussianDpEvent(multiplier)
        accountant.compose(dp.PoissonSampledDpEvent(rate, event) if rate < 1 else event, rounds)
    return pytest.approx(accountant.get_epsilon(1e-5), rel=3e-3)
