"""These tests use tiny random models, and download nothing."""

import pytest
import torch
from accelerator import IS_SIMULATED

from spec_plugins.probe import Probe

_verdicts = {}


@pytest.fixture(autouse=True)
def device(monkeypatch, request):
    """Each kind of model is probed once in a run."""
    if not (IS_SIMULATED or torch.cuda.is_available()):
        pytest.skip("needs a CUDA GPU")
    start = Probe.__init__
    monkeypatch.setattr(Probe, "__init__", lambda self, *arguments: start(self, *arguments[:-1], _verdicts))
    if request.path.name != "test_costs.py":
        monkeypatch.setattr("spec_plugins.runner.costs.ASKING_SECONDS", 0)  # as beside a large model's step
