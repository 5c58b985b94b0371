import collections
from fractions import Fraction

import ml_dtypes
import numpy as np
import pytest
from support import FRAMEWORKS, Arrays, assert_close, assert_identical

import fedstate as fs


@pytest.fixture(params=["list", "generator", "stacked"])
def give(request, arrays):
    """Hands over one array a client, in each of the three ways."""

    def make(values, dtype):
        if request.param == "stacked":
            return fs.Stacked(arrays(values, dtype))
        clients = [arrays(value, dtype) for value in values]
        return clients if request.param == "list" else iter(clients)

    return make


@pytest.mark.parametrize(
    ("dtype", "values", "weights", "expected"),
    [
        ("i8", [10, 20], None, 15),
        ("i8", [2**40 + 5] * 3, [1, 2, 4], 2**40 + 5),
        ("i8", [2**63 - 1, 2**63 - 3], None, 2**63 - 2),
        ("u8", [2**64 - 1, 2**64 - 5], None, 2**64 - 3),
        ("i1", [-128, 127, 127], None, 42),
        ("u1", [250, 10], [1, 3], 70),
        ("i4", [[1, 2, 5], [2, 1, 6]], None, [2, 2, 6]),
        ("f4", [1, 3], np.ones(2), 2),
        ("f4", [3e38, 3e38], [20000, 20000], 3e38),
        ("f8", [1 + 2**-40, 1 + 3 * 2**-40], None, 1 + 2**-39),
        ("f2", [2, 2], [20000, 20000], 2),
        ("f2", [40000, 40000], None, 40000),
        (ml_dtypes.bfloat16, [1, 3], None, 2),
        ("f4", [np.nan, 3], [0, 5], 3),
        ("?", [True, False], None, True),
    ],
)
@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_the_mean_keeps_dtype_and_precision(arrays, give, dtype, values, weights, expected):
    result = fs.aggregate(give(values, dtype), weights)
    assert isinstance(result, arrays.type)
    assert_identical(result, np.array(expected, dtype))


@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
def test_a_non_finite_client_is_dropped_with_a_warning(give, bad):
    with pytest.warns(RuntimeWarning, match="dropped client 1"):
        assert_close(fs.aggregate(give([[1, 1], [5, bad], [3, 3]], "f4")), np.array([2, 2]))


@pytest.mark.parametrize(
    ("weights", "message"),
    [
        ([0, 0], "too few clients"),
        ([3, -1], "weight of client 1"),
        ([np.nan, 1], "weight of client 0"),
        ([1, np.inf], "weight of client 1"),
        ([1], "fewer weights"),
        ([1, 1, 1], "more weights"),
    ],
)
def test_bad_weights_raise(give, weights, message):
    with pytest.raises(ValueError, match=message):
        fs.aggregate(give([5, 7], "f4"), weights)


def test_a_mismatch_names_client_and_leaf(kind):
    with pytest.raises(fs.WeightMismatchError, match=r"(?s)client 1.*\['w'\].*shape"):
        fs.aggregate([{"w": kind([1, 2, 3])}, {"w": kind([5])}])
    with pytest.raises(fs.WeightMismatchError, match=r"(?s)client 1.*Lengths differ"):
        fs.aggregate([[kind(1), kind(2)], [kind(1)]])
    with pytest.raises(fs.WeightMismatchError, match=r"value\[1\].*client axis"):
        fs.aggregate(fs.Stacked([kind([1, 2]), kind([1, 2, 3])]))


@pytest.mark.parametrize(
    ("values", "error", "message"),
    [
        ([], ValueError, "no values"),
        (fs.Stacked(np.zeros((0, 2))), ValueError, "no values"),
        ({"a": 1.0, "b": 2.0}, TypeError, "one item a client"),
        ([np.array([1j])], TypeError, "complex128"),
        ([np.ma.array([1.0], mask=True)], TypeError, "MaskedArray cannot be handled"),
    ],
)
def test_what_cannot_be_aggregated_says_so(values, error, message):
    with pytest.raises(error, match=message):
        fs.aggregate(values)


def test_structure_and_python_types_are_kept():
    def value(x):
        return collections.OrderedDict(z=(float(x), x), a=fs.ModelWeights([np.float32(x)], [b"k"]))

    result = fs.aggregate([value(1), value(3)])
    assert list(result) == ["z", "a"] and result["z"] == (2.0, 2)
    assert list(map(type, [*result["z"], *result["a"].trainable])) == [float, int, np.float32]
    assert result["a"].non_trainable == [b"k"]


def test_the_result_is_the_callers_own():
    only = [np.ones(3), np.ones(3, int), np.ones(3, bool)]
    for leaf in fs.aggregate([only]):
        leaf[:] = 0
    assert all(leaf.all() for leaf in only)


def test_a_generator_may_reuse_its_arrays():
    def clients():
        floats, counter = np.zeros(2), np.zeros((), int)
        for value in (1, 5, 100):
            floats[:], counter[...] = value, value
            yield floats, counter

    assert_close(fs.aggregate(clients()), (np.full(2, 106 / 3), np.array(35)))
    median = fs.aggregate(clients(), aggregator=fs.aggregators.median())
    assert_close(median, (np.full(2, 5), np.array(5)))


@pytest.mark.parametrize("seed", range(25))
def test_integer_means_are_nearest_to_the_exact_fraction(seed):
    rng = np.random.default_rng(seed)
    dtype = np.dtype(rng.choice(["i1", "u1", "i2", "i4", "u4", "i8", "u8"]))
    bounds = np.iinfo(dtype)
    span = min(bounds.max - bounds.min, 2**40)
    low = int(rng.integers(bounds.min, bounds.max - span, endpoint=True, dtype=dtype.type))
    values = rng.integers(low, low + span, (7, 5), endpoint=True, dtype=dtype.type)
    weights = rng.integers(1, 100, 7).tolist()
    for column, found in zip(
        values.T.tolist(), fs.aggregate(values, weights).tolist(), strict=True
    ):
        exact = Fraction(sum(v * w for v, w in zip(column, weights, strict=True)), sum(weights))
        assert abs(found - exact) <= 0.501


@pytest.mark.parametrize("name", [name for name in FRAMEWORKS if name != "torch"])
def test_a_traced_call_is_refused(name):
    kind = Arrays(name)
    compiled = getattr(kind.module, "jit" if name == "jax" else "function")
    with pytest.raises(TypeError, match="compiles itself"):
        compiled(lambda x: fs.aggregate(fs.Stacked(x)))(kind([1, 2]))
