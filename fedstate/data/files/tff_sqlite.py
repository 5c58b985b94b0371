"""TFF's downloads: an SQLite table of `tf.train.Example`s, read without TensorFlow."""

from __future__ import annotations

import contextlib
import functools
import pathlib
import shutil
import sqlite3
import tempfile
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from fedstate.backends import Nest
from fedstate.data.arrays import UserData
from fedstate.data.files import sources

Features = dict[str, np.ndarray]

_LABELS = ("label", "labels", "y")
# With each client's span of row ids, a query needs no index.
_CLIENTS = """
    SELECT client_id, COUNT(*), MIN(rowid), MAX(rowid), SUM(LENGTH(serialized_example_proto))
    FROM examples WHERE split_name = ? GROUP BY client_id ORDER BY client_id
"""
_ROWS = """
    SELECT serialized_example_proto FROM examples
    WHERE split_name = ? AND client_id = ? AND rowid BETWEEN ? AND ? ORDER BY rowid
"""


class _Database:
    """A compressed one is unpacked into a temporary folder, for as long as this lives."""

    def __init__(self, path: pathlib.Path) -> None:
        self._path = self._plain = path.resolve(strict=True)
        if path.suffix.lower() in sources.OPENERS:
            folder = tempfile.mkdtemp()
            weakref.finalize(self, shutil.rmtree, folder, ignore_errors=True)
            self._plain = pathlib.Path(folder, "examples.sqlite")
            with sources.opened(path) as source, self._plain.open("wb") as target:
                shutil.copyfileobj(source, target)
        # A connection for each client would take longer than reading it.
        address, self._lock = f"{self._plain.as_uri()}?mode=ro", threading.Lock()
        with self._in_use():
            self._connection = sqlite3.connect(address, uri=True, check_same_thread=False)
        weakref.finalize(self, self._connection.close)
        # SQLite would read the missing part of a last page as zeros.
        if self._plain.stat().st_size % self.rows("PRAGMA page_size")[0][0]:
            raise ValueError(f"{path} is no sound data set of TFF: it is cut short, or no database")

    def rows(self, query: str, *values: object) -> list[Nest]:
        """Any thread may ask."""
        with self._in_use():
            return self._connection.execute(query, values).fetchall()

    @contextlib.contextmanager
    def _in_use(self) -> Iterator[None]:
        try:
            with self._lock:
                yield
        except sqlite3.DatabaseError as error:
            raise ValueError(f"{self._path} is no sound data set of TFF: {error}") from None


def read(
    path: pathlib.Path, split: str, parse: Callable[[Features], UserData] | None
) -> sources.Source:
    database = _Database(path)
    if not (clients := {row[0]: row[1:] for row in database.rows(_CLIENTS, split)}):
        splits = sorted(row[0] for row in database.rows("SELECT DISTINCT split_name FROM examples"))
        raise ValueError(f"{path} has no split {split!r}; it has {splits}")

    def load(client: str) -> UserData:
        rows = database.rows(_ROWS, split, client, *clients[client][1:3])
        return (parse or _x_and_y)(
            _features([row[0] for row in rows], f"client {client!r} in {path}")
        )

    sizes = {client: found[0] for client, found in clients.items()}
    return sources.Source(sizes, load, sum(found[3] or 0 for found in clients.values()))


def _x_and_y(features: Features) -> UserData:
    labels = [name for name in features if name in _LABELS]
    if len(labels) != 1 or len(features) != 2:
        raise ValueError(
            f"the examples have the features {sorted(features)}. Say which are x and y, as with "
            "parse=lambda features: (features['image'] / 255, features['label'])."
        )
    y = features.pop(labels[0])
    return features.popitem()[1], y


def _features(examples: Sequence[bytes], owner: str) -> Features:
    """A row of one value is a scalar. Rows that differ in length give an array of arrays."""
    columns: dict[str, list[np.ndarray]] = {}
    for row, content in enumerate(examples):
        for name, values in _parsed(content, f"row {row} of {owner}"):
            columns.setdefault(name, []).append(values)
    features = {}
    for name, rows in columns.items():
        if len(rows) != len(examples):
            raise ValueError(f"only some rows of {owner} have the feature {name!r}")
        if len(lengths := set(map(len, rows))) > 1:
            features[name] = np.fromiter(rows, object, len(rows))
        else:
            features[name] = np.concatenate(rows) if lengths == {1} else np.array(rows)
    return features


def _parsed(content: bytes, where: str) -> Iterator[tuple[str, np.ndarray]]:
    from google.protobuf.message import DecodeError

    try:
        entries = _example_class().FromString(content).features.entries
    except (DecodeError, TypeError):
        entries = None
    if not entries:
        raise ValueError(f"{where} is no tf.train.Example")
    for entry in entries:
        name, feature = entry.name.decode(), entry.feature
        if count := len(feature.floats.values):
            # Packed floats end their message. Read one by one, they would take ten times as long.
            yield name, np.frombuffer(feature.floats.SerializeToString()[-4 * count :], "<f4")
        elif feature.HasField("texts"):
            yield name, np.array(feature.texts.values[:], object)
        else:
            yield name, np.array(feature.integers.values[:], np.int64)


@functools.cache
def _example_class() -> Nest:
    """A message with the wire format of `tf.train.Example`."""
    from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

    file = descriptor_pb2.FileDescriptorProto(name="example", syntax="proto3")
    messages = {
        "Texts": ["repeated bytes values"],
        "Floats": ["repeated float values"],
        "Integers": ["repeated int64 values"],
        "Feature": ["optional Texts texts", "optional Floats floats", "optional Integers integers"],
        "Entry": ["optional bytes name", "optional Feature feature"],
        "Features": ["repeated Entry entries"],
        "Example": ["optional Features features"],
    }
    for title, fields in messages.items():
        message = file.message_type.add(name=title)
        for number, (label, kind, name) in enumerate(map(str.split, fields), 1):
            typed = {"type_name": kind} if kind in messages else {"type": f"TYPE_{kind.upper()}"}
            message.field.add(name=name, number=number, label=f"LABEL_{label.upper()}", **typed)
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("Example"))
