"""Index the user's documents, for `ngram` to look in."""

import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from spec_plugins import Call, ConfigError

from ._shared import load_tokenizer
from ._suffixes import BREAK, SuffixIndex

MAX_TOKENS = 1_000_000

_MAX_BYTES_A_TOKEN = 16
_CHUNK_CHARS = 16_384  # a tokenizer needs over 100 bytes of working memory for each byte that it is given at once
_UP_TO_LAST_WORD = re.compile(r".*\S(?= \S)", re.DOTALL)
_UP_TO_LAST_LINE = re.compile(r".*\n(?=\S)", re.DOTALL)


def check_documents(documents: Any) -> None:
    """Refuse anything but a list of paths and of lists of token ids, and too many ids. Open no file."""
    if isinstance(documents, list | tuple):
        _check_length(_count_ids(documents))
        if all(_is_path(document) or _is_ids(document) for document in documents):
            return
    raise ConfigError("The option 'documents' must be a list of file names, or of lists of token ids.")


def index_documents(call: Call, documents: Sequence[Any]) -> SuffixIndex:
    """Return the index of `documents`, which is built again only when one of them changes."""
    paths = [Path(document).expanduser() for document in documents if _is_path(document)]
    try:
        stamps = [(status.st_size, status.st_mtime_ns) for status in map(Path.stat, paths)]
    except OSError as error:
        raise ConfigError(f"Cannot read the document {str(error.filename)[:200]!r}: {error.strerror}.") from error
    _check_length(_count_ids(documents), num_bytes=sum(size for size, _ in stamps))
    key = ("documents", [document if _is_path(document) else id(document) for document in documents])
    version = stamps, [list(document) for document in documents if not _is_path(document)]
    return call.cached(key, lambda: _index(call, documents, needs_tokenizer=bool(paths)), version)


def _index(call: Call, documents: Sequence[Any], needs_tokenizer: bool) -> SuffixIndex:
    tokenizer = None
    if needs_tokenizer:
        tokenizer = load_tokenizer(call.tokenizer or call.target.name_or_path, call.target)
        if tokenizer is None:
            raise ConfigError("The option 'documents' needs the target's tokenizer. Pass tokenizer= to generate.")
    tokens = _tokenize(documents, tokenizer)
    index = SuffixIndex()
    index.extend(tokens)
    return index


def _tokenize(documents: Sequence[Any], tokenizer: Any) -> list[int]:
    """Return the documents' tokens, with a `BREAK` after each document. Stop at the chunk that passes the limit."""
    tokens: list[int] = []
    num_tokens = _count_ids(documents)
    for document in documents:
        if _is_path(document):
            for chunk in _chunks(_read(document)):
                ids = tokenizer.encode(chunk, add_special_tokens=False, verbose=False)
                num_tokens += len(ids)
                _check_length(num_tokens)
                tokens += ids
        else:
            tokens += document
        tokens.append(BREAK)
    return tokens


def _chunks(text: str) -> Iterator[str]:
    """Cut `text` where most tokenizers end a token: before a space between words, or failing that after a line.

    A cut inside a token costs a worse guess at that place, and nothing else.
    """
    start = 0
    while (limit := start + _CHUNK_CHARS) < len(text):
        match = _UP_TO_LAST_WORD.match(text, start, limit) or _UP_TO_LAST_LINE.match(text, start, limit)
        stop = match.end() if match else limit
        yield text[start:stop]
        start = stop
    yield text[start:]


def _read(path: str | os.PathLike[str]) -> str:
    try:
        return Path(path).expanduser().read_text(encoding="utf-8-sig")
    except OSError as error:
        raise ConfigError(f"Cannot read the document {os.fspath(path)!r}: {error.strerror}.") from error
    except UnicodeDecodeError as error:
        raise ConfigError(f"The document {path} is not UTF-8 text (byte {error.start}). Save it as UTF-8.") from error


def _is_path(document: Any) -> bool:
    return isinstance(document, str | os.PathLike)


def _is_ids(document: Any) -> bool:
    return isinstance(document, list | tuple) and all(isinstance(token, int) for token in document)


def _count_ids(documents: Sequence[Any]) -> int:
    return sum(len(document) for document in documents if isinstance(document, list | tuple))


def _check_length(num_tokens: int, num_bytes: int = 0) -> None:
    max_bytes = MAX_TOKENS * _MAX_BYTES_A_TOKEN
    if num_tokens > MAX_TOKENS or num_bytes > max_bytes:
        raise ConfigError(
            f"The option 'documents' takes up to {MAX_TOKENS:,} tokens and {max_bytes // 10**6} MB in all."
        )
