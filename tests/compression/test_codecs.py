import collections
import contextlib
import json

import ml_dtypes
import numpy as np
import pytest
from support import assert_close, assert_identical, peak_bytes, python

import fedstate as fs
from fedstate.compression import decode, quantize, top_k

SHAPES = [(), (0, 3), (7,), (33, 31), (512,), (3, 50_000)]
CODECS = [quantize(8), quantize(3), top_k(0.1)]


def random_delta(seed=0, shapes=SHAPES):
    rng = np.random.default_rng(seed)
    return [np.asarray(rng.normal(size=s) * 10.0 ** rng.integers(-4, 4), "f4") for s in shapes]


def split(message):
    length = int.from_bytes(message[4:8], "little")
    return json.loads(message[8 : 8 + length]), message[8 + length :]


def joined(header, body):
    text = json.dumps(header).encode()
    return b"FSD1" + len(text).to_bytes(4, "little") + text + body


@pytest.mark.parametrize("bits", range(1, 9))
def test_a_quantised_value_is_a_neighbouring_level_in_the_documented_format(bits):
    delta = random_delta(bits)
    message = quantize(bits).encode(delta, seed=0)
    blocks = [x.ravel()[i : i + 512] for x in delta for i in range(0, x.size, 512)]
    body, middle = split(message)[1], max(2 ** (bits - 1) - 1, 0.5)
    steps = np.frombuffer(body, "<f4", len(blocks))
    assert_close(steps, np.array([abs(block).max() / middle for block in blocks]))
    stream = np.unpackbits(np.frombuffer(body[steps.nbytes :], "u1"), bitorder="little")
    codes = stream.reshape(-1, bits) @ 2 ** np.arange(bits)
    each = np.repeat(steps, list(map(len, blocks)))
    expected, given = (codes[: len(each)] - middle) * each, np.concatenate(blocks)
    assert 0 <= len(codes) - len(given) < 8 and (abs(expected - given) <= each * 1.0001).all()
    np.testing.assert_allclose(np.concatenate(decode(message, delta), None), expected, 1e-6)


@pytest.mark.parametrize("bits", [1, 2, 8])
def test_quantising_is_unbiased_and_keeps_zeros(bits):
    delta = [np.r_[np.linspace(-1, 1, 41), 0.003].astype("f4"), np.zeros(600, "f4")]
    tries = [decode(quantize(bits).encode(delta, seed), delta) for seed in range(1500)]
    step = 1 / max(2 ** (bits - 1) - 1, 0.5)
    assert abs(np.mean([x[0] for x in tries], 0) - delta[0]).max() < 4.5 * step / 2 / 1500**0.5
    assert not any(x[1].any() or (bits > 1 and abs(x[0][20]) > 0) for x in tries)


def test_eight_bits_take_a_quarter_and_fresh_rounding():
    delta = random_delta()
    first, second = (quantize().encode(delta) for _ in "ab")
    assert first != second and 0.25 < len(first) / sum(x.nbytes for x in delta) < 0.253


@pytest.mark.parametrize("fraction", [1e-9, 0.01, 0.5, 1])
@pytest.mark.parametrize("form", ["normal", "ties", "sparse", "periodic"])
def test_top_k_sends_the_largest_and_of_equal_ones_the_first(fraction, form):
    delta = random_delta()
    if form == "ties":
        delta = [np.sign(x) for x in delta]
    elif form != "normal":
        kept = np.arange(150_000).reshape(3, -1) % (61 if form == "periodic" else 9973) == 0
        delta[-1] = np.where(kept, delta[-1] * 1e9, delta[-1] * (form == "periodic"))
    flat = np.concatenate(delta, None)
    count = max(round(fraction * len(flat)), 1)
    expected, best = np.zeros_like(flat), np.argsort(-abs(flat), kind="stable")[:count]
    expected[best] = flat[best]
    message = top_k(fraction).encode(delta)
    assert len(split(message)[1]) == 8 * count
    assert (np.concatenate(decode(message, delta), None) == expected).all()


@pytest.mark.parametrize("codec", CODECS, ids=repr)
def test_any_layout_dtype_and_framework_gives_the_same_message(codec, kind):
    plain = (np.arange(1200).reshape(30, 40) % 97 - 48).astype("f4")
    forms = [np.asfortranarray(plain), np.repeat(plain, 2, 1)[:, ::2], plain.astype(">f8")]
    forms += [kind(plain.astype(dtype)) for dtype in ("f2", "f8", ml_dtypes.bfloat16)]
    assert {codec.encode([x], seed=1) for x in forms} == {codec.encode([plain], seed=1)}


def test_leaves_are_matched_by_name_and_statistics_go_uncompressed():
    zeros = np.zeros(2, "f4")
    others = {"frozen": np.ones(10_000, "f4"), "mean": zeros, "steps": np.uint8(9)}
    state = fs.Server().initialize(fs.ModelWeights({"a": zeros, "b": zeros}, others))
    delta = fs.ModelWeights(
        collections.OrderedDict(b=zeros + 2, a=zeros + 1),
        {
            "frozen": others["frozen"] * 0,
            "mean": np.array([0.001, 7], "f4"),
            "steps": np.uint8(254),
        },
    )
    message = quantize(2).encode(delta)
    state, _ = fs.Server().next(state, [fs.ClientUpdate.from_delta(message, 1)])
    expected = others | {"mean": delta["mean"], "steps": np.uint8(7)}
    assert_identical(state.model, fs.ModelWeights({"a": zeros + 1, "b": zeros + 2}, expected))
    assert len(message) < 200
    with pytest.raises(ValueError, match="cannot hold exactly"):
        quantize().encode([zeros, np.array(2**24 + 1)])


@pytest.mark.parametrize("codec", CODECS, ids=repr)
@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_a_diverged_client_stays_one(codec, bad):
    delta = random_delta()
    delta[-1][1, 7] = bad
    current = fs.Server().open(fs.Server().initialize(fs.ModelWeights(random_delta(1))))
    assert "NaN" in current.add(fs.ClientUpdate.from_delta(codec.encode(delta), 1))


def test_a_wrong_message_is_named_and_takes_no_memory():
    like = [np.zeros((1000, 1000), "f4")]
    header, body = split(sound := top_k(2e-6).encode([like[0] + 1]))
    wrong = {
        "no message": b"PK" + sound,
        "cut short": sound[:20],
        "1 bytes too short": sound[:-1],
        "3 bytes too long": sound + b"abc",
        "more than this model": b"FSD1" + b"\xff" * 4,
        "unknown codec": joined(header | {"codec": "zip"}, body),
        "damaged": b"FSD1" + (1200).to_bytes(4, "little") + b"[" * 1200,
        "no whole number": joined(header | {"count": 2.0}, body),
        "count must be": joined(header | {"count": 2**40}, body),
        "bits must be": joined(header | {"codec": "quantize", "bits": 64}, body),
        "has the shape": joined(header | {"compressed": [["trainable/0", [2**20, 2**20]]]}, body),
        "no leaf 'w'": joined(header | {"compressed": [["w", [1000, 1000]]]}, body),
        "twice": joined(header | {"raw": header["compressed"]}, body),
        "lacks 'trainable/0'": joined(header | {"compressed": [], "count": 0}, b""),
        "must ascend": joined(header, np.array([5, 5], "<u4").tobytes() + body[8:]),
        "within the model": joined(header, np.array([5, 10**6], "<u4").tobytes() + body[8:]),
    }
    current = fs.Server().open(fs.Server().initialize(fs.ModelWeights(like)))

    def send():
        for words, message in wrong.items():
            assert words in current.add(fs.ClientUpdate.from_delta(message, 1))

    assert peak_bytes(send) < 400_000 and current.accepted == 0


@pytest.mark.parametrize("codec", CODECS, ids=repr)
def test_fuzzed_messages_decode_to_the_models_types_or_are_refused(codec):
    rng = np.random.default_rng(0)
    like = fs.ModelWeights(random_delta(shapes=[(3, 5), (), (20,)]), [np.ones(2, "f4")])
    sound, decoded = codec.encode(like, seed=0), []
    odd = [None, True, -1, 2**70, 1.5, "", "x", [], [[]], [[1, 2]], [["x", 3]], {}, {"a": 1}]
    for _ in range(3000):
        message, (header, body) = bytearray(sound), split(sound)
        start, way = rng.integers(len(message)), rng.integers(4)
        if way == 0:
            message[start] ^= 1 << rng.integers(8)
        elif way == 1:
            message[start : start + rng.integers(9)] = rng.bytes(rng.integers(9))
        elif way == 2:
            del message[start:]
        else:
            owner, key = header, rng.choice(list(header))
            while isinstance(owner[key], list) and owner[key] and rng.random() < 0.7:
                owner, key = owner[key], rng.integers(len(owner[key]))
            owner[key] = odd[rng.integers(len(odd))]
            message = joined(header, body)
        with contextlib.suppress(fs.WeightMismatchError):
            decoded.append(decode(message, like))
    assert 100 < len(decoded) < 1500
    assert {repr(x) for x in decoded} == {repr(like)}


def test_a_client_imports_neither_a_framework_nor_a_compiler():
    code = """
        import sys, numpy as np, fedstate as fs
        fs.compression.quantize().encode([np.ones(9)]), fs.compression.top_k(0.5).encode([1.0])
        print({"numba", "tensorflow", "jax", "keras", "torch"} & set(sys.modules))
    """
    assert python(code) == "set()\n"
