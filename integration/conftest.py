import os
from pathlib import Path

import pytest


def pytest_collection_modifyitems(items):
    """Start with the longest tests, so that no worker waits for them at the end."""
    items.sort(key=lambda item: item.path.name != "test_simulated_device.py")


@pytest.fixture(autouse=True)
def no_calibration(monkeypatch):
    """A test's plan must not depend on how busy the machine once was. Where none can be kept, none is taken."""
    monkeypatch.setattr("spec_plugins.utils.files.cache_folder", lambda: Path(os.devnull))
