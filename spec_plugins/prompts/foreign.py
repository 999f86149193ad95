"""Recognize and refuse unsupported file formats, so that none is mistaken for text with a prompt on each line."""

import re
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from spec_plugins.errors import ConfigError

_CONVERT = "Save the prompts as JSON, JSON Lines, CSV, or text with one on each line."
_EXPORT = "Export the sheet as CSV in UTF-8."
_COMMENTS = r"(?:[ \t]*(?:#.*)?\n)*"
_HEAD = 4096  # characters that a signature may span


class _Format(NamedTuple):
    name: str
    suffixes: str
    signature: str  # a regular expression for the start of the file
    advice: str = _CONVERT

    def refusal(self, path: str | Path) -> ConfigError:
        return ConfigError(f"{path} is {self.name}, which is not read. {self.advice}")


_BINARY = (
    _Format("a spreadsheet", ".xlsx .xlsm .xlsb .xls .ods .numbers", r"\xd0\xcf\x11\xe0", _EXPORT),
    _Format("a word processor's document", ".docx .doc .odt .rtf", r"\{\\rtf"),
    _Format("a zip archive or a spreadsheet", ".zip", r"PK\x03\x04", "Unpack it, or export the sheet as CSV."),
    _Format("a gzip file", ".gz .tgz", r"\x1f\x8b", "Unpack it first."),
    _Format("a compressed file", ".bz2 .xz .zst .7z", r"BZh\d1AY|\xfd7zXZ|\x28\xb5\x2f\xfd", "Unpack it first."),
    _Format("Parquet", ".parquet", r"PAR1[\x00-\x08\x15]"),
    _Format("a PDF", ".pdf", r"%PDF-\d"),
)
_TEXT = (
    _Format(
        "YAML",
        ".yaml .yml",
        rf"{_COMMENTS}(?:%YAML|(?:---\s+)?(?:[\w-]+: .*\n)*[\w-]+: *\n{_COMMENTS}(?: *- | +[\w-]+:)"
        r"|---\s+(?:- |[\w-]+: )|- (?:prompt|instruction|messages|role):|- [\w-]+: .*\n +[\w-]+:)",
    ),
    _Format("TOML", ".toml", rf"{_COMMENTS}(?:\[\[?[\w.-]+\]\]?\s+[\w-]+ *= *[\"'\[\d]|prompts *= *\[)"),
    _Format(
        "HTML or XML",
        ".html .htm .xhtml .xml",
        r"(?i)\s*(?:(?:<\?xml [^>]*>|<!doctype [^>]*>|<html[^>]*>)\s*<|<\w+[^<>\n]*>\n\s*<\w)",
    ),
    _Format("a Markdown code block", "", r"\s*```(?:csv|tsv|jsonl?|ndjson|ya?ml|text)?\n", "Remove the ``` lines."),
    _Format("a Markdown table", "", r"(?:.*\n){0,5}.*\|.*\n[ |:]*-{3}[ :-]*\|[ |:-]*\n"),
    _Format("JSON with comments", "", r'\s*(?:(?://|#|/\*).*\n\s*)+(?:\[\s*)?(?:\{\s*|\[\s*)"', "Remove the comments."),
    _Format("Python's notation", "", r"\[?\s*\{\s*'(?:prompt|instruction|messages|conversations|role)':"),
    _Format("a Git LFS pointer", "", r"version https://git-lfs\S+\noid ", "Fetch the file with `git lfs pull`."),
)


def refuse_binary(path: str | Path) -> None:
    """Look at the suffix, and then at the first bytes, since a workbook may have been renamed."""
    if file_format := _by_suffix(_BINARY, path) or _by_signature(_BINARY, _first_bytes(path).decode("latin-1")):
        raise file_format.refusal(path)


def refuse_text(text: str, path: str | Path) -> None:
    if file_format := _by_suffix(_TEXT, path) or _by_signature((*_BINARY, *_TEXT), text[:_HEAD]):
        raise file_format.refusal(path)
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise ConfigError(f"{path} has a NUL byte on line {line}, so it is binary and not UTF-8 text. {_CONVERT}")


def _by_suffix(formats: tuple[_Format, ...], path: str | Path) -> _Format | None:
    suffix = Path(path).suffix.lower()
    return next((file_format for file_format in formats if suffix in file_format.suffixes.split()), None)


def _by_signature(formats: tuple[_Format, ...], head: str) -> _Format | None:
    return next((file_format for file_format in formats if re.match(file_format.signature, head)), None)


def _first_bytes(path: str | Path) -> bytes:
    """Leave a pipe unread, since it gives its bytes once, and leave an unreadable file for `read_text` to explain."""
    with suppress(OSError):
        file = Path(path).expanduser()
        if file.is_file():
            with file.open("rb", buffering=0) as stream:
                head = stream.read(8)
                stream.seek(0)  # on macOS, every opening of /dev/stdin shares one offset
                return head
    return b""
