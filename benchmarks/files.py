"""Reading LEAF's and TFF's files, beside the least that any reader must do."""

from __future__ import annotations

import contextlib
import json
import pathlib
import sqlite3
import tempfile

import numpy as np

import fedstate as fs
from benchmarks.timing import print_table, seconds

# Clients, the rows of each, and the values of a row.
_SIZES = [(200, 100, 784), (20_000, 5, 10)]


def run() -> None:
    rows = []
    for size in _SIZES:
        x = np.random.default_rng(0).random(size).round(3)
        with tempfile.TemporaryDirectory() as folder:
            for name, times in (("LEAF", _leaf), ("TFF", _tff)):
                rows.append([name, *size, *times(pathlib.Path(folder, name), x)])
    print_table(["File", "Clients", "Rows", "Values", "Ours, s", "json.load or tf.io, s"], rows)


def _leaf(path: pathlib.Path, x: np.ndarray) -> tuple[float, float]:
    users = {str(i): {"x": rows.tolist(), "y": [1] * len(rows)} for i, rows in enumerate(x)}
    path.write_text(json.dumps({"users": list(users), "user_data": users}))
    del users
    return seconds(lambda: fs.FederatedData.from_leaf(path)), seconds(
        lambda: json.loads(path.read_bytes())
    )


def _tff(path: pathlib.Path, x: np.ndarray) -> tuple[float, float]:
    import tensorflow as tf

    def example(row: np.ndarray) -> bytes:
        message = tf.train.Example()
        message.features.feature["pixels"].float_list.value.extend(row.tolist())
        message.features.feature["label"].int64_list.value.append(1)
        return message.SerializeToString()

    clients = [list(map(example, rows)) for rows in x]
    with contextlib.closing(sqlite3.connect(path)) as database, database:
        database.execute("CREATE TABLE examples (split_name, client_id, serialized_example_proto)")
        values = ((str(i), row) for i, rows in enumerate(clients) for row in rows)
        database.executemany("INSERT INTO examples VALUES ('train', ?, ?)", values)
    form = {"pixels": tf.io.FixedLenFeature(x.shape[2:], "float32")}
    form["label"] = tf.io.FixedLenFeature([], "int64")
    return (
        seconds(lambda: fs.FederatedData.from_tff_sqlite(path, "train")),
        seconds(lambda: [tf.io.parse_example(rows, form) for rows in clients]),
    )
