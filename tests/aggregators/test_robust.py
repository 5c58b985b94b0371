import numpy as np
import oracles
import pytest
from support import assert_close, assert_identical, peak_bytes, update

import fedstate as fs
from fedstate import aggregators as a


def one_round(rule, trainables, non_trainables=None):
    server = fs.Server(rule)
    others = [[x] for x in non_trainables] if non_trainables else [[]] * len(trainables)
    state = server.initialize(
        fs.ModelWeights([np.zeros_like(trainables[0])], [np.zeros_like(x) for x in others[0]])
    )
    rows = enumerate(zip(trainables, others, strict=True))
    return server.next(state, [update([x], 1, rest, f"c{i}") for i, (x, rest) in rows])


@pytest.mark.parametrize("extra", [[], [np.nan]])
@pytest.mark.parametrize(
    ("rule", "expected", "measured"),
    [
        (a.median(), 1.3, {}),
        (a.trimmed_mean(0.2), 1.466667, {"trimmed": 1}),
        (a.krum(1), 1.1, {"selected": ["c1"]}),
        (a.krum(1, 2), 1.05, {"selected": ["c0", "c1"]}),
        (
            a.clipped(a.mean(), 1.5),
            1.28,
            {"clip_norm": 1.5, "clipped": 2, "clipped_clients": ["c3", "c4"]},
        ),
        (a.zeroed(a.mean(), 2), 1.08, {"zero_norm": 2, "zeroed": 1, "zeroed_clients": ["c4"]}),
        (a.mixed(a.median(), 1), 1.35, {}),
        (
            a.mixed(a.zeroed(a.mean(), 2), 1),
            1.08,
            {"zero_norm": 2, "zeroed": 1, "zeroed_clients": ["c4"]},
        ),
        (
            a.rank_clipped(a.mean(), 1),
            1.48,
            {"clip_norm": 2, "clipped": 1, "clipped_clients": ["c4"]},
        ),
        (a.centered_clipping(2), 1.48, {}),
    ],
)
def test_known_results_and_measurements(arrays, rule, expected, measured, extra):
    state, report = one_round(rule, [arrays(x) for x in [1, 1.1, 1.3, 2, 100, *extra]])
    assert_close(state.model, [expected])
    assert report.measurements == measured


def test_bulyan_leaves_its_list_alone(arrays):
    values = [arrays([x]) for x in (1, 2, 4, 7, 11, 500, -900)]
    state, report = one_round(a.bulyan(1), same := list(values))
    assert all(x is y for x, y in zip(same, values, strict=True))
    assert report.measurements == {"selected": ["c0", "c1", "c2", "c3", "c4"]}
    assert_close(state.model, np.array([7 / 3]))


@pytest.mark.parametrize(("rule", "needed"), [(a.krum(1), 5), (a.bulyan(1), 7), (a.krum(0, 4), 4)])
def test_too_few_survivors_skip_the_round(engine, rule, needed):
    values = [engine(x) for x in range(needed - 1)] + [engine(np.nan)]
    state, report = one_round(rule, values)
    assert f"needs {needed}" in report.skipped
    assert_close(state.model, [0])


@pytest.mark.parametrize("attack", [-1.0, 1e30])
def test_distances_of_nearly_equal_models_survive_an_attacker_in_first_place(engine, attack):
    rng = np.random.default_rng(0)
    x = (rng.normal(size=3000) * 100 + rng.normal(size=(8, 3000)) * 1e-3).astype("f4")
    x[0] *= attack
    best = oracles.krum_order(x.astype(float), 1)[0]
    assert_identical(fs.aggregate(fs.Stacked(engine(x)), aggregator=a.krum(1)), x[best])
    centre = np.asarray(fs.aggregate(fs.Stacked(engine(x)), aggregator=a.geometric_median()))
    assert np.abs(centre - x[1:].mean(0, float)).max() < 1e-3


def test_krum_breaks_ties_the_same_way_in_any_order():
    x = np.array([[1.0], [2], [4]])
    assert {fs.aggregate(x[list(p)], aggregator=a.krum(0))[0] for p in ([0, 1, 2], [2, 1, 0])} == {
        1
    }


@pytest.mark.parametrize(
    "rule",
    [a.krum(0), a.geometric_median(), a.clipped(a.mean(), 9), a.zeroed(a.mean(), 9)],
    ids=repr,
)
@pytest.mark.parametrize("dtype", ["f4", "i8"])
def test_non_trainables_get_the_median(engine, rule, dtype):
    state, _ = one_round(rule, [*map(engine, [1] * 3)], [engine(x, dtype) for x in (10**18, 4, 5)])
    assert_identical(state.model.non_trainable, np.array(5, dtype))


@pytest.mark.parametrize(
    ("delta", "dtype", "expected"),
    [([0, 0], "f4", [0, 0]), ([300, 400], "f2", [0.6, 0.8]), ([3e30, 4e30], "f4", [0.6, 0.8])],
)
def test_clipping_takes_one_norm_over_all_leaves(arrays, delta, dtype, expected):
    found = fs.aggregate([[arrays(x, dtype) for x in delta]], aggregator=a.clipped(a.mean(), 1))
    assert_close(found, expected, 1e-3)


def test_a_huge_float32_leaf_is_clipped_beside_a_float64_one(engine):
    value = [engine(1e30, "f4"), engine(0, "f8")]
    assert_close(fs.aggregate([value], aggregator=a.clipped(a.mean(), 1)), [1, 0])


def test_an_adaptive_norm_rises_towards_the_clients(arrays):
    server = fs.Server(a.clipped(a.mean(), a.adaptive(0.1, 0.5)), fs.optimizers.sgd(0))
    state = server.initialize(fs.ModelWeights([arrays(0)]))
    for round_num in range(3):
        state, report = server.next(state, [update([arrays(5)]), update([arrays(6)])])
        assert report.measurements["clip_norm"] == pytest.approx(0.1 * np.exp(0.1 * round_num))


def test_nested_wrappers_keep_both_measurements():
    _, report = one_round(a.clipped(a.clipped(a.mean(), 1), 2), [np.array(1.5)])
    assert report.measurements == dict(
        clip_norm=2,
        clipped=0,
        clipped_clients=[],
        inner_clip_norm=1,
        inner_clipped=1,
        inner_clipped_clients=["c0"],
    )


def test_order_statistics_need_a_quarter_of_the_cohort_at_most():
    x = np.random.default_rng(0).random((32, 500_000), "f4")
    for rule in (a.median(), a.trimmed_mean(0.1), a.krum(3), a.bulyan(3), a.mixed(a.median(), 3)):
        assert peak_bytes(lambda r=rule: fs.aggregate(list(x), aggregator=r)) < x.nbytes / 4


class Largest(a.Aggregator):
    """A user's own fold."""

    holds_cohort = False

    def start(self, context):
        return [leaf - np.inf for leaf in context.zeros()]

    def add(self, context, partial, cohort):
        ops = context.ops
        tops = [
            ops.max(ops.where(cohort.present, ops.transpose(leaf), -np.inf), -1)
            for leaf in cohort.deltas
        ]
        return self.merge(ops, partial, [ops.transpose(top) for top in tops])

    def merge(self, ops, left, right):
        return list(map(ops.maximum, left, right))

    def finish(self, context, partial):
        return a.Result(partial)


def test_a_users_fold_works_inside_a_wrapper(engine):
    values = [engine([-3, -4]), engine([-0.7, -0.1]), engine([np.nan, 0])]
    state, _ = one_round(a.clipped(Largest(), 1), values)
    assert_close(state.model, np.array([-0.6, -0.1]))


@pytest.mark.parametrize(
    "make",
    [
        lambda: a.trimmed_mean(0.5),
        lambda: a.krum(-1),
        lambda: a.krum(1, 0),
        lambda: a.clipped(a.mean(), 0),
        lambda: a.zeroed(a.mean(), np.nan),
        lambda: a.adaptive(1, 1.5),
        lambda: a.mixed(a.mean(), -1),
        lambda: a.bucketed(a.mean(), 0),
        lambda: a.centered_clipping(0),
        lambda: a.centered_clipping(1, 0),
        lambda: fs.aggregate([np.ones(3)], aggregator=a.from_function(lambda x, w: x)),
    ],
)
def test_bad_settings_raise(make):
    with pytest.raises(ValueError, match="must"):
        make()


@pytest.mark.parametrize("wrap", [a.mixed, a.bucketed, a.rank_clipped])
def test_no_wrapper_lets_clients_change_each_other_under_a_private_rule(wrap):
    with pytest.raises(ValueError, match="no guarantee"):
        wrap(a.clipped(a.private_mean(1, 1, 5), 2), 2)


def test_buckets_split_the_cohort_anew_each_round_and_alike_on_every_backend(engine):
    def buckets(arrays, seed=0):
        seen = []
        rule = a.from_function(lambda x, w: seen.append((x.copy(), w)) or x[0] * 0)
        server = fs.Server(a.bucketed(rule, 3, seed))
        state = server.initialize(fs.ModelWeights([arrays(np.zeros(8), "f4")]))
        for _ in range(2):
            state, _ = server.next(
                state, [update([arrays(x, "f4")], i + 1) for i, x in enumerate(np.eye(8))]
            )
        return seen

    (first, weights), (second, _) = buckets(np.asarray)
    assert (
        np.count_nonzero(first, 1).tolist() == [3, 3, 2] and (np.count_nonzero(first, 0) == 1).all()
    )
    assert_close(first.sum(1), np.ones(3))
    assert weights.tolist() == ((first > 0) @ np.arange(1, 9)).tolist()
    assert (first != second).any() and (first != buckets(np.asarray, seed=1)[0][0]).any()
    x = np.random.default_rng(0).normal(size=(8, 5)).astype("f4")
    found = fs.aggregate(fs.Stacked(engine(x)), aggregator=a.bucketed(a.median(), 3))
    assert_close(found, np.median(first @ x, 0))


def test_a_selected_bucket_names_all_its_clients(engine):
    values = [engine(x) for x in 2.0 ** np.arange(6)]
    state, report = one_round(a.bucketed(a.krum(0), 2), values)
    first, second = (int(name[1:]) for name in report.measurements["selected"])
    assert_close(state.model, [(2**first + 2**second) / 2])


@pytest.mark.parametrize("iterations", [1, 2])
def test_centered_clipping_goes_on_from_its_last_result_after_a_checkpoint(
    engine, iterations, tmp_path
):
    x = np.random.default_rng(0).normal(3, size=(3, 5, 4)).astype("f4")
    server = fs.Server(a.zeroed(a.centered_clipping(1.5, iterations), 99))
    state, centre, total = (
        server.initialize(fs.ModelWeights({"w": engine(np.zeros(4), "f4")})),
        0,
        0,
    )
    for deltas in x:
        sent = [update({"w": state.model.trainable["w"] + engine(row)}) for row in deltas]
        fs.checkpoint.save(tmp_path / "state", server.next(state, sent)[0])
        state = fs.checkpoint.load(tmp_path / "state", like=state)
        total = total + (
            centre := oracles.centered_clipping(deltas.astype(float), 1.5, iterations, centre)
        )
        assert_close(state.model, [total])


@pytest.mark.parametrize("flavour", ["plain", "ties", "outliers", "nan"])
@pytest.mark.filterwarnings("ignore:dropped client")
def test_a_large_cohort_needs_no_matrix_of_all_pairs(engine, flavour):
    x = np.random.default_rng(0).normal(50, size=(1100, 3)).astype("f4")
    x[:40] = {"plain": x[:40], "ties": x[40:80], "outliers": 1e30 * x[:40], "nan": np.nan}[flavour]
    sound = x[np.isfinite(x).all(1)].astype(float)
    assert_close(
        fs.aggregate(fs.Stacked(engine(x)), None, a.krum(50, 2)), oracles.krum(sound, 50, 2)
    )
    # A distance that overflows is infinitely far, and does not pull.
    near = oracles.geometric_median(sound[np.abs(sound).max(1) < 1e20])
    assert_close(fs.aggregate(fs.Stacked(engine(x)), None, a.geometric_median()), near, 1e-4)


@pytest.mark.parametrize("rule", [a.krum(10), a.geometric_median()], ids=repr)
def test_memory_is_linear_in_a_large_cohort(rule):
    x = np.random.default_rng(0).random((6000, 20), "f4")
    fs.aggregate(x[:1100], None, rule)
    assert peak_bytes(lambda: fs.aggregate(x, None, rule)) < 6000**2 * 4 / 3


@pytest.mark.parametrize("seed", range(6))
def test_bulyan_selects_as_if_it_scored_anew_each_time(seed):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(90, 4)) * rng.choice([1, 1e3, 1e30], (90, 1), p=[0.85, 0.1, 0.05])
    x[:20] = x[20:40] if seed % 2 else x[:20]
    assert_close(fs.aggregate(x, None, a.bulyan(2 + 3 * seed)), oracles.bulyan(x, 2 + 3 * seed))
