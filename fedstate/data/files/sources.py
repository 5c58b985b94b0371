"""What the readers of files share."""

from __future__ import annotations

import bz2
import contextlib
import gzip
import lzma
import pathlib
import zlib
from collections.abc import Callable, Iterator
from typing import IO, NamedTuple

from fedstate.data.arrays import UserData
from fedstate.data.classes import Classes

# A larger data set stays on disk, and a client's rows are read when it is sampled.
RESIDENT_BYTES = 512 << 20
OPENERS: dict[str, Callable[..., IO[bytes]]] = {
    ".gz": gzip.open,  # type: ignore[dict-item]
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".lzma": lzma.open,
}


class Source(NamedTuple):
    """Each client's number of rows, a function that reads its `(x, y)`, and the bytes of all."""

    sizes: dict[str, int]
    load: Callable[[str], UserData]
    nbytes: int
    classes: Classes | None = None


@contextlib.contextmanager
def opened(path: pathlib.Path) -> Iterator[IO[bytes]]:
    """Decompressed, if its suffix says so."""
    try:
        with OPENERS.get(path.suffix.lower(), open)(path, "rb") as file:
            yield file
    except (EOFError, lzma.LZMAError, zlib.error, OSError) as error:
        if getattr(error, "errno", None):  # It is the system's, and not the file's.
            raise
        raise ValueError(f"{path} is damaged or cut short: {error}") from error
