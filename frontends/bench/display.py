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

_Row = Mapping[str, Any]
_POSITIONS = 6  # how many draft positions a table shows
_PIPE_WIDTH = 200
PLOT_FORMATS = (".png", ".svg", ".pdf")


def _number(value: float | None, digits: int = 2) -> str:
    return "" if value is None else f"{value:.{digits}f}"


def _title(trial: _Row) -> str:
    return f"{len(trial['prompts'])} prompts, {trial['concurrency']} at once, temperature {trial['temperature']:g}"


def _name(trial: _Row, row: _Row) -> str:
    alone = row["one_at_a_time"] and trial["concurrency"] > 1
    return row["engine"] + " (one at a time)" * alone + " (lossy)" * (row["lossless"] is False)


def _numbers(values: _Row) -> dict[str, str]:
    return {heading: _number(value) for heading, value in values.items()}


def _speed_cells(row: _Row, prompts: int) -> dict[str, str]:
    return {
        "decode\ntok/s": _number(row["decode_tokens_per_second"], 1),
        "speed-\nup": _number(row["speedup"]),
        "least to\nmost": "-".join(map(_number, (row["speedup_spread"] or ())[::2])),
        "overall\ntok/s": _number(row["overall_tokens_per_second"], 1),
        "overall\nspeed-up": _number(row["overall_speedup"]),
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


def _print_table(trial: _Row, title: str, rows: Sequence[_Row], cells: Callable[[_Row], dict[str, str]]) -> None:
    """Print a line for each engine in `rows`, if there are any. `cells` gives a line's texts by heading."""
    if not rows:
        return
    table = Table(title=title, title_justify="left", box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    table.add_column("engine", overflow="fold")
    for heading in cells(rows[0]):
        table.add_column(Text(heading), justify="right", no_wrap=True)
    for row in rows:
        table.add_row(*map(Text, [_name(trial, row), *cells(row).values()]))
    Console(width=None if sys.stdout.isatty() else _PIPE_WIDTH, highlight=False).print(table)


def print_tables(trials: Sequence[_Row]) -> None:
    for trial in trials:
        rows = trial["engines"]
        ours = [row for row in rows if row["phase_seconds"]]
        _print_table(trial, _title(trial), rows, partial(_speed_cells, prompts=len(trial["prompts"])))
        _print_table(trial, "Drafts", ours[1:], _draft_cells)
        _print_table(trial, "Seconds by phase", ours, lambda row: _numbers(row["phase_seconds"]))
        if len(rows[0]["speedup_by_category"]) > 1:
            _print_table(trial, "Speed-up by category", rows[1:], lambda row: _numbers(row["speedup_by_category"]))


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
            rates.bar_label(bars, [f"{_number(row[gain])} x" if row[gain] else "" for row in rows], padding=3)
            rates.set_yticks(range(len(rows)), [textwrap.fill(_name(trial, row), 44) for row in rows])
            rates.set(title=_title(trial), xlabel=f"{kind} tokens per second, and against plain decoding")
            rates.margins(x=0.15)
            rates.invert_yaxis()
            for row, colour in zip(rows, colours, strict=True):
                shares = [100 * share for share in row["acceptance_by_position"][:10]]
                depths.plot(range(1, len(shares) + 1), shares, ".-", color=colour)
            depths.set(xlabel="position in the draft", ylabel="% of passes that accept it", ylim=(0, None))
            depths.xaxis.set_major_locator(MaxNLocator(integer=True))
            for axes in (rates, depths):
                axes.spines[["top", "right"]].set_visible(False)
        figure.savefig(path, dpi=110)
