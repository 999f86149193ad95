import os
from pathlib import Path

import pytest


@pytest.fixture(autouse=True)
def no_calibration(monkeypatch):
    """A test's plan must not depend on how busy the machine once was. Where none can be kept, none is taken."""
    monkeypatch.setattr("spec_plugins.utils.files.cache_folder", lambda: Path(os.devnull))
