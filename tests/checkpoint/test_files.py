import collections
import contextlib
import dataclasses
import errno
import json
import os
import pathlib
import stat
import struct

import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy
import xxhash
from oracles import pld_epsilon
from support import RELEASED, assert_close, assert_identical, in_one_environment, peak_bytes, update

import fedstate as fs
from fedstate.checkpoint import CorruptCheckpointError, load, save

Pair = collections.namedtuple("Pair", "left right")
DTYPES = ["?", "i1", "u2", "i4", "u8", "f2", "f4", "f8", "c16", "S3", "U2", "M8[s]"]
DTYPES += [ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn]
SCALARS = [None, True, -(2**80), 0.1, -0.0, float("inf"), 1 - 2j, "=é\ud800", b"", b"\0\xff\0"]
KEYS = ["a", "a/b", "__metadata__", "", "0", 0, 7, b"k", (1, "x"), "\ud800"]


def version_1_state():
    """What tests/released/version-1.safetensors holds."""
    trainable = collections.OrderedDict(
        w=np.arange(6, dtype="f4").reshape(2, 3), b=np.array([1, 3], ml_dtypes.bfloat16)
    )
    others = [np.int64(2**40 + 5), np.zeros((0, 2)), np.array([b"ab"], object), np.array([1j])]
    return fs.ServerState(
        fs.ModelWeights(trainable, others),
        {"velocity": [np.ones((2, 3), "f4"), np.ones(2, "f4")]},
        {"rule": {"estimate": np.array(0.5, "f4")}, "privacy": np.array([[2.0, 0.1, 0, 12]])},
        Pair(SCALARS, {3: (), b"k": []}),
        12,
    )


def assert_same(found, expected):
    assert type(found).__name__ == type(expected).__name__
    if isinstance(expected, (fs.ServerState, fs.ModelWeights)):
        for field in expected.__attrs_attrs__:
            assert_same(getattr(found, field.name), getattr(expected, field.name))
    elif isinstance(expected, dict):
        assert_same(list(found.items()), list(expected.items()))
    elif isinstance(expected, (list, tuple)):
        for pair in zip(found, expected, strict=True):
            assert_same(*pair)
    elif isinstance(expected, (np.ndarray, np.generic)):
        assert_identical(found, expected)
    else:
        assert repr(found) == repr(expected)


def random_nest(rng, depth=3):
    choice = rng.integers(3 if depth == 0 else 8)
    if choice == 0:
        return SCALARS[rng.integers(len(SCALARS))]
    if choice < 3:
        shape = rng.integers(0, 4, rng.integers(4))
        array = np.array(rng.integers(0, 99, shape)).astype(DTYPES[rng.integers(len(DTYPES))])
        return (array.T[..., ::-1] if array.ndim else array) if choice == 1 else array[()]
    items = [random_nest(rng, depth - 1) for _ in range(rng.integers(2, 5))]
    keyed = [(KEYS[i], item) for i, item in zip(rng.permutation(len(KEYS)), items, strict=False)]
    return [items, tuple(items), dict(keyed), collections.OrderedDict(keyed), Pair(*items[:2])][
        choice - 3
    ]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "state.safetensors"


@pytest.mark.parametrize("seed", range(40))
def test_any_state_comes_back_exactly(path, seed):
    rng = np.random.default_rng(seed)
    state = fs.ServerState(fs.ModelWeights(random_nest(rng), random_nest(rng)), random_nest(rng))
    save(path, state)
    assert_same(load(path), state)
    with safetensors.safe_open(path, "numpy") as file:
        assert file.metadata()["fedstate_format"] == "2"


def test_format_version_1_opens():
    state = load(RELEASED / "version-1.safetensors")
    assert_same(state, version_1_state())
    assert fs.Server().epsilon(state, 1e-5) == pld_epsilon((2, 0.1, 12))


def test_the_safetensors_library_reads_the_weights(path):
    save(path, state := version_1_state())
    tensors = safetensors.numpy.load_file(path)
    for name in "wb":
        assert_identical(tensors[f"model/trainable/{name}"], state.model.trainable[name])


def test_large_strided_leaves_are_written_in_little_memory(path):
    base = np.random.default_rng(0).random((3000, 2000), "f4")
    base.flags.writeable = False
    state = fs.ServerState(fs.ModelWeights([base.T, base[::2, None]]))
    assert peak_bytes(lambda: save(path, state)) < base.nbytes / 4
    assert peak_bytes(lambda: load(path, like=state)) < 1.25 * 1.5 * base.nbytes
    assert_same(load(path), state)


@in_one_environment
def test_a_leaf_over_2_gb(path):
    row = np.frombuffer(bytes(range(251)) * 4096, np.uint8)
    save(path, fs.ServerState(fs.ModelWeights([np.broadcast_to(row, (2100, len(row)))])))
    (leaf,) = load(path).model.trainable
    path.unlink()
    assert leaf.nbytes > 2**31 and all(np.array_equal(found, row) for found in leaf)


def test_a_state_moves_between_backends_and_training_goes_on(path, kind):
    server = fs.Server(optimizer=fs.optimizers.sgd(1.0, momentum=0.9))
    first = server.initialize(fs.ModelWeights([kind(0, "f8"), kind(2, ml_dtypes.bfloat16)]))
    state, _ = server.next(first, [update([kind(1, "f8"), first.model.trainable[1]])])
    save(path, state)
    assert type(load(path).model.trainable[0]) is np.ndarray
    loaded = load(path, like=first)
    assert isinstance(loaded.model.trainable[0], kind.type)
    assert_identical(loaded, state)
    state, _ = server.next(loaded, [update([kind(2, "f8"), first.model.trainable[1]])])
    assert_close(state.model, [2.9, 2])


def test_like_validates_and_restores_users_classes(path):
    layer = dataclasses.make_dataclass("layer", ["w"])
    save(path, state := fs.ServerState(fs.ModelWeights(layer(1.0))))
    assert load(path).model.trainable == {"w": 1.0}
    assert load(path, like=state).model.trainable == layer(1.0)
    with pytest.raises(fs.WeightMismatchError, match=r"model.trainable.w: tensor type"):
        load(path, like=fs.ServerState(fs.ModelWeights(layer(1))))


def test_epsilon_survives_a_resume(path):
    server = fs.Server(fs.aggregators.private_mean(1, 1, 4))
    first = unbroken = resumed = server.initialize(fs.ModelWeights([0.0]))
    for round_num in range(5):
        unbroken, resumed = (server.next(state, [])[0] for state in (unbroken, resumed))
        if round_num == 1:
            save(path, resumed)
            resumed = load(path, like=first)
    assert server.epsilon(resumed, 1e-5) == server.epsilon(unbroken, 1e-5) > 0


def test_every_altered_byte_and_every_truncation_is_caught_in_little_memory(path):
    save(path, version_1_state())
    sound, rng = path.read_bytes(), np.random.default_rng(0)

    def try_all():
        for index in range(len(sound)):
            altered = bytearray(sound)
            altered[index] ^= 1 << rng.integers(8)
            for content in (altered, sound[:index], sound + bytes(index + 1))[
                : 1 + 2 * (index % 7 == 0)
            ]:
                path.write_bytes(content)
                with pytest.raises(CorruptCheckpointError):
                    load(path)

    assert peak_bytes(try_all) < 20e6


def rewrite(path, change):
    """Changes the header as docs/checkpoints.md describes it, with a right checksum."""
    content = path.read_bytes()
    (length,) = struct.unpack("<Q", content[:8])
    header = json.loads(content[8 : 8 + length])
    header["__metadata__"]["checksum"] = "0" * 32
    change(header)
    text = json.dumps(header, separators=(",", ":")).encode()
    content = struct.pack("<Q", len(text)) + text + content[8 + length :]
    path.write_bytes(content[:37] + xxhash.xxh3_128_hexdigest(content).encode() + content[69:])


def with_state(node):
    return lambda header: header["__metadata__"].update(state=node)


@pytest.mark.parametrize(
    "change",
    [
        lambda h: h["model/trainable/0"].update(shape=[2**40], data_offsets=[0, 2**43]),
        lambda h: h["model/trainable/0"].update(shape=[-1, -2]),
        lambda h: h["model/trainable/0"].update(shape=[10**9] * 10**5),
        lambda h: h["model/trainable/0"].update(dtype="O"),
        with_state('["os.system",[["command",["json","echo"]]]]'),
        with_state('["namedtuple",[],"x;print(1)"]'),
        with_state('["raw","model/trainable/0",[2],"O"]'),
        with_state('["json",1]'),
        with_state("[" * 10**5),
    ],
)
def test_an_absurd_header_is_refused_despite_its_checksum(path, change):
    save(path, fs.ServerState(fs.ModelWeights([np.ones(2)])))
    rewrite(path, change)
    assert peak_bytes(lambda: pytest.raises(CorruptCheckpointError, load, path)) < 20e6


def test_a_newer_version_says_so_and_is_not_passed_over(tmp_path):
    manager = fs.checkpoint.Manager(tmp_path)
    paths = [manager.save(fs.ServerState(fs.ModelWeights([1.0]), round_num=r)) for r in (1, 2)]
    rewrite(paths[1], lambda header: header["__metadata__"].update(fedstate_format="3"))
    with pytest.raises(ValueError, match="newer format version 3") as caught:
        manager.latest()
    assert not isinstance(caught.value, CorruptCheckpointError)


def test_a_failed_save_leaves_the_old_file_and_nothing_else(path, monkeypatch):
    def full(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    save(path, version_1_state())
    with pytest.raises(TypeError, match="model/trainable/0: function cannot be saved"):
        save(path, fs.ServerState(fs.ModelWeights([full])))
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match="No space"):
        save(path, fs.ServerState(fs.ModelWeights([1.0])))
    assert_same(load(path), version_1_state())
    assert list(path.parent.iterdir()) == [path]


class Layers(dict):
    """A class of mapping that we know nothing of."""


def ordered(*keys):
    return collections.OrderedDict.fromkeys(keys, 0.0)


@pytest.mark.parametrize(
    ("saved", "like"),
    [
        (ordered("a", "b"), ordered("b", "a")),
        (ordered("b", "a"), dict(ordered("a", "b"))),
        (dict(ordered("a", "b")), ordered("b", "a")),
        (Layers(ordered(2, 10)), Layers(ordered(2, 10))),
        (Layers(ordered(2, 10)), None),
    ],
)
def test_slots_follow_their_weights_into_another_order(path, saved, like):
    server = fs.Server(optimizer=fs.optimizers.sgd(1.0, 0.9))

    def first(weights):
        return server.initialize(fs.ModelWeights([np.int32(7), weights]))

    deltas = dict(zip(sorted(saved), [1.0, -100.0], strict=True))
    save(path, server.next(first(saved), [update([np.int32(7), deltas])])[0])
    state = load(path, like and first(like))
    state, _ = server.next(state, [update(state.model.trainable)])
    assert dict(state.model.trainable[1]) == pytest.approx({k: 1.9 * x for k, x in deltas.items()})


@pytest.mark.parametrize("url", ["gs://bucket/run", pathlib.Path("s3://bucket/run"), "file:///run"])
def test_a_url_is_refused_and_nothing_is_written(url, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for call in (lambda path: save(path, version_1_state()), load, fs.checkpoint.Manager):
        with pytest.raises(ValueError, match="must be a local path, but is a URL"):
            call(url)
    assert not list(tmp_path.iterdir())


def test_a_tilde_is_the_home_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path)
    save("~/state", version_1_state())
    assert [path.relative_to(tmp_path).parts for path in tmp_path.glob("*/*")] == [
        ("home", "state")
    ]


@pytest.mark.parametrize("code", [errno.EINVAL, errno.EIO])
def test_folders_that_cannot_be_synced_are_told_from_a_failing_disk(tmp_path, monkeypatch, code):
    def fsync(descriptor):
        if stat.S_ISDIR(os.fstat(descriptor).st_mode):
            raise OSError(code, os.strerror(code))

    monkeypatch.setattr(os, "fsync", fsync)
    with pytest.raises(OSError) if code == errno.EIO else contextlib.nullcontext():
        save(tmp_path / "new" / "state", version_1_state())
        assert_same(load(tmp_path / "new" / "state"), version_1_state())
