"""Cuts a prompt file into its entries: lines of text, JSON values or a spreadsheet's rows."""

import csv
import json
import re
from collections.abc import Callable, Iterator
from functools import partial
from itertools import islice
from pathlib import Path
from statistics import mode
from typing import Any, TypeAlias

from forerun.core.config.spelling import fold
from forerun.core.config.user_files import json_places, json_values, read_text
from forerun.core.errors import ConfigError
from forerun.frontends.prompt_files.layouts import PROMPT_KEYS
from forerun.frontends.prompt_files.messages import is_conversation

_MOST_BYTES = 1 << 30
_OTHER_FORMATS = re.compile(r"\.(parquet|arrow|xlsx?|ods|numbers|docx?|pdf|rtf|ya?ml|toml|gz|zip|zst)")
_JSON_LINES = (".jsonl", ".ndjson")
_DELIMITERS = "\t,;|"
_NO_DELIMITER = "\0"  # for a single column; no text that was read holds it
_HEAD_LINES = 20  # in which a table's header is looked for, as a title may stand above it
_HEAD_SIZE = 100_000  # characters, in which a table without a header is looked for
_COLUMN_NAME = re.compile(r"[\w#.:()-]*( [\w#.()-]+){0,2}")
_DATA = re.compile(r"\d+|(\S++ ){3}.*[.?!]")  # a number or a sentence, which names no column
_PLAIN_NAME = re.compile(r"#?|[^\W\d]\w*([ .-]\w+){0,2}")  # surely a column's, or none
_ID = re.compile(r"[\w#./-]+")
_LABEL = re.compile(r"\W*|\w+[.)]|.*:")  # an indent, a list's bullet or number, or a phrase such as "Translate:"
_QUOTED_CELL = re.compile(r'^"((?:[^"]++|"")*+)"\t*$', re.MULTILINE)
_ADD_A_HEADER = "add a first row that names the columns, one of them 'prompt', or use JSON Lines"

_Entry: TypeAlias = tuple[Callable[[], int], Any]  # a way to find its line, which can be slow, and the entry


def _lines(text: str) -> Iterator[str]:
    return (found[0] for found in re.finditer(r".+\n?|\n", text))


def _is_json(text: str, suffix: str) -> bool:
    if suffix in (".json", *_JSON_LINES) or re.match(r'\s*+((\[\s*)?\{\s*"|\[ *\n|\[\s*"[^"\n]*",\s*\n)', text):
        return True
    try:
        return isinstance(json.loads(next(filter(str.strip, _lines(text)), "")), dict | list)
    except (ValueError, RecursionError):
        return False


def _line_of_item(text: str, index: int) -> int:
    return next(islice((line for place, line in json_places(text) if len(place) == 1), index, None))


def _from_json(text: str, source: str, suffix: str) -> Iterator[_Entry]:
    values = json_values(text, source, by_line=suffix in _JSON_LINES)
    first = list(islice(values, 2))
    if len(first) == 1 and isinstance(items := first[0][1], list) and not is_conversation(items):
        yield from ((partial(_line_of_item, text, index), item) for index, item in enumerate(items))
    else:
        yield from ((partial(int, line), value) for part in (first, values) for line, value in part)


def _cells(text: str, source: str, delimiter: str, skip: int = 0) -> Iterator[tuple[int, list[str]]]:
    """Yield the first line and the cells of each row that is not empty, after `skip` lines."""
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))
    rows = csv.reader(islice(_lines(text), skip, None), delimiter=delimiter, skipinitialspace=True, strict=True)
    line = skip + 1
    try:
        for row in rows:
            if any(cells := [cell.strip() for cell in row]):
                yield line, cells
            line = skip + rows.line_num + 1
    except csv.Error:
        problem = "a cell that opens with a quote must end with one; close it, and double each quote within it"
        raise ConfigError(f"{source}, line {line}: {problem}") from None


def _headers(head: list[str], is_table: bool) -> Iterator[tuple[bool, int, str]]:
    """Yield each line that may be a header: whether it has a single name, its index and its delimiter."""
    for index, line in enumerate(head):
        is_first, below = not "".join(head[:index]).strip(), "".join(head[index + 1 :]).strip("\n")
        for delimiter in [one for one in _DELIMITERS if one in line] or [_NO_DELIMITER]:
            names = [name.strip().strip('"') for name in line.split(delimiter)]
            # In plain text, a prompt may well hold a comma and the word "question".
            goes_on = delimiter == _NO_DELIMITER or delimiter in below or below.startswith('"')
            if delimiter == "\t":
                likely = is_first or goes_on
            else:
                likely = is_first and goes_on and all(map(_COLUMN_NAME.fullmatch, names))
            names_prompts = any(fold(name) in PROMPT_KEYS for name in names) and not any(map(_DATA.fullmatch, names))
            if names_prompts and (is_table or likely):
                yield not any(names[1:]), index, delimiter


def _from_table(text: str, source: str, skip: int, delimiter: str) -> Iterator[_Entry]:
    rows = _cells(text, source, delimiter, skip)
    line, header = next(rows)
    if len(named := [fold(name) for name in header if name]) > len(set(named)):
        raise ConfigError(f"{source}, line {line}: two columns have the same name; rename either")
    while not header[-1]:
        header.pop()
    for line, cells in rows:
        if len(cells) < len(header) or any(cells[len(header) :]):
            raise ConfigError(
                f"{source}, line {line}: this row has {len(cells)} cells, and the header names {len(header)}; "
                f"give it one for each column, and put quotes around any that holds {delimiter!r} or a line break"
            )
        if cells[: len(header)] != header:  # files may have been joined
            yield partial(int, line), dict(zip(header, cells, strict=False))


def _is_grid(text: str, delimiter: str) -> bool:
    """Whether plain text opens as a table would: in rows of one width, under names or beside a column of ids."""
    rows = list(islice(filter(any, csv.reader(_lines(text[:_HEAD_SIZE]), delimiter=delimiter)), _HEAD_LINES))
    width = mode(map(len, rows or [[]]))
    grid = [row for row in rows if len(row) == width]
    if len(grid) < 2 or 2 * len(grid) <= len(rows) or all(_LABEL.fullmatch(row[0]) for row in grid):
        return False
    if (top := next((row for row in grid if len(row) - row.count("") > 1), None)) is None:  # below any title
        return False
    has_names = all(map(_PLAIN_NAME.fullmatch, top))
    if delimiter != "\t":  # sentences hold these too, so it takes a header that is unlike the other rows
        return has_names and not all(_PLAIN_NAME.fullmatch(cell) for row in grid for cell in row)
    return has_names or any(all(map(_ID.fullmatch, column)) for column in zip(*grid, strict=True))


def _from_text(text: str, source: str, notes: list[str]) -> Iterator[_Entry]:
    lines = [(number, line.strip()) for number, line in enumerate(_lines(text), 1) if line.strip()]
    for delimiter in (one for one in _DELIMITERS if _is_grid(text, one)):
        problem = f"this looks like a table, cut by {delimiter!r}, and no column is named as prompts are"
        raise ConfigError(f"{source}, line {lines[0][0]}: {problem}; {_ADD_A_HEADER}")
    if 2 * sum("\t" in line for _, line in lines) > len(lines) or '\t"' in text:
        notes.append(f"each line is one prompt, tabs and all; if it is a table, {_ADD_A_HEADER}")
    quoted = _QUOTED_CELL.findall(text)
    # A spreadsheet puts quotes around every cell that holds a quote or a line break.
    if any('"' in cell or "\n" in cell for cell in quoted) and '"' not in _QUOTED_CELL.sub("", text):
        notes.append("its quotes are read as a spreadsheet's, around cells; to keep them, use JSON Lines")
        lines = [(number, cells[0]) for number, cells in _cells(text, source, _NO_DELIMITER)]
    elif quoted:
        notes.append("the quotes around its lines are kept; to read them as cells, add the first line 'prompt'")
    return ((partial(int, number), line) for number, line in lines)


def entries(path: Path, source: str, notes: list[str]) -> Iterator[_Entry]:
    """Return each entry of the file, which errors call `source`. What the user should know is added to `notes`."""
    if _OTHER_FORMATS.fullmatch(suffix := path.suffix.lower()):
        raise ConfigError(f"{source}: {suffix} is not supported; save it as JSON Lines, CSV or plain text")
    text = read_text(path, "prompt file", _MOST_BYTES)
    is_table = suffix in (".csv", ".tsv")
    if not is_table and _is_json(text, suffix):
        return _from_json(text, source, suffix)
    head = list(islice(_lines(text), _HEAD_LINES))
    if headers := sorted(_headers(head, is_table)):  # a single name above a wider header is a title
        _, above, delimiter = headers[0]
        if "".join(head[:above]).strip():
            notes.append(f"line {above + 1} is its header, and the lines above that are left out")
        return _from_table(text, source, above, delimiter)
    if is_table and text.strip():
        raise ConfigError(f"{source}, line 1: no column is named as prompts are; {_ADD_A_HEADER}")
    return _from_text(text, source, notes)
