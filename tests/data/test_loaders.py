"""Frames, LEAF's files and TFF's, as people have them; and splits."""

import bz2
import gzip
import io
import json
import lzma
import sqlite3
import struct

import numpy as np
import pandas as pd
import pytest
from support import FRAMEWORKS, assert_close, assert_identical

import fedstate as fs
from fedstate.data.files import sources

CSV = "site,age,sick,weight\nb,30,no,1\na,40,yes,2\nb,50,yes,3\n"
USERS = {"f1": {"x": [[1, 2], [3, 4.5]], "y": [3.0, 7.0]}, "f2": {"x": [[5, 6]], "y": [7.0]}}
Data = fs.FederatedData


def frame(text=CSV, **options):
    return pd.read_csv(io.StringIO(text), **options)


@pytest.fixture(params=["in memory", "read when sampled"])
def is_lazy(request, monkeypatch):
    if request.param != "in memory":
        monkeypatch.setattr(sources, "RESIDENT_BYTES", 10)
    return request.param != "in memory"


@pytest.mark.parametrize("table", [frame(), frame(index_col="site"), frame().to_dict("list")])
def test_a_frame_gives_clients_classes_and_columns(table):
    data = Data.from_frame(table, "site", "sick")
    assert (data.client_ids, data.classes) == (("a", "b"), ("no", "yes"))
    assert_close(data["b"], (np.array([[30, 1], [50, 3]]), np.array([0, 1])))
    assert repr(data) == "FederatedData(2 clients of 1 to 2 rows, median 1.5, 3 in all)"


def test_features_may_be_chosen_for_several_inputs():
    data = Data.from_frame(frame(), "site", "sick", {"m": ["age"], "v": "age"}, "weight")
    assert_close(
        data["a"], ({"m": np.array([[40]]), "v": np.array([40])}, np.ones(1), np.array([2]))
    )


def test_other_data_gets_the_numbers_of_the_training_classes():
    train, test = (Data.from_frame(x, "site", "sick") for x in (frame(), frame()[1:]))
    assert test["a"][1] == [0] and test.with_columns_of(train, "it")["a"][1] == [1]
    with pytest.raises(ValueError, match=r"lacks: \['no'\]"):
        train.with_columns_of(test, "it")


@pytest.mark.parametrize(
    "table, features, message",
    [
        (frame(CSV.replace(",", ";")), None, "no column 'site'.*separator"),
        (frame(frame().to_csv()), None, "'Unnamed: 0' had no header"),
        (frame(CSV + "B ,1,no,1\n"), None, "both 'b' and 'B '"),
        (frame(CSV + "b,1,Yes,1\n"), None, "both 'Yes' and 'yes'"),
        (frame(CSV + "b,1,,1\n"), None, "row 3, the label 'sick' is missing"),
        (frame(CSV + "b,?,no,1\n"), None, r"row 3 \(client 'b'\), column 'age' of x is text"),
        (frame().assign(sick=["1", "0", "?"]), None, r"looks like numbers, such as '\?'"),
        (frame(), ["age", "sick"], "'sick' is among the features"),
        (frame()[["site", "sick", "age", "age"]], None, "two columns called 'age'"),
    ],
)
def test_a_doubtful_frame_is_refused(table, features, message):
    with pytest.raises(ValueError, match=message):
        Data.from_frame(table, "site", "sick", features)


def leaf(users=USERS, **changes):
    counts = [len(own["y"]) for own in users.values()]
    return json.dumps({"users": [*users], "num_samples": counts, "user_data": users} | changes)


def test_leaf_parts_load_with_class_labels(tmp_path, is_lazy):
    (tmp_path / "a.json").write_text(leaf({"f1": USERS["f1"]}), encoding="utf-8-sig")
    (tmp_path / "b.json.gz").write_bytes(gzip.compress(leaf({"f2": USERS["f2"]}).encode()))
    (tmp_path / "c.json.bz2").write_bytes(bz2.compress(leaf({"f3": {"x": [], "y": []}}).encode()))
    (tmp_path / "._a.json").write_bytes(b"\0")
    data = Data.from_leaf(tmp_path)
    assert data.sizes.tolist() == [2, 1, 0] and (data.resident is None) == is_lazy
    assert_identical(data["f1"], (np.array([[1, 2], [3, 4.5]]), np.array([3, 7])))


def test_leaf_text_stays_text_unless_it_is_parsed(tmp_path, is_lazy):
    users = {"A": {"x": ["né", "ab"], "y": ["z", " "]}, "B": {"x": ["cd"], "y": ["a"]}}
    (path := tmp_path / "plays.json").write_text(leaf(users))
    data = Data.from_leaf(path)
    assert data.classes == (" ", "a", "z") and [x.tolist() for x in data["A"]] == [
        ["né", "ab"],
        [2, 0],
    ]
    tokens = Data.from_leaf(path, lambda x, y: ([[*map(ord, row)] for row in x], [0.5] * len(y)))
    assert_identical(tokens["B"], (np.array([[99, 100]]), np.array([0.5])))


@pytest.mark.parametrize(
    "files, message",
    [
        ({"a.json": leaf()[:-9]}, "a.json is no sound JSON"),
        ({"a.json.gz": gzip.compress(leaf().encode())[:-20]}, "a.json.gz is damaged"),
        ({"a.json.xz": b"text"}, "a.json.xz is damaged"),
        ({"a.json": "[]"}, "no LEAF file"),
        ({"a.json": leaf(num_samples=[2, 2])}, "'f2' has 1 rows.*says 2"),
        ({"a.json": leaf().replace('"f2": {', '"f1": {')}, "'f1' is repeated"),
        ({"a.json": leaf().replace('"f2"]', '"f3"]')}, "'f2' is in only one"),
        ({"a.json": leaf().replace("[1, 2]", "[1]")}, "x of user 'f1' .* differ in shape"),
        ({"a.json": leaf().replace("4.5", "null")}, "row 1 of user 'f1' .* is missing"),
        ({"test.json": leaf(), "train.json": leaf()}, "'f1' is in .*test.json and again"),
        ({"train/a.json": leaf()}, r"one of its folders \['train'\]"),
    ],
)
def test_a_damaged_or_ambiguous_leaf_folder_is_refused(tmp_path, files, message):
    for name, content in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
    with pytest.raises(ValueError, match=message):
        Data.from_leaf(tmp_path)


def example(pixels, label):
    """By hand, with the floats not packed."""

    def field(number, content):
        return bytes([number << 3 | 2, len(content)]) + content

    floats = field(2, b"".join(b"\x0d" + struct.pack("<f", value) for value in pixels))
    features = {b"pixels": floats, b"label": field(3, field(1, bytes([label])))}
    return field(1, b"".join(field(1, field(1, k) + field(2, x)) for k, x in features.items()))


def database(path, rows):
    with sqlite3.connect(path) as connection:
        connection.execute(
            "CREATE TABLE examples (split_name, client_id, serialized_example_proto)"
        )
        connection.executemany("INSERT INTO examples VALUES (?, ?, ?)", rows)
    connection.close()
    return path


ROWS = [
    ("train", "b", example([1, 2], 3)),
    ("test", "b", example([0, 0], 0)),
    ("train", "a", example([3, 4], 4)),
    ("train", "b", example([5, 6.5], 5)),
]


@pytest.mark.parametrize("is_packed", [False, True])
def test_a_download_of_tff_loads(tmp_path, is_packed, is_lazy):
    path = database(tmp_path / "all #1?.sqlite", ROWS)
    if is_packed:
        (tmp_path / "all.sqlite.lzma").write_bytes(lzma.compress(path.read_bytes()))
        path = tmp_path / "all.sqlite.lzma"
    data = Data.from_tff_sqlite(path, "train")
    assert data.client_ids == ("a", "b") and (data.resident is None) == is_lazy
    assert_identical(data["b"], (np.array([[1, 2], [5, 6.5]], "f4"), np.array([3, 5])))


@pytest.mark.skipif("tensorflow" not in FRAMEWORKS, reason="TensorFlow writes the examples")
def test_every_kind_of_feature_reaches_parse(tmp_path):
    import tensorflow as tf

    rows, seen = [], {}
    for words in ([b"a\0", b"b"], [b"c"]):
        features = (message := tf.train.Example()).features.feature
        features["words"].bytes_list.value.extend(words)
        features["title"].bytes_list.value.append("é".encode())
        features["tokens"].int64_list.value.extend([-1, 2**40])
        features["scores"].float_list.value.extend(range(300))
        rows.append(("train", "a", message.SerializeToString()))
    path = database(tmp_path / "db", rows)
    with pytest.raises(ValueError, match=r"\['scores', 'title', 'tokens', 'words'\].*parse="):
        Data.from_tff_sqlite(path, "train")
    data = Data.from_tff_sqlite(
        path, "train", lambda x: seen.update(x) or (x["scores"], x["tokens"])
    )
    assert [x.tolist() for x in data["a"]] == [[[*range(300)]] * 2, [[-1, 2**40]] * 2]
    assert [x.tolist() for x in seen["words"]] == [[b"a\0", b"b"], [b"c"]]
    assert seen["title"].tolist() == ["é".encode()] * 2


def test_a_damaged_download_is_refused(tmp_path):
    path = database(tmp_path / "db", [*ROWS, ("bad", "c", b"\xff")])
    (tmp_path / "cut").write_bytes(path.read_bytes()[:5000])
    (tmp_path / "cut.lzma").write_bytes(lzma.compress(path.read_bytes())[:-30])
    for name, split, message in (
        ("db", "Train", r"no split 'Train'; it has \['bad', 'test', 'train'\]"),
        ("db", "bad", "row 0 of client 'c' .* is no tf.train.Example"),
        ("cut", "train", "cut is no sound data set"),
        ("cut.lzma", "train", "damaged or cut short"),
    ):
        with pytest.raises(ValueError, match=message):
            Data.from_tff_sqlite(tmp_path / name, split)
    with pytest.raises(FileNotFoundError):
        Data.from_tff_sqlite(tmp_path / "absent", "train")


def test_a_split_parts_each_clients_rows_alike_wherever_they_lie():
    sizes = [0, 1, 2, 10, 1000]
    raw = {f"c{n}": (np.arange(n) + 0.5, np.arange(n)) for n in sizes}
    lazy = Data.from_function(dict(zip(raw, sizes, strict=True)), raw.get)
    (train, test), others = Data.from_clients(raw).split(0.2), lazy.split(0.2)
    assert test.sizes.tolist() == [0, 0, 1, 2, 200] and others[0].resident is None
    for client, (_, y) in raw.items():
        assert sorted([*train[client][1], *test[client][1]]) == y.tolist()
        assert_identical([train[client], test[client]], [others[0][client], others[1][client]])
        assert (test[client][0] == test[client][1] + 0.5).all()
    assert 430 < test["c1000"][1].mean() < 570
    assert len({*test["c1000"][1]} & {*lazy.split(0.2, seed=1)[1]["c1000"][1]}) < 70


def test_a_split_by_client_holds_whole_ones_out():
    data = Data.from_arrays(np.arange(40.0), np.arange(40), np.arange(40) % 10)
    train, test = data.split(0.3, by="client")
    assert len(test) == 3 and sorted([*train, *test]) == list(range(10))
    assert all(part[i][1].tolist() == [*range(i, 40, 10)] for part in (train, test) for i in part)
    with pytest.raises(ValueError, match="share must lie in"):
        data.split(20)


def test_the_plot_counts_each_clients_labels():
    figure = Data.from_frame(frame().replace("b", "$b^$"), "site", "sick").plot()
    figure.savefig(io.BytesIO())
    assert [bar.get_height() for bar in figure.axes[0].patches] == [1, 0, 1, 1]
    assert [text.get_text() for text in figure.legends[0].get_texts()] == ["no", "yes"]
    many = Data.from_arrays(np.zeros(900), np.linspace(0, 1, 900), np.arange(900) % 90).plot(5)
    assert sum(bar.get_height() for bar in many.axes[0].patches) == 50


@pytest.mark.parametrize("twin", ["sant\u00e9.", "sante\u0301", "\uff53ant\u00e9"])
def test_one_class_in_two_spellings_is_refused(twin):
    frame = {"site": [1, 1], "x": [0, 1], "y": ["sant\u00e9", twin]}
    with pytest.raises(ValueError, match="has both"):
        fs.FederatedData.from_frame(frame, "site", "y")
