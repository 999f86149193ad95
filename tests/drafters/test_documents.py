"""The documents that `ngram` looks in."""

import tracemalloc
from types import SimpleNamespace

import pytest
import torch
from helpers import PROMPT, generate, passes, tokenizer, tokens
from spec_drafters import _documents
from spec_drafters.ngram import NgramDrafter
from tokenizers import pre_tokenizers

from spec_plugins import ConfigError, DraftRequest

START = PROMPT.shape[1]
TEXTS = {"words": "some words ", "lines": "a_line()\n", "one line": "abc", "CJK": "漢字。", "spaces": " "}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_a_document_is_read_again_when_it_changes(model, tmp_path, encoding):
    path, inputs = tmp_path / "notes.txt", {"tokenizer": tokenizer(), "suppress_tokens": [0]}
    path.write_text("", encoding=encoding)
    assert passes(model, documents=[str(path)], inputs=inputs) > 15
    path.write_text(tokenizer().decode(tokens(model, **inputs)), encoding=encoding, newline="\r\n")
    assert passes(model, documents=[path], inputs=inputs) == 4


def test_ids_that_the_target_lacks_are_never_drafted(model):
    assert passes(model, documents=[[*tokens(model)[: START + 3], 999, -5, 2**80, -(2**80)]]) > 15


def test_wrong_options(model, tmp_path, monkeypatch):
    monkeypatch.setattr(_documents, "MAX_TOKENS", 10)
    files = {"latin": "é".encode("latin-1"), "long": b"a" * 11, "huge": b"a" * 200}
    for name, content in files.items():
        (tmp_path / name).write_bytes(content)
    for options, cause in [
        ({"memory": 10**7}, "from 0 to 1,000,000"),
        ({"documents": "notes.txt"}, "a list of file names"),
        ({"documents": [torch.ones(2)]}, "a list of file names"),
        ({"documents": ["Some text, in place of a name."]}, "Cannot read the document"),
        ({"documents": [tmp_path]}, "Cannot read the document|up to 10 tokens"),
        ({"documents": [tmp_path / "latin"]}, "not UTF-8"),
        ({"documents": [tmp_path / "long"]}, "up to 10 tokens"),
        ({"documents": [tmp_path / "huge"]}, "up to 10 tokens"),
    ]:
        with pytest.raises(ConfigError, match=cause):
            generate(model, {"drafter": "ngram", **options}, tokenizer=tokenizer())
    with pytest.raises(ConfigError, match="Pass tokenizer="):
        generate(model, {"drafter": "ngram", "documents": [tmp_path / "latin"]})


class Recorder:
    """A tokenizer that keeps the texts that it is given. Each character is a token."""

    def __init__(self):
        self.texts = []

    def encode(self, text, **_):
        self.texts.append(text)
        return list(map(ord, text))


def start(documents, recorder=None):
    call = SimpleNamespace(tokenizer=recorder, target=None, cached=lambda key, build, version: build())
    return NgramDrafter(documents=documents).start(call)


def write(path, text):
    path.write_text(text, encoding="utf-8")
    return path


@pytest.mark.parametrize("unit", TEXTS.values(), ids=TEXTS)
def test_a_long_file_is_tokenized_in_chunks_and_indexed_as_one_text(tmp_path, unit):
    text, recorder = unit * (50_000 // len(unit)), Recorder()
    state = start([write(tmp_path / "long", text)], recorder)
    assert max(map(len, recorder.texts)) < 20_000
    assert state._documents.tokens == [*map(ord, text), -1]


@pytest.mark.parametrize("unit", ["It's  two\n\n    words, or three. ", "a_line()\n"])
def test_chunks_end_where_a_byte_level_tokenizer_ends_a_word(tmp_path, unit):
    def words(text):
        return [word for word, _ in pre_tokenizers.ByteLevel(add_prefix_space=False).pre_tokenize_str(text)]

    text, recorder = unit * (50_000 // len(unit)), Recorder()
    start([write(tmp_path / "long", text)], recorder)
    assert len(recorder.texts) > 1
    assert [word for chunk in recorder.texts for word in words(chunk)] == words(text)


@pytest.mark.parametrize("unit", TEXTS.values(), ids=TEXTS)
def test_a_file_is_refused_as_soon_as_it_passes_the_limit(tmp_path, monkeypatch, unit):
    monkeypatch.setattr(_documents, "MAX_TOKENS", 50_000)
    monkeypatch.setattr(_documents, "SuffixIndex", None)  # no index is made
    recorder = Recorder()
    with pytest.raises(ConfigError, match="up to 50,000 tokens"):
        start([write(tmp_path / "long", unit * (200_000 // len(unit)))], recorder)
    assert sum(map(len, recorder.texts)) < 70_000


def test_files_and_ids_share_the_limit_and_ids_count_first(tmp_path, monkeypatch):
    monkeypatch.setattr(_documents, "MAX_TOKENS", 10)
    path, recorder = write(tmp_path / "short", "abc"), Recorder()
    state = start([path, [1, 2], path, (3, 4)], Recorder())
    assert state.propose(DraftRequest(tokens=[3], max_tokens=2, sampler=None)).tokens == [4]
    with pytest.raises(ConfigError, match="up to 10 tokens"):
        start([path, path, [1] * 8], recorder)
    assert recorder.texts == ["abc"]


@pytest.mark.parametrize("count", [1, 1000])
def test_too_many_ids_are_refused_without_a_copy(count):
    documents = [[7] * (_documents.MAX_TOKENS // count + 1)] * count
    tracemalloc.start()
    try:
        with pytest.raises(ConfigError, match="up to 1,000,000 tokens"):
            start(documents)
        assert tracemalloc.get_traced_memory()[1] < 1_000_000
    finally:
        tracemalloc.stop()
