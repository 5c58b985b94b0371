"""Reads a PyTorch `Dataset` or `DataLoader` in batches."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

import torch
from torch.utils.data import DataLoader, IterableDataset, Subset, TensorDataset

from fedstate.backends import Nest
from fedstate.data.arrays import UserData

_LABEL_KEYS = ("labels", "label")


def batches_of(source: UserData) -> Iterator[Nest]:
    """A loader gives all rows of its sampler, whatever it would shuffle or drop, through its own
    `collate_fn`. A row is a tuple, or a mapping with "x" and "y", or with inputs and "labels".
    """
    options: Nest = {"batch_size": 1024}
    if isinstance(source, DataLoader):
        if source.batch_sampler is None or isinstance(source.dataset, IterableDataset):
            yield from map(_as_examples, source)
            return
        source, options["collate_fn"] = Subset(source.dataset, _rows_of(source)), source.collate_fn
    if type(source) is Subset and type(source.dataset) is TensorDataset and len(options) == 1:
        yield source.dataset[torch.as_tensor(source.indices, dtype=torch.long)]
    elif type(source) is TensorDataset:
        yield source.tensors
    else:
        # With a generator of its own, it leaves the user's random numbers alone.
        yield from map(_as_examples, DataLoader(source, generator=torch.Generator(), **options))


def _rows_of(loader: UserData) -> list[int]:
    sampled = loader.sampler if loader.batch_size else (i for x in loader.batch_sampler for i in x)
    return sorted(map(int, sampled))


def _as_examples(batch: Nest) -> Nest:
    label = isinstance(batch, Mapping) and next((k for k in _LABEL_KEYS if k in batch), None)
    return ({k: x for k, x in batch.items() if k != label}, batch[label]) if label else batch
