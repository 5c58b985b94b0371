"""The Numba kernels: on every kind of array, for other processors, and from their cache."""

import os
import pathlib
import shutil

import ml_dtypes
import numpy as np
import oracles
import pytest
from support import assert_close, assert_identical, in_one_environment, python, update

import fedstate as fs
from fedstate import aggregators as a
from fedstate.backends import draws
from fedstate.backends.cpu import jobs, threads

RULES = [
    (a.mean(), lambda x: x.mean(0)),
    (a.median(), lambda x: np.median(x, 0)),
    (a.krum(1, 2), lambda x: oracles.krum(x, 1, 2)),
    (a.bulyan(1), lambda x: oracles.bulyan(x, 1)),
    (a.clipped(a.mean(), 40), lambda x: oracles.clip(x, 40).mean(0)),
    (a.zeroed(a.mean(), 3.6), lambda x: oracles.zero(x, 3.6).mean(0)),
    (a.mixed(a.trimmed_mean(0.2), 2), lambda x: oracles.trimmed_mean(oracles.mix(x, 2), 0.2)),
    (a.centered_clipping(40, 2), lambda x: oracles.centered_clipping(x, 40, 2)),
]


def awkward(array, rng):
    """The same values, as people may hold them."""
    form = rng.integers(12)
    if form == 0:
        return np.asfortranarray(array).reshape(array.shape)
    if form == 1:
        return np.stack([array, array], -1)[..., 0]
    if form == 2:
        return np.frombuffer(b"\0" + array.tobytes(), array.dtype, offset=1).reshape(array.shape)
    return (
        array.astype(array.dtype.newbyteorder()) if form == 3 and array.dtype.kind == "f" else array
    )


@pytest.mark.parametrize("seed", range(16))
def test_any_mix_of_dtypes_layouts_and_sizes_follows_the_oracles(seed, monkeypatch):
    rng = np.random.default_rng(seed)
    if seed % 2:
        monkeypatch.setattr(threads, "_LEAST_VALUES", 1)
        monkeypatch.setattr(jobs, "TILE_WIDTH", 700)
    kinds = ["f4", "f8", "f2", ml_dtypes.bfloat16][: 1 + seed // 4]
    shapes = [(int(rng.integers(1, 9000)),), (), (0, 2), (17, 33), (15,), (3, 1, 5)]
    origin = [
        np.asarray(rng.normal(size=shape), kinds[i % len(kinds)]) for i, shape in enumerate(shapes)
    ]
    sent = [
        [np.asarray(x.astype(float) + rng.normal(size=x.shape), x.dtype) for x in origin]
        for _ in range(rng.integers(7, 40))
    ]
    start, *rows = (np.concatenate([x.astype(float) for x in one], None) for one in [origin, *sent])
    sent = [[awkward(x, rng) for x in one] for one in sent] if seed % 4 > 1 else sent
    for rule, oracle in RULES:
        server = fs.Server(rule)
        state, _ = server.next(server.initialize(fs.ModelWeights(origin)), list(map(update, sent)))
        expected = np.split(start + oracle(rows - start), np.cumsum([x.size for x in origin]))
        for found, wanted in zip(state.model.trainable, expected, strict=False):
            # Bulyan's choice between two values as far from the median is decided by rounding.
            share = np.isclose(
                found.astype(float).ravel(), wanted, *[1e-2 if found.itemsize == 2 else 2e-5] * 2
            )
            assert share.all() or (
                "Bulyan" in repr(rule) and (~share).sum() <= 1 + share.size // 50
            )


@pytest.mark.parametrize("rule", [rule for rule, _ in RULES] + [a.geometric_median()], ids=repr)
@pytest.mark.parametrize("dtype", ["f4", "f8", "f2", ml_dtypes.bfloat16])
def test_one_bad_value_is_found_wherever_it_lies(rule, dtype):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(10, 1031)).astype(dtype)
    for column, value in zip(
        [0, 15, 16, 999, 1000, 1030], [np.nan, np.inf, -np.inf] * 2, strict=True
    ):
        spoiled, client = x.copy(), rng.integers(10)
        spoiled[client, column] = value
        values = [[row[:1000], row[1000:]] for row in spoiled]
        with pytest.warns(RuntimeWarning, match=f"dropped client {client}:"):
            found = fs.aggregate(values, None, rule)
        assert_identical(found, fs.aggregate(values[:client] + values[client + 1 :], None, rule))


FIRST_CALLS = """
    import sys, numpy as np, fedstate as fs
    assert "numba" not in sys.modules
    for clients in (5, 9, 70):
        x = np.random.default_rng(0).normal(size=(clients, 999)).astype("f2")
        found = fs.aggregate(list(x), None, fs.aggregators.median())
        assert np.abs(found - np.median(x.astype(float), 0)).max() < 1e-3
    from fedstate.backends.cpu.fused.ranks import rank_means
    print(len(rank_means.signatures), sum(rank_means.stats.cache_hits.values()))
"""


@in_one_environment
def test_cohorts_of_all_sizes_share_one_kernel_which_a_read_only_install_keeps_too(tmp_path):
    package = tmp_path / "site" / "fedstate"
    shutil.copytree(pathlib.Path(fs.__file__).parent, package, ignore=lambda *_: ["__pycache__"])
    # Permissions would not stop root.
    (package / "backends/cpu/fused/__pycache__").write_text("")
    environment = os.environ | {"XDG_CACHE_HOME": str(tmp_path / "cache")}
    for expected in ("1 0\n", "1 1\n"):
        assert python(FIRST_CALLS, cwd=package.parent, env=environment) == expected
    environment["XDG_CACHE_HOME"] = str(package / "__init__.py")
    assert python(FIRST_CALLS, cwd=package.parent, env=environment) == "1 0\n"


def test_kernels_for_the_plainest_processor_give_the_same_results(tmp_path):
    code = """
        import numpy as np, fedstate as fs
        from fedstate.backends.cpu.fused import vectors
        x = np.random.default_rng(0).normal(size=(11, 999)).astype("f2")
        rule = fs.aggregators.mixed(fs.aggregators.median(), 2)
        np.save("found", [fs.aggregate(list(x), None, rule), fs.aggregate(list(x))])
        print(vectors.VECTOR_BYTES)
    """
    plain = {
        "NUMBA_CPU_NAME": "generic",
        "NUMBA_CPU_FEATURES": "",
        "NUMBA_CACHE_DIR": str(tmp_path),
    }
    assert python(code, cwd=tmp_path, env=os.environ | plain) == "32\n"
    x = np.random.default_rng(0).normal(size=(11, 999)).astype("f2").astype(float)
    assert_close(
        np.load(tmp_path / "found.npy"),
        np.array([np.median(oracles.mix(x, 2), 0), x.mean(0)]),
        1e-3,
    )


def test_draws_are_well_spread_and_the_same_on_every_backend(engine):
    ops, counters = fs.backends.named(engine.name), np.arange(100_000, dtype="i4")
    with fs.backends.NUMPY.computing_on(()):
        expected = draws.words(fs.backends.NUMPY, draws.key_of(1), counters)
        assert_identical(draws.words(ops, draws.key_of(1), counters), expected)
        a, b = (np.asarray(draws.normal(ops, draws.key_of(k), counters), float) for k in (1, 2))
    moments = [
        a.mean(),
        a.var() - 1,
        (a**4).mean() / 3 - 1,
        (a * b).mean(),
        (a[1:] * a[:-1]).mean(),
    ]
    assert np.abs(moments).max() < 0.03
