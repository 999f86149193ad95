"""The device of the tests in integration/gpu: a CUDA GPU, or with SPEC_PLUGINS_DEVICE=sim the simulated one."""

import os
from contextlib import contextmanager
from unittest.mock import patch

import pytest
import simdevice
import torch
import torch.nn.functional as F
import transformers
from helpers import Placement, batch, tiny
from spec_drafters import _shared
from spec_drafters.heads import checkpoint

from spec_plugins import enable
from spec_plugins.conformance.device.speed import counting_waits
from spec_plugins.engine.core import Engine
from spec_plugins.hf import fingerprints
from spec_plugins.hf.traits import is_llm_int8
from spec_plugins.quantization import coupling, weights
from spec_plugins.runner.static import graphs

IS_SIMULATED = os.environ.get("SPEC_PLUGINS_DEVICE") == "sim"
DEVICE, SECOND = ("sim:0", "sim:1") if IS_SIMULATED else ("cuda:0", "cuda:1")
HERE = Placement(DEVICE)
GRAPHS = {"graphs": True}
ENGINES = pytest.mark.parametrize("engine", [{"static": False}, {}, GRAPHS], ids=["eager", "default", "graphs"])

if IS_SIMULATED:
    simdevice.install()
    graphs.Recorder = simdevice.Recorder
    transformers.PreTrainedModel.set_use_kernels = lambda *_, **__: None  # hub kernels know no such device
    # These leave a tensor subclass alone, as a quantizer's or a shard.
    for module in (coupling, weights, fingerprints, _shared, checkpoint):
        module.type = simdevice.plain_type

needs_a_second = pytest.mark.skipif(not IS_SIMULATED and torch.cuda.device_count() < 2, reason="needs two GPUs")
only_simulated = pytest.mark.skipif(not IS_SIMULATED, reason="it changes the simulated device's rules")


def new(**settings):
    return enable(tiny(**settings).to(DEVICE))


def llm_int8(folder):
    """bitsandbytes' parameter class cannot hold a simulated tensor, so there the model is quantized on the host."""
    config = transformers.BitsAndBytesConfig(load_in_8bit=True, llm_int8_threshold=2.0)
    options = {"quantization_config": config, "device_map": "cpu" if IS_SIMULATED else DEVICE}
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, **options)
    if IS_SIMULATED:
        for layer in filter(is_llm_int8, model.modules()):
            codes, scales = layer.weight.data.to(DEVICE), layer.weight.SCB.to(DEVICE)
            layer.weight = torch.nn.Parameter(codes, requires_grad=False)
            layer.weight.CB, layer.weight.SCB, layer.state.CB, layer.state.SCB = None, None, codes, scales
        for module in (each for each in model.modules() if not is_llm_int8(each)):
            torch.nn.Module._apply(module, lambda tensor: tensor.to(DEVICE), recurse=False)
    return enable(model)


def prompts(*lengths, seed=0):
    return HERE.inputs(batch(*lengths, seed=seed))


@contextmanager
def waits():
    """Yields a function that returns how often the host has waited for the device."""
    if IS_SIMULATED:
        start = simdevice.waits.total()
        yield lambda: simdevice.waits.total() - start
    else:
        with counting_waits(torch.device(DEVICE)) as count:
            yield count


@contextmanager
def waits_by_step():
    """Yields a list that gains the waits of each of the engine's steps in which no prompt joins."""
    found, step = [], Engine.step

    def counted(engine):
        joins = bool(engine.scheduler.waiting) or len(engine.scheduler.admitted) > len(engine.scheduler.running)
        with waits() as count:
            finished = step(engine)
            found.extend([] if joins else [count()])
        return finished

    with patch.object(Engine, "step", counted):
        yield found


class Layouts(torch.overrides.TorchFunctionMode):
    """Collects what cuDNN would build a plan for: the dimensions and strides of each attention."""

    def __init__(self):
        super().__init__()
        self.seen = set()

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if func is F.scaled_dot_product_attention:
            tensors = filter(torch.is_tensor, (*args, *kwargs.values()))
            self.seen.add((*((each.shape, each.stride()) for each in tensors), bool(kwargs.get("is_causal"))))
        return func(*args, **kwargs)
