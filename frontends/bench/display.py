"""Shows the trials' figures as tables and as a plot."""

import sys
import textwrap
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from forerun.frontends.bench.verdicts import LEAST_SPEEDUP, NOT_SLOWER, SLOWER, UNCLEAR

_Row = Mapping[str, Any]
_POSITIONS = 6  # how many draft positions a table shows
_PIPE_WIDTH = 200
_MARKS = {SLOWER: " !", UNCLEAR: " ?"}
PLOT_FORMATS = (".png", ".svg", ".pdf")


def _number(value: float | None, digits: int = 2) -> str:
    return "" if value is None else f"{value:.{digits}f}"


def _speedup(value: float | None, interval: Sequence[float] | None, verdict: str | None = None) -> str:
    """A speed-up, over its interval. Near the least that is allowed, a third digit decides."""
    if value is None:
        return ""
    digits = 3 if interval and interval[1] - interval[0] < 0.1 else 2
    ends = "-".join(_number(end, digits) for end in interval) if interval else "no interval"
    return f"{_number(value, digits)}{_MARKS.get(verdict or '', '')}\n{ends}"


def _overall(row: _Row) -> str:
    return _speedup(row["overall_speedup"], row["overall_speedup_interval"], row["verdict"])


def _load(trial: _Row) -> str:
    task = f"{trial['task']}, " if trial["task"] else ""
    return f"{task}{trial['concurrency']} at once, temperature {trial['temperature']:g}"


def _title(trial: _Row) -> str:
    return f"{len(trial['prompts'])} prompts, {_load(trial)}"


def _name(trial: _Row, row: _Row) -> str:
    alone = row["one_at_a_time"] and trial["concurrency"] > 1
    return row["engine"] + " (one at a time)" * alone + " (lossy)" * (row["lossless"] is False)


def _numbers(values: _Row) -> dict[str, str]:
    return {heading: _number(value) for heading, value in values.items()}


def _speed_cells(row: _Row, prompts: int) -> dict[str, str]:
    return {
        "decode\ntok/s": _number(row["decode_tokens_per_second"], 1),
        "speed-\nup": _speedup(row["speedup"], row["speedup_interval"]) if row["verdict"] else "",
        "overall\ntok/s": _number(row["overall_tokens_per_second"], 1),
        "overall\nspeed-up": _overall(row) if row["verdict"] else "",
        "first\ntoken, ms": _number(1e3 * row["first_token_seconds"], 0),
        "same\ntext": "" if row["same_text"] is None else f"{row['same_text']}/{prompts}",
    }


def _draft_cells(row: _Row) -> dict[str, str]:
    shares = row["acceptance_by_position"][:_POSITIONS]
    return {
        "tokens\nper pass": _number(row["tokens_per_pass"]),
        "nodes\nper pass": _number(row["nodes_per_pass"], 1),
        "% of passes that accept\nposition 1, 2 ...": " ".join(f"{100 * share:.0f}" for share in shares),
    }


def _category_cells(row: _Row) -> dict[str, str]:
    intervals = row["speedup_interval_by_category"]
    return {kind: _speedup(value, intervals[kind]) for kind, value in row["speedup_by_category"].items()}


def _print_lines(title: str, corner: str, lines: Sequence[tuple[str, dict[str, str]]]) -> None:
    """Print a table, if it has any lines. Each is a name, and its texts by heading."""
    if not lines:
        return
    table = Table(title=Text(title), title_justify="left", box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    table.add_column(corner, overflow="fold")
    for heading in lines[0][1]:
        table.add_column(Text(heading), justify="right", overflow="fold")
    for name, cells in lines:
        table.add_row(*map(Text, [name, *cells.values()]))
    Console(width=None if sys.stdout.isatty() else _PIPE_WIDTH, highlight=False).print(table)


def _print_table(trial: _Row, title: str, rows: Sequence[_Row], cells: Callable[[_Row], dict[str, str]]) -> None:
    _print_lines(title, "engine", [(_name(trial, row), cells(row)) for row in rows])


def _print_trial(trial: _Row) -> None:
    rows = trial["engines"]
    ours = [row for row in rows if row["phase_seconds"]]
    _print_table(trial, _title(trial), rows, partial(_speed_cells, prompts=len(trial["prompts"])))
    _print_table(trial, "Drafts", ours[1:], _draft_cells)
    _print_table(trial, "Seconds by phase", ours, lambda row: _numbers(row["phase_seconds"]))
    if len(rows[0]["speedup_by_category"]) > 1:
        _print_table(trial, "Speed-up by category", rows[1:], _category_cells)


def _print_grid(cells: Sequence[tuple[_Row, _Row]]) -> None:
    """Print one engine's overall speed-ups, with a line for each load and a column for each task."""
    lines: dict[str, dict[str, str]] = {}
    for trial, row in cells:
        lines.setdefault(f"{trial['concurrency']}, {trial['temperature']:g}", {})[trial["task"]] = _overall(row)
    title = f"{_name(*cells[-1])}: overall speed-up"
    if compared := [(trial, row) for trial, row in cells if row["same_text"] is not None]:
        same = sum(row["same_text"] for _, row in compared)
        title += f"; same text in {same}/{sum(len(trial['prompts']) for trial, _ in compared)}"
    _print_lines(title, "at once,\ntemperature", list(lines.items()))


def _print_verdicts(cells: Sequence[tuple[_Row, _Row]]) -> None:
    found = {kind: [trial for trial, row in cells if row["verdict"] == kind] for kind in (NOT_SLOWER, UNCLEAR, SLOWER)}
    print(
        f"{cells[0][1]['engine']}, against {LEAST_SPEEDUP} times plain overall: {len(found[NOT_SLOWER])} not below, "
        f"{len(found[UNCLEAR])} too wide to tell (?), {len(found[SLOWER])} below (!)"
    )
    for trial in found[SLOWER]:
        print(f"  below: {_load(trial)}")
    if state := cells[0][1].get("warm_up"):
        print(
            f"  warmed up on {state['tokens']:,} tokens" + "; `forerun warm-up` writes more" * (not state["finished"])
        )


def print_tables(trials: Sequence[_Row]) -> None:
    engines = [[(trial, trial["engines"][n]) for trial in trials] for n in range(1, len(trials[0]["engines"]))]
    if trials[0]["task"] and engines:
        for cells in engines:
            _print_grid(cells)
    else:
        for trial in trials:
            _print_trial(trial)
    if engines:
        print("Under each speed-up is its 95% interval.")
    for cells in engines:
        _print_verdicts(cells)


def save_plot(model: str, trials: Sequence[_Row], path: Path) -> None:
    """Plot, for each load, every engine's rate and how deep its drafts are accepted."""
    import matplotlib
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator

    with matplotlib.rc_context({"text.parse_math": False, "svg.fonttype": "none"}):
        height = max(1.3 + 0.36 * len(trials[0]["engines"]), 2.4)
        figure = Figure(figsize=(10, 0.3 + height * len(trials)), layout="constrained")
        figure.suptitle(model)
        panels = figure.subplots(len(trials), 2, squeeze=False, width_ratios=(2, 1))
        for trial, (rates, depths) in zip(trials, panels, strict=True):
            rows = trial["engines"]
            kind, gain = ("decode", "speedup") if trial["concurrency"] == 1 else ("overall", "overall_speedup")
            colours = [f"C{index % 10}" if row["phase_seconds"] else "0.7" for index, row in enumerate(rows)]
            bars = rates.barh(range(len(rows)), [row[f"{kind}_tokens_per_second"] or 0 for row in rows], color=colours)
            labels = ["", *(_speedup(row[gain], row[f"{gain}_interval"]).replace("\n", " x, ") for row in rows[1:])]
            rates.bar_label(bars, labels, padding=3)
            rates.set_yticks(range(len(rows)), [textwrap.fill(_name(trial, row), 44) for row in rows])
            rates.set(title=_title(trial), xlabel=f"{kind} tokens per second, and against plain decoding")
            rates.margins(x=0.35)
            rates.invert_yaxis()
            for row, colour in zip(rows, colours, strict=True):
                shares = [100 * share for share in row["acceptance_by_position"][:10]]
                depths.plot(range(1, len(shares) + 1), shares, ".-", color=colour)
            depths.set(xlabel="position in the draft", ylabel="% of passes that accept it", ylim=(0, None))
            depths.xaxis.set_major_locator(MaxNLocator(integer=True))
            for axes in (rates, depths):
                axes.spines[["top", "right"]].set_visible(False)
        figure.savefig(path, dpi=110)
