"""What must outlast a replica. Ray sends this module to an actor by value, so it imports nothing of ours."""

from collections import Counter
from typing import Any

import ray

NAME = "shared-state"

Changes = dict[str, Any]  # by adapter's name: a reference to its files, or None if it was unloaded


class SharedState:
    """The adapters that have come and gone since the start, and the counts of every replica that has been scraped."""

    def __init__(self) -> None:
        self._changes: Changes = {}
        self._counts: dict[str, dict[Any, float]] = {}

    def changes(self) -> Changes:
        return self._changes

    def change(self, name: str, files: dict[str, bytes] | None) -> tuple[Any, Changes]:
        """The new entry, and the one that it replaces. The files are put here so that they live as long as this."""
        before = {name: self._changes[name]} if name in self._changes else {}
        self._changes[name] = None if files is None else ray.put(files)
        return self._changes[name], before

    def undo(self, name: str, made: tuple[Any, Changes]) -> None:
        entry, before = made
        if name in self._changes and self._changes[name] == entry:  # or a later update has taken its place
            del self._changes[name]
            self._changes |= before

    def totals(self, counts: dict[str, dict[Any, float]]) -> dict[Any, float]:
        """`counts` is by replica. One that is gone keeps its last, so that no total ever falls."""
        for replica, new in counts.items():
            old = self._counts.get(replica, {})
            # Scrapes may cross, so these counts may be the older ones.
            self._counts[replica] = {key: max(value, old.get(key, 0)) for key, value in new.items()}
        totals = Counter[Any]()
        for kept in self._counts.values():
            totals.update(kept)
        return dict(totals)
