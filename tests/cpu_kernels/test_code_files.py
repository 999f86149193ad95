"""Compiled operators are kept for the next process, and only a sound file of one's own is run."""

import os

import pytest
import torch

from spec_plugins.kernels import native, products
from spec_plugins.utils import files

pytestmark = pytest.mark.skipif(not native.cpu(), reason="the kernels do not run on this machine")


@pytest.fixture
def start(monkeypatch):
    """Multiplies as a new process would, and returns how many modules that compiled."""
    sources, source = [], native.source
    monkeypatch.setattr(native, "source", lambda *arguments: sources.append(arguments) or source(*arguments))

    def run():
        sources.clear()
        monkeypatch.setattr(native, "_modules", {})
        weight, x = torch.randn(2, 12, 32)
        torch.testing.assert_close(products.Weight.of("float32", weight).linear(x, None), x @ weight.T)
        return len(sources)

    return run


def swap(first, second):

    first.write_bytes(second.read_bytes())


def flip_a_bit(path, _):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)


def test_a_damaged_or_shared_file_is_compiled_again(start):
    assert (start(), start()) == (2, 0)
    paths = sorted((files.cache_folder() / "kernels").iterdir())
    damages = [swap, flip_a_bit, lambda path, _: os.truncate(path, 100), lambda path, _: os.truncate(path, 0)]
    damages += [lambda path, _: path.chmod(0o666)] * (os.name == "posix")
    for damage in damages:
        damage(*paths)
        assert (start(), start()) == (1, 0)


@pytest.mark.skipif(os.name != "posix", reason="needs owners")
def test_the_files_of_another_user_or_release_are_not_run(start, monkeypatch):
    start()
    monkeypatch.setattr(files, "source_digest", lambda *_: "another")
    assert start() == 2
    monkeypatch.setattr(os, "geteuid", lambda user=os.geteuid(): user + 1)  # noqa: B008
    assert start() == 2


def test_it_runs_without_a_cache_folder(start):
    files.cache_folder().parent.write_text("a file in the folder's place")
    assert (start(), start()) == (2, 2)
