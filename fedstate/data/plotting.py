"""Draws the labels of each client."""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Sequence
from typing import TYPE_CHECKING

import numpy as np

from fedstate.backends import Nest
from fedstate.data.classes import Classes
from fedstate.settings import import_extra

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MOST_COLOURS, _RANGES = 20, 10


def labels_by_client(
    ids: Sequence[Hashable], labels: Sequence[Nest], classes: Classes | None, title: str
) -> Figure:
    """A stacked bar for each client. Many classes, or continuous labels, go into ranges."""
    if not isinstance(labels[0], np.ndarray):
        raise ValueError("plot needs data with one array of labels")
    whole = np.concatenate(labels)
    is_one_hot = whole.ndim == 2 and whole.shape[1] > 1 and np.allclose(whole.sum(1), 1)
    rows = [y.argmax(1) if is_one_hot else y.ravel() for y in labels]
    edges = np.unique(np.concatenate(rows))
    if len(edges) <= _MOST_COLOURS:
        names = [str(classes[edge] if classes else edge) for edge in edges.tolist()]
    else:
        cuts = np.unique(np.nanquantile(np.concatenate(rows), np.linspace(0, 1, _RANGES + 1)))
        edges, names = cuts[:-1], [f"{a:.3g} to {b:.3g}" for a, b in itertools.pairwise(cuts)]
    places = (np.searchsorted(edges, y, "right") - 1 for y in rows)
    counts = np.array([np.bincount(own, minlength=len(edges)) for own in places])

    pyplot = import_extra("matplotlib.pyplot", "plot")
    figure, axis = pyplot.subplots(figsize=(max(6, len(ids) / 6 + 2), 4.5), layout="constrained")
    colours = pyplot.get_cmap("tab10" if len(edges) <= 10 else "tab20")
    bottoms, at = np.cumsum(counts, 1) - counts, np.arange(len(ids))
    bars = [axis.bar(at, x, bottom=bottoms[:, i], color=colours(i)) for i, x in enumerate(counts.T)]
    axis.set_xticks(at, list(map(str, ids)), rotation=90, parse_math=False)
    axis.set(xlabel="client", ylabel="labels", title=title)
    for text in figure.legend(bars, names, loc="outside right upper").get_texts():
        text.set_parse_math(False)
    return figure
