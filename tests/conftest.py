import os
import zlib

import pytest
import torch
from helpers import save_with_tokenizer, tiny

import spec_plugins
from spec_plugins.probe import Probe

LONG_SHARES = 24

_verdicts = {}


def pytest_collection_modifyitems(items):
    """With a whole number in `SPEC_PLUGINS_LONG_SEED`, keep only the share of the `long` tests that it picks."""
    if seed := os.environ.get("SPEC_PLUGINS_LONG_SEED"):
        picked = int(seed) % LONG_SHARES
        items[:] = [
            item
            for item in items
            if not item.get_closest_marker("long") or zlib.crc32(item.nodeid.encode()) % LONG_SHARES == picked
        ]


@pytest.fixture(autouse=True)
def offline(monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)


@pytest.fixture(autouse=True)
def calibrations(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return tmp_path / "cache" / "spec-plugins"


@pytest.fixture(autouse=True)
def shared_verdicts(monkeypatch):
    """Probe each kind of model once in a run, not once in each test. Its fingerprint tells the kinds apart."""
    start = Probe.__init__
    monkeypatch.setattr("spec_plugins.probe._MAX_CACHED", 100_000)
    monkeypatch.setattr(Probe, "__init__", lambda self, *arguments: start(self, *arguments[:-1], _verdicts))


@pytest.fixture
def large(monkeypatch):
    """Plan for a tiny model as for a large one, next to whose step the planning itself costs nothing."""
    monkeypatch.setattr("spec_plugins.runner.costs.ASKING_SECONDS", 0)


@pytest.fixture
def model():
    return spec_plugins.enable(tiny())


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    """A saved target with a tokenizer."""
    return save_with_tokenizer(tiny(), tmp_path_factory.mktemp("target"))


@pytest.fixture
def threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)
