"""LEAF's JSON files (Caldas et al. 2018): `users`, `num_samples` and `user_data`."""

from __future__ import annotations

import json
import pathlib
import tempfile
import threading
import weakref
from collections.abc import Callable, Iterator

import numpy as np

from fedstate.backends import Nest, dtypes
from fedstate.data.arrays import UserData
from fedstate.data.examples import Examples, Reader
from fedstate.data.files import sources
from fedstate.state import nests


class _Shelf:
    """Arrays in memory while they are few, and then in a temporary file."""

    def __init__(self) -> None:
        self._file = tempfile.SpooledTemporaryFile(sources.RESIDENT_BYTES)  # noqa: SIM115
        self._lock, self.nbytes = threading.Lock(), 0
        weakref.finalize(self, self._file.close)

    def put(self, array: np.ndarray) -> Callable[[], np.ndarray]:
        """Gives a function that reads it back, from any thread, once all are put."""
        array = np.array(array.tolist()) if array.dtype.hasobject else array
        start, dtype, shape, size = self.nbytes, array.dtype, array.shape, array.nbytes
        self.nbytes += self._file.write(array.tobytes())

        def get() -> np.ndarray:
            with self._lock:
                self._file.seek(start)
                return np.frombuffer(self._file.read(size), dtype).reshape(shape)

        return get


def read(
    path: pathlib.Path, parse: Callable[[UserData, UserData], UserData] | None
) -> sources.Source:
    shelf, found = _Shelf(), dict[str, tuple[pathlib.Path, Nest]]()
    sizes, names, are_whole = dict[str, int](), set[str](), True
    for file in _files(path):
        for user, x, y in _users(file, keeps_lists=parse is not None):
            if user in found:
                raise ValueError(
                    f"user {user!r} is in {found[user][0]} and again in {file}: pass one split, "
                    "such as the folder `train`"
                )
            rows = Reader(f"user {user!r} in {file}").examples(parse(x, y) if parse else (x, y))
            if isinstance(rows.y, np.ndarray) and dtypes.is_text(rows.y.dtype):
                names.update(np.unique(rows.y).tolist())
            else:
                are_whole = are_whole and isinstance(rows.y, np.ndarray) and _is_whole(rows.y)
            found[user], sizes[user] = (file, nests.map_leaves(shelf.put, rows)), rows.rows
    classes = np.array(sorted(names))

    def load(user: str) -> Examples:
        rows: Examples = nests.map_leaves(lambda get: get(), found[user][1])
        if names and sizes[user]:
            if not dtypes.is_text(rows.y.dtype):
                raise ValueError(f"user {user!r} has numbers as labels, and others have text")
            return rows._replace(y=np.searchsorted(classes, rows.y))
        return rows._replace(y=rows.y.astype(np.int64)) if are_whole else rows

    return sources.Source(sizes, load, shelf.nbytes, tuple(classes.tolist()) or None)


def _files(path: pathlib.Path) -> list[pathlib.Path]:
    if not path.is_dir():
        return [path]
    endings = tuple(f".json{suffix}" for suffix in ("", *sources.OPENERS))
    parts = sorted(x for x in path.iterdir() if not x.name.startswith("."))
    if not (files := [x for x in parts if x.name.lower().endswith(endings)]):
        folders = [x.name for x in parts if x.is_dir()]
        hint = f"; pass one of its folders {folders[:5]}" if folders else ""
        raise ValueError(f"{path} has no JSON files{hint}")
    return files


def _users(file: pathlib.Path, keeps_lists: bool) -> Iterator[tuple[str, UserData, UserData]]:
    def compact(pairs: list[tuple[str, Nest]]) -> dict[str, Nest]:
        """As soon as a user is parsed: as Python's floats, rows take several times the memory."""
        if len(node := dict(pairs)) < len(pairs):
            keys = [key for key, _ in pairs]
            raise ValueError(f"the key {max(keys, key=keys.count)!r} is repeated")
        if not keeps_lists:
            node |= {k: _compacted(node[k]) for k in "xy" if isinstance(node.get(k), list)}
        return node

    with sources.opened(file) as stream:
        try:
            content = json.load(stream, object_pairs_hook=compact)
        except ValueError as error:
            raise ValueError(f"{file} is no sound JSON: {error}") from None
    if not isinstance(content, dict) or not isinstance(data := content.get("user_data"), dict):
        raise ValueError(f"{file} is no LEAF file: it has no `user_data`")
    users = list(map(str, content.get("users", data)))
    if odd := sorted(set(users) ^ set(data)):
        raise ValueError(f"in {file}, user {odd[0]!r} is in only one of `users` and `user_data`")
    counts = content.get("num_samples", [None] * len(users))
    if not isinstance(counts, list) or len(counts) != len(users):
        raise ValueError(f"in {file}, `num_samples` lacks one count for each of {len(users)} users")
    for user, count in zip(users, counts, strict=True):
        own = data[user] if isinstance(data[user], dict) else {}
        if not all(isinstance(own.get(key), (list, np.ndarray)) for key in "xy"):
            raise ValueError(f"in {file}, user {user!r} lacks the list `x` or `y`")
        if len(own["x"]) != len(own["y"]) or count not in (None, len(own["y"])):
            raise ValueError(
                f"in {file}, user {user!r} has {len(own['x'])} rows and {len(own['y'])} labels, "
                f"and `num_samples` says {count!r}"
            )
        yield user, own["x"], own["y"]


def _compacted(rows: list[Nest]) -> UserData:
    """An array of numbers. Other rows stay lists, in which `Reader` can name a fault."""
    try:
        array = np.array(rows)
    except ValueError:
        return rows
    return array if array.dtype.kind in "biuf" else rows


def _is_whole(labels: np.ndarray) -> bool:
    return all(abs(x) < 2**31 and x % 1 == 0 for x in set(labels.ravel().tolist()))
