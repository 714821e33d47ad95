"""The JSON file of a run on a GPU, the aims that it is judged by, and its summary."""

import json
import operator
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

_BOUNDS = {"at most": operator.le, "at least": operator.ge}
# What each aim says, and its stage, figure, column and bound.
AIMS = {
    "A plain step over the memory floor": ("aims", "plain", "times the floor", "at most", 1.25),
    "A 17-row chain over a plain step": ("aims", "chain of 16", "times a plain step", "at most", 1.1),
    "A 17-row tree over a plain step": ("aims", "tree of 16", "times a plain step", "at most", 1.1),
    "EAGLE3's speed-up at 4 tokens per pass": ("aims", "EAGLE3, 3 drafted", "speed-up", "at least", 3),
    "DFlash's speed-up at 4 tokens per pass": ("aims", "DFlash, 15 drafted", "speed-up", "at least", 3),
    "Tokens that differ from plain decoding's": ("bits", "in all", "differing tokens", "at most", 0),
    "Logprobs that differ from plain decoding's": ("bits", "in all", "differing logprobs", "at most", 0),
    "A batch-invariant plain step over cuBLAS's": ("invariance", "plain, batch 1", "times cuBLAS", "at most", 1.1),
    "Tests that fail": ("tests", "in all", "failed", "at most", 0),
}


def _cell(value: Any) -> str:
    return (f"{value:.0f}" if value >= 1000 else f"{value:.4g}") if isinstance(value, float) else str(value)


def _flat(figure: dict[str, Any]) -> dict[str, str]:
    """A figure's columns as text. Its lists and tables are for the file alone."""
    return {key: _cell(value) for key, value in figure.items() if not isinstance(value, list | dict)}


def _table(rows: list[list[str]]) -> list[str]:
    return ["", *(f"| {' | '.join(row)} |" for row in [rows[0], ["---"] * len(rows[0]), *rows[1:]])]


@dataclass
class Results:
    """The content of the JSON file. The script and its stages take turns to read and write it."""

    path: Path
    content: dict[str, Any]

    @classmethod
    def read(cls, path: Path) -> Self:
        return cls(path, json.loads(path.read_text()))

    def write(self) -> None:
        self.content["aims"] = dict(self._aims())
        self.path.parent.mkdir(parents=True, exist_ok=True)
        partial = self.path.with_name(self.path.name + ".partial")
        partial.write_text(json.dumps(self.content, indent=1) + "\n")
        partial.replace(self.path)

    def begin(self, name: str) -> None:
        self.content["stages"][name] = {"status": "running", "figures": {}, "errors": {}, "warnings": []}
        self.write()

    def end(self, name: str, seconds: float, problem: str | None) -> None:
        stage = self.content["stages"][name]
        if problem:
            stage["errors"]["the process"] = problem
        stage["status"] = "failed" if stage["errors"] else "skipped" if "skipped" in stage else "done"
        stage["seconds"] = round(seconds, 1)
        self.write()

    @property
    def failed(self) -> bool:
        return any(stage["errors"] for stage in self.content["stages"].values())

    def _aims(self) -> Iterator[tuple[str, dict[str, Any]]]:
        for what, (stage, figure, column, side, bound) in AIMS.items():
            value = self.content["stages"].get(stage, {}).get("figures", {}).get(figure, {}).get(column)
            verdict = "not measured" if value is None else "met" if _BOUNDS[side](value, bound) else "MISSED"
            yield what, {"value": value, "bound": f"{side} {bound}", "verdict": verdict}

    def summary(self) -> str:
        lines = ["; ".join(f"{key} {value}" for key, value in self.content.get("machine", {}).items())]
        for name, stage in self.content["stages"].items():
            lines += ["", f"## {name}: {stage['status']}, {stage['seconds']} s"]
            figures = {label: _flat(figure) for label, figure in stage["figures"].items()}
            if columns := list(dict.fromkeys(key for figure in figures.values() for key in figure)):
                rows = [[label, *(figure.get(key, "") for key in columns)] for label, figure in figures.items()]
                lines += _table([["", *columns], *rows])
            notes = [f"FAILED, {what}: {text.strip().splitlines()[-1]}" for what, text in stage["errors"].items()]
            notes += [*stage["warnings"], *filter(None, [stage.get("skipped")])]
            lines += [""] * bool(notes) + [f"- {note:.300}" for note in notes]
        lines += ["", "## Aims" + " (a rehearsal, whose times mean nothing)" * self.content["rehearsal"]]
        aims = [
            [what, "" if aim["value"] is None else _cell(aim["value"]), aim["bound"], aim["verdict"]]
            for what, aim in self._aims()
        ]
        return "\n".join([*lines, *_table([["", "measured", "aim", ""], *aims]), "", f"All of it is in {self.path}."])


class Stage:
    """What one stage writes its figures and failures to."""

    def __init__(self, results: Results, name: str) -> None:
        self.results, self.name = results, name
        self._own = results.content["stages"][name]
        self.figures: dict[str, dict[str, Any]] = self._own["figures"]

    def record(self, label: str, figure: dict[str, Any]) -> None:
        self.figures[label] = figure
        self.results.write()
        print(f"{self.name}: {label}:", ", ".join(f"{key} {value}" for key, value in _flat(figure).items()))

    def fail(self, what: str, text: str) -> None:
        self._own["errors"][what] = text
        self.results.write()
        print(f"{self.name}: {what} FAILED\n{text}")

    def warn(self, message: str) -> None:
        if message not in self._own["warnings"]:
            self._own["warnings"].append(message)
            self.results.write()

    def skip(self, reason: str) -> None:
        self._own["skipped"] = reason
        self.results.write()

    @contextmanager
    def attempt(self, what: str) -> Iterator[None]:
        """Record an exception's traceback, and go on."""
        try:
            yield
        except Exception:
            self.fail(what, traceback.format_exc())
