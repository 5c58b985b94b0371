"""Which rows, or which clients, are held out."""

from __future__ import annotations

import numpy as np

from fedstate.backends import NUMPY, draws


def held_out_counts(sizes: np.ndarray, share: float) -> np.ndarray:
    """The nearest whole numbers. Of two or more, each side gets at least one."""
    return np.minimum(np.maximum(np.rint(sizes * share), 1), np.maximum(sizes - 1, 0)).astype(int)


def held_out(indexes: np.ndarray, sizes: np.ndarray, share: float, seed: int) -> np.ndarray:
    """A mask over the rows of the clients at `indexes`. No client's part depends on another's."""
    owners = np.repeat(np.arange(len(sizes)), sizes)
    rows = np.arange(len(owners)) - (np.cumsum(sizes) - sizes)[owners]
    with np.errstate(over="ignore"):
        lots = draws.words(NUMPY, draws.words(NUMPY, draws.key_of(seed), indexes)[owners], rows)
    mask = np.empty(len(owners), bool)
    # Within each client, the rows with the lowest lots.
    mask[np.argsort((owners << 32) + lots)] = rows < held_out_counts(sizes, share)[owners]
    return mask
