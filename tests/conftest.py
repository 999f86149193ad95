import pytest
from helpers import save_with_tokenizer, tiny

import spec_plugins


@pytest.fixture(autouse=True)
def offline(monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)


@pytest.fixture
def model():
    return spec_plugins.enable(tiny())


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    """A saved target with a tokenizer."""
    return save_with_tokenizer(tiny(), tmp_path_factory.mktemp("target"))
