"""The rows of a CSV or TSV file, as people type it or a spreadsheet exports it."""

import csv
import io
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import islice, zip_longest
from pathlib import Path

from spec_plugins.errors import ConfigError
from spec_plugins.prompts.layouts import COLUMNS, PROMPT_COLUMNS, Row
from spec_plugins.prompts.quoting import excerpt, listing

_DELIMITERS = ",;\t|"
_NO_DELIMITER = "\x1f"  # ASCII's unit separator, which no prompt holds
_TOP = 30  # how many rows are searched for the header
_SEP_LINE = re.compile(r'"?sep=([,;:|\t])"?[,;\t ]*\n', re.IGNORECASE)  # Excel's way to declare the delimiter
_CELL_BREAK = re.compile(r"\t|[,;|](?! |\d{3}\b|$)")  # a delimiter that no sentence or number explains
_LABEL = re.compile(r"[^\W\d][\w./()-]*(?: [\w./()-]+){0,2}(?<!\.)")  # a few words that are no sentence


@dataclass(frozen=True)
class _Record:
    cells: list[str]
    line: int  # the first line that the record spans
    last_line: int
    delimiter: str

    @property
    def filled(self) -> list[str]:
        return [cell.strip() for cell in self.cells if cell.strip()]

    @property
    def names(self) -> list[str]:
        return [cell.strip().casefold() for cell in self.cells]

    @property
    def has_prompt_column(self) -> bool:
        return any(name in PROMPT_COLUMNS for name in self.names)

    @property
    def is_labels(self) -> bool:
        return len(self.filled) > 1 and all(map(_LABEL.fullmatch, self.filled))


def is_table(text: str) -> bool:
    """Whether the text is evidently a table, whatever the file's name."""
    return bool(_SEP_LINE.match(text)) or any(_is_grid(top, text) for top in _tops(text))


def is_prose(text: str) -> bool:
    """Whether the text is evidently a sentence on each line, with no header, columns or quoted cells."""
    lines = [line.strip() for line in text.split("\n") if line.strip()]
    if any(_LABEL.fullmatch(line.removesuffix(":")) or _CELL_BREAK.search(line) for line in lines[:3]):
        return False
    has_header = any(_header(top) or top[0].is_labels for top in _tops(text) if top)
    return not has_header and not any(line.startswith('"') for line in lines)


def read(text: str, path: str | Path) -> list[Row]:
    try:
        header = _chosen_header(_tops(text))
        records = [record for record in _body(text, header) if record.filled and record.names != header.names]
        _check_widths(records, header)
    except ConfigError as error:
        raise ConfigError(f"{path}, {error}") from error
    names = header.names
    return [
        Row(dict(zip_longest(names, map(str.strip, record.cells), fillvalue="")), record.line) for record in records
    ]


def _tops(text: str) -> list[list[_Record]]:
    """The first rows, as each delimiter splits them."""
    declared = _SEP_LINE.match(text)
    with _any_cell_size(text):
        return [
            list(islice(_records(text, delimiter, skip=1 if declared else 0, strict=False), _TOP))
            for delimiter in (declared[1] if declared else _DELIMITERS)
        ]


def _is_grid(top: list[_Record], text: str) -> bool:
    """Whether `top` has a header with a known name and rows that fit it, or unknown names and rows that all fit."""
    rows = [row for row in top if row.filled]
    if not rows:
        return False
    first = rows[0]
    header = _header(top)
    has_sentence_comma = f"{first.delimiter} " in text.split("\n", first.line)[first.line - 1]
    if header is None:
        is_even = len(rows) > 1 and all(len(row.cells) == len(first.cells) for row in rows)
        return first.is_labels and not has_sentence_comma and is_even
    fits = [len(row.cells) == len(header.cells) for row in rows if row.line > header.line]
    return (header is first and not has_sentence_comma) or (header.is_labels and 2 * sum(fits) > len(fits))


def _header(top: list[_Record]) -> _Record | None:
    """The first row that names a prompt column, past any titles."""
    for place, row in enumerate(top):
        if place and _is_under_header(row, top[place - 1]):
            return None  # a cell further down that reads "question" is data
        if row.has_prompt_column:
            return row
    return None


def _is_under_header(row: _Record, above: _Record) -> bool:
    """Whether `above` is a header with unknown names, and not a note such as "Author,Ada" over the real one."""
    is_header_itself = row.is_labels and "prompt" in row.names
    return above.is_labels and len(above.filled) == len(row.filled) and not is_header_itself


def _chosen_header(tops: list[list[_Record]]) -> _Record:
    headers = [header for header in map(_header, tops) if header]
    if not headers:
        raise _no_prompt_column([row for top in tops for row in top])
    header = min(headers, key=lambda row: (row.line, -len(row.cells)))
    if repeated := [name for name in COLUMNS if header.names.count(name) > 1]:
        raise ConfigError(f"line {header.line}: Two columns are named {excerpt(repeated[0])}. Rename one.")
    return header


def _no_prompt_column(rows: list[_Record]) -> ConfigError:
    header = min(rows, key=lambda row: (not row.is_labels, not row.filled, row.line, -len(row.filled)), default=None)
    line = header.line if header else 1
    columns = header.filled if header else []
    return ConfigError(
        f"line {line}: No column holds the prompts. Found {listing(columns) or 'none'}. "
        f"In a header row, name that column one of {listing(PROMPT_COLUMNS)}. "
        "Text with a prompt on each line and no header goes in a .txt file."
    )


def _body(text: str, header: _Record) -> list[_Record]:
    """Read a lone column without a delimiter, so that a prompt keeps its unquoted commas."""
    delimiter = header.delimiter if len(header.cells) > 1 else _NO_DELIMITER
    with _any_cell_size(text):
        return list(_records(text, delimiter, skip=header.last_line, strict=True))


def _check_widths(records: list[_Record], header: _Record) -> None:
    """Refuse a row that an unquoted delimiter has split. Allow for a delimiter at the end of every row."""
    named = max(place for place, name in enumerate(header.names, 1) if name)
    width = max(len(header.cells), min((len(record.cells) for record in records), default=0))
    for record in records:
        if len(record.cells) > width or any(record.names[named:]):
            raise ConfigError(
                f"line {record.line}: The row has more cells than the header names. "
                f"Put double quotes around a cell that holds {header.delimiter!r}, or name every column."
            )


def _records(text: str, delimiter: str, skip: int, strict: bool) -> Iterator[_Record]:
    lines = islice(io.StringIO(text), skip, None)
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=strict)
    line = skip + 1
    try:
        for cells in reader:
            yield _Record(cells, line, skip + reader.line_num, delimiter)
            line = skip + reader.line_num + 1
    except csv.Error as error:
        raise ConfigError(
            f"line {line}: A cell opens with a quote that is not closed at its end. "
            'Put double quotes around the whole cell, and write each quote inside it as "".'
        ) from error


@contextmanager
def _any_cell_size(text: str) -> Iterator[None]:
    """Lift `csv`'s limit on a cell's size, and restore it afterwards, since the whole process shares it."""
    limit = csv.field_size_limit(len(text) + 1)
    try:
        yield
    finally:
        csv.field_size_limit(limit)
