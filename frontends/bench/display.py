"""Shows a race's figures as tables and as a plot."""

import sys
import textwrap
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

_Row = Mapping[str, Any]
_POSITIONS = 6  # shown in a table
_PIPE_WIDTH = 200
PLOT_FORMATS = (".png", ".svg", ".pdf")


def _number(value: float | None, digits: int = 2) -> str:
    return "" if value is None else f"{value:.{digits}f}"


def _title(trial: _Row) -> str:
    return f"{len(trial['prompts'])} prompts, {trial['concurrency']} at once, temperature {trial['temperature']:g}"


def _name(trial: _Row, row: _Row) -> str:
    alone = row["one_at_a_time"] and trial["concurrency"] > 1
    return row["engine"] + " (one at a time)" * alone + " (lossy)" * (row["lossless"] is False)


def _tables(trial: _Row) -> list[Table]:
    def table(title: str, rows: Sequence[_Row], columns: Mapping[str, Callable[[_Row], str]]) -> Table:
        result = Table(title=title, title_justify="left", box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
        result.add_column("engine", overflow="fold")
        for heading in columns:
            result.add_column(Text(heading), justify="right", no_wrap=True)
        for row in rows:
            result.add_row(*map(Text, [_name(trial, row), *(cell(row) for cell in columns.values())]))
        return result

    def phase(name: str) -> Callable[[_Row], str]:
        return lambda row: _number(row["phase_seconds"][name])

    def category(name: str) -> Callable[[_Row], str]:
        return lambda row: _number(row["speedup_by_category"][name])

    rows, count = trial["engines"], len(trial["prompts"])
    speed: dict[str, Callable[[_Row], str]] = {
        "decode\ntok/s": lambda row: _number(row["decode_tokens_per_second"], 1),
        "speed-\nup": lambda row: _number(row["speedup"]),
        "least to\nmost": lambda row: "-".join(map(_number, (row["speedup_spread"] or ())[::2])),
        "overall\ntok/s": lambda row: _number(row["overall_tokens_per_second"], 1),
        "overall\nspeed-up": lambda row: _number(row["overall_speedup"]),
        "first\ntoken, ms": lambda row: _number(1e3 * row["first_token_seconds"], 0),
        "same\ntext": lambda row: "" if row["same_text"] is None else f"{row['same_text']}/{count}",
    }
    drafts: dict[str, Callable[[_Row], str]] = {
        "tokens\nper pass": lambda row: _number(row["tokens_per_pass"]),
        "nodes\nper pass": lambda row: _number(row["nodes_per_pass"], 1),
        "% of passes that accept\nposition 1, 2 ...": lambda row: " ".join(
            f"{100 * share:.0f}" for share in row["acceptance_by_position"][:_POSITIONS]
        ),
    }
    ours = [row for row in rows if row["phase_seconds"]]
    tables = [
        table(_title(trial), rows, speed),
        table("Drafts", ours[1:], drafts),
        table("Seconds by phase", ours, {name: phase(name) for name in rows[0]["phase_seconds"]}),
    ]
    if len(kinds := rows[0]["speedup_by_category"]) > 1:
        tables.append(table("Speed-up by category", rows[1:], {name: category(name) for name in kinds}))
    return [one for one in tables if one.row_count]


def print_tables(trials: Sequence[_Row]) -> None:
    console = Console(width=None if sys.stdout.isatty() else _PIPE_WIDTH, highlight=False)
    for trial in trials:
        for table in _tables(trial):
            console.print(table)


def save_plot(model: str, trials: Sequence[_Row], path: Path) -> None:
    """For each load: every engine's rate, and how deep its drafts are accepted."""
    import matplotlib
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator

    with matplotlib.rc_context({"text.parse_math": False, "svg.fonttype": "none"}):
        height = max(1.3 + 0.36 * len(trials[0]["engines"]), 2.4)
        figure = Figure(figsize=(10, 0.3 + height * len(trials)), layout="constrained")
        figure.suptitle(model)
        panels = figure.subplots(len(trials), 2, squeeze=False, width_ratios=(2, 1))
        for trial, (rates, depths) in zip(trials, panels, strict=True):
            rows, alone = trial["engines"], trial["concurrency"] == 1
            kind, gain = ("decode", "speedup") if alone else ("overall", "overall_speedup")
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
