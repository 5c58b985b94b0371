"""The record of a run."""

from __future__ import annotations

from typing import Any


class History(list[dict[str, Any]]):
    """A row for each round."""
