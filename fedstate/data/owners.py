"""From each row's client id to the distinct clients."""

from __future__ import annotations

import numpy as np

from fedstate.data.arrays import UserData, refuse_masked
from fedstate.server.report import ClientId
from fedstate.server.updates import plain_id


def factorize(client_ids: UserData) -> tuple[list[ClientId], np.ndarray]:
    """The distinct ids, sorted if they can be, and each row's index among them."""
    refuse_masked(client_ids, "client_ids")
    # A list stays one: NumPy would make text of mixed ids, and a matrix of tuples.
    is_array = hasattr(client_ids, "__array__")
    rows = np.asarray(client_ids) if is_array else list(map(plain_id, client_ids))
    if isinstance(rows, np.ndarray) and rows.shape[1:] not in ((), (1,)):
        raise ValueError(f"client_ids must hold one id a row, found shape {rows.shape}")
    if isinstance(rows, np.ndarray) and rows.dtype.kind != "O":
        distinct, owners = np.unique(rows.ravel(), return_inverse=True)
        ids = list(map(plain_id, distinct))
    else:
        rows = list(map(plain_id, rows.ravel())) if isinstance(rows, np.ndarray) else rows
        ids = list(dict.fromkeys(rows))
        if len(set(map(type, ids))) == 1 and isinstance(ids[0], (int, float, str, bytes)):
            ids.sort()
        indices = {client: index for index, client in enumerate(ids)}
        owners = np.array([indices[client] for client in rows], np.int64)
    # Through `str`, since the NA of pandas is neither equal nor unequal to itself.
    missing = [
        i for i, client in enumerate(ids) if client is None or str(client == client) != "True"
    ]
    if missing:
        row = np.argmax(np.isin(owners, missing))
        raise ValueError(f"client_ids has missing values (None or NaN), first in row {row}")
    return ids, owners
