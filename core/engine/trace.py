"""The `trace` setting: a JSON line for each decode pass of each completion."""

import json
from pathlib import Path

from forerun.core.api.observer import Observation, Observer
from forerun.core.errors import setting_error


class Trace(Observer):
    """The observer that writes the trace file."""

    def __init__(self, path: Path) -> None:
        try:
            self._file = path.expanduser().open("w", encoding="utf-8")
        except OSError as error:
            raise setting_error("trace", f"cannot write {path}: {error.strerror}") from None

    def observe(self, observation: Observation) -> None:
        for span in observation.spans:
            if done := span.round:
                line = {"request": span.request_id, **({"choice": span.choice} if span.choice else {})}
                line |= {"position": done.position, "draft": done.draft, "parents": done.parents}
                self._file.write(json.dumps(line | {"accepted": len(done.path)}) + "\n")
        self._file.flush()

    def close(self) -> None:
        self._file.close()
