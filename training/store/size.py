"""Follows a feature store's size while several writers add to it."""

import os
import re
from collections import Counter
from contextlib import suppress
from pathlib import Path

ROUND = "round-0"  # the folder of a run's batches


def batch_name(number: int) -> str:
    return f"batch-{number:06}"


class StoreSize:
    """The bytes in a store's batches. Writers number theirs in order, so new ones are found without listing the old."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self.recount()

    def recount(self) -> None:
        """Look at every file, which also shows those that were deleted."""
        self.total = 0
        self._sizes: dict[str, int] = {}
        self._next = Counter[str]()  # by run, the number of its next batch
        for path in self._folder.rglob("batch-*"):
            self._count(path)
            if found := re.fullmatch(r"batch-(\d+)\.json", path.name):
                run = path.parent.parent.name
                self._next[run] = max(self._next[run], int(found[1]) + 1)

    def _count(self, path: Path) -> bool:
        """Count a file, and return whether it is there."""
        with suppress(OSError):  # it may not be written yet, or have just been renamed
            size = path.stat().st_size
            self.total += size - self._sizes.get(str(path), 0)
            self._sizes[str(path)] = size
            return True
        return False

    def update(self) -> None:
        """Add the batches that have been written since the last look."""
        for run in [entry.name for entry in os.scandir(self._folder) if entry.is_dir(follow_symlinks=False)]:
            while self._count(manifest := self._folder / run / ROUND / f"{batch_name(self._next[run])}.json"):
                self._count(manifest.with_suffix(".safetensors"))
                self._next[run] += 1
