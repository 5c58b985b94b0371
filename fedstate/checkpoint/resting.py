"""Arrays that stay the same from round to round, such as frozen weights: written once, in packs."""

from __future__ import annotations

import pathlib
import re
import secrets
from collections.abc import Mapping
from typing import NamedTuple

from fedstate.backends import Array
from fedstate.checkpoint import container, disk
from fedstate.state import leaves

FOLDER = "frozen"
NAME = re.compile(r"[0-9a-f]{12}\.safetensors")
# A smaller array, or pack, saves too little to be worth a reference, or a file.
_LEAST_ARRAY, _LEAST_PACK = 1 << 10, 1 << 20
_LIKELY_TO_REST = "model/non_trainable"


class Pack(NamedTuple):
    """A file of tensors named by their digests. `stamp` is its size and time when it was sound."""

    name: str
    checksum: str
    stamp: tuple[int, int] | None


class Resting(NamedTuple):
    """What the last save or load knew.

    Attributes:
        digests: By `id`, each large array that cannot change, with its digest.
        seen: The digests of all large arrays; None before the first save.
        packs: By digest, the pack that has an array.
    """

    digests: Mapping[int, tuple[Array, str]] = {}
    seen: frozenset[str] | None = None
    packs: Mapping[str, Pack] = {}


def set_aside(
    last: Resting, tensors: Mapping[str, Array], directory: pathlib.Path
) -> tuple[Resting, dict[str, str]]:
    """Packs the arrays that have rested since the last save, or at first the non-trainable ones.

    Also gives the digest of each tensor that is now in a pack.
    """
    sizes = {name: _bytes(array) for name, array in tensors.items()}
    large = {name: tensors[name] for name, size in sizes.items() if size >= _LEAST_ARRAY}
    if sum(map(sizes.__getitem__, large)) < _LEAST_PACK:
        return Resting(), {}
    digests = {
        name: last.digests[id(x)][1] if id(x) in last.digests else container.digest(x)
        for name, x in large.items()
    }
    # A pack that someone has since removed or changed is written anew.
    sound = {
        pack for pack in set(last.packs.values()) if _stamp(directory, pack.name) == pack.stamp
    }
    packs = {x: last.packs[x] for x in digests.values() if last.packs.get(x) in sound}

    def rests(name: str) -> bool:
        return name.startswith(_LIKELY_TO_REST) if last.seen is None else digests[name] in last.seen

    new = {
        digests[name]: x for name, x in large.items() if digests[name] not in packs and rests(name)
    }
    if sum(map(_bytes, new.values())) >= _LEAST_PACK:
        name = f"{secrets.token_hex(6)}.safetensors"
        checksum = disk.write(directory / FOLDER / name, new, {})
        packs |= dict.fromkeys(new, Pack(name, checksum, _stamp(directory, name)))
    aside = {name: digest for name, digest in digests.items() if digest in packs}
    fixed = {
        id(large[k]): (large[k], x) for k, x in aside.items() if not leaves.may_change(large[k])
    }
    return Resting(fixed, frozenset(digests.values()), packs), aside


def read(
    checksums: Mapping[str, str], aside: Mapping[str, str], directory: pathlib.Path
) -> tuple[Resting, dict[str, Array]]:
    """The tensors that `aside` has the digests of, from the packs in `checksums`."""
    arrays, packs, wanted = {}, {}, set(aside.values())
    for name, checksum in checksums.items():
        if not NAME.fullmatch(name):
            raise ValueError(name)
        pack = Pack(name, checksum, _stamp(directory, name))
        for digest, array in disk.read_part(directory / FOLDER / name, checksum)[0].items():
            if digest in wanted:
                arrays[digest], packs[digest] = array, pack
    tensors = {name: arrays[digest] for name, digest in aside.items()}
    return Resting({}, frozenset(packs) if packs else None, packs), tensors


def _bytes(array: Array) -> int:
    spec = leaves.spec_of(array)
    return spec.nbytes


def _stamp(directory: pathlib.Path, name: str) -> tuple[int, int] | None:
    try:
        status = (directory / FOLDER / name).stat()
    except FileNotFoundError:
        return None
    return status.st_size, status.st_mtime_ns
