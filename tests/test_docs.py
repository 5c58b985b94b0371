"""The README's and the manual's code runs, and so do the examples."""

import importlib.util
import inspect
import pathlib
import re
import subprocess
import sys

import numpy as np
import pytest
from support import (
    FRAMEWORKS,
    HAS_TFF,
    IS_MAIN_ENVIRONMENT,
    in_one_environment,
    needs_loopback_name,
    python,
)

import fedstate as fs

ROOT = pathlib.Path(__file__).parents[1]
NEEDS = {"tff.md": "tensorflow_federated", "flower.md": "flwr", "export.md": "tf2onnx"}
NEEDS |= {"pytorch.md": "torch", "jax.md": "flax", "privacy.md": "dp_accounting"}
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
END_WORKERS = "import psutil\nfor child in psutil.Process().children(): child.kill()"


def code_of(page):
    return "\n".join(re.findall(r"(?s)```python\n(.*?)```", page.read_text(encoding="utf-8")))


@pytest.mark.parametrize("page", [*filter(code_of, PAGES)], ids=lambda page: page.name)
def test_the_code_on_a_page_runs(page, tmp_path):
    if page.name in NEEDS and not importlib.util.find_spec(NEEDS[page.name]):
        pytest.skip(f"needs {NEEDS[page.name]}")
    if page.name not in (*NEEDS, "README.md") and not IS_MAIN_ENVIRONMENT:
        pytest.skip("one environment is enough")
    assert python(f"{code_of(page)}\n{END_WORKERS}\nprint('ran')", cwd=tmp_path).endswith("ran\n")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files_and_headings(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)", page.read_text("utf-8")):
        target = page.parent / file if file else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"(?m)^#+ (.+)", target.read_text("utf-8").lower())
            assert anchor in [re.sub(r"[^\w -]", "", x).replace(" ", "-") for x in headings]


def test_the_api_page_lists_every_public_name():
    listed = set(re.findall(r"`(?:fs\.)?(\w+)`", (ROOT / "docs/api.md").read_text()))
    modules = [x for x in map(vars(fs).get, fs.__all__) if inspect.ismodule(x)]
    assert {name for module in (fs, *modules) for name in module.__all__} <= listed


def accuracies(folder, name, *flags):
    command = [sys.executable, ROOT / "examples" / f"{name}.py", *flags]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr[-3000:]
    return [float(x) for x in re.findall(r"accuracy: (\d\.\d+)", done.stdout)], done.stdout


@in_one_environment
def test_quickstart(tmp_path):
    assert accuracies(tmp_path, "quickstart")[0][0] > 0.9


@in_one_environment
def test_http_server(tmp_path):
    (accuracy,), printed = accuracies(tmp_path, "http_server")
    assert accuracy > 0.9 and int(re.search(r"back at round (\d+)", printed)[1]) >= 30


@pytest.mark.skipif(not HAS_TFF, reason="needs TFF")
def test_tff_port(tmp_path):
    assert accuracies(tmp_path, "tff_port")[0][0] > 0.9


@needs_loopback_name
@pytest.mark.skipif("jax" not in FRAMEWORKS, reason="needs JAX")
def test_two_processes(tmp_path):
    first, second = accuracies(tmp_path, "two_processes")[0]
    assert first == second > 0.85


@in_one_environment
def test_the_mnist_examples(tmp_path, data_file):
    data = f"--data={data_file('mnist.npz')}"
    assert accuracies(tmp_path, "mnist", data, "--rounds=10")[0][-1] > 0.9
    grid = "--rules=mean,NNM median", "--attacks=sign flip", "--rounds=10"
    _, printed = accuracies(tmp_path, "attack", data, *grid)
    mean, robust = map(float, re.findall(r"\d\.\d+", printed))
    assert mean < 0.5 < robust and (tmp_path / "attack.png").exists()
    (private,), printed = accuracies(tmp_path, "private", data, "--rounds=20")
    assert private > 0.6 and "epsilon 3.00" in printed
    _, printed = accuracies(tmp_path, "traffic", data, "--rounds=3", "--seeds=1")
    assert "| none | 23.9 | 0." in printed and "| quantize(8) | 6.0 | 0." in printed
    _, printed = accuracies(tmp_path, "buffered", data, "--target=0.7")
    waiting, *buffered = map(int, re.findall(r"(?m)^\| [\w ]+ \| (\d+)", printed))
    assert waiting > max(buffered)
    writers = f"--writers={data_file('mnist_writers.npz')}"
    (warm,), printed = accuracies(tmp_path, "warm_start", data, writers, "--rounds=10")
    assert warm > 0.88 and "after round 5" in printed and "has 10 rounds" in printed
    _, printed = accuracies(tmp_path, "algorithms", data, writers, "--only=FedBN", "--rounds=5")
    assert float(re.search(r"FedBN \| (\S+)", printed)[1]) > 0.7
    assert (tmp_path / "algorithms.png").exists()
    _, printed = accuracies(tmp_path, "mcmahan", data, "--rates=0.1", "--rounds=3")
    assert printed.count("not reached") == 2 and (tmp_path / "mcmahan.png").exists()


@in_one_environment
def test_shakespeare(tmp_path, data_file):
    text = f"--text={data_file('tinyshakespeare.txt')}"
    assert accuracies(tmp_path, "shakespeare", text, "--rounds=3")[0][0] > 0.12


@in_one_environment
def test_the_hospital_study_is_short(tmp_path):
    assert len([*filter(None, (ROOT / "examples/hospitals.py").read_text().split("\n"))]) <= 15
    _, *table = map(str.split, accuracies(tmp_path, "hospitals")[1].splitlines())
    rows = np.array([row for row in table if len(row) == 5], float)
    assert len(rows) == 6 and np.average(rows[:, 3], weights=rows[:, 1]) > 0.9
