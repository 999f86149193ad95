"""Two simulated accelerators, "sim:0" and "sim:1", that hold CPU data and keep CUDA's device rules.

Mixing devices raises, and so does a generator of another device. `install` cannot be undone and changes
`torch.accelerator`, so it needs a process of its own.
"""

import collections
import types

import torch
from torch.utils._pytree import tree_leaves, tree_map
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

aten, CPU, _Generator = torch.ops.aten, torch.device("cpu"), torch.Generator

waits = collections.Counter()  # each "read" and "upload" that would make the host wait
rules = types.SimpleNamespace(
    missing_dtypes=set(),  # MPS has no float64
    loses_uploads=False,  # a non-blocking upload reads zeros, as MPS may once the source is freed (pytorch 189690)
)

_INDEXING = {aten.index.Tensor, aten.index_put_.default, aten.index_put.default, aten._index_put_impl_.default}
_COPIES = {aten._to_copy.default, aten.copy_.default}
_FACTORIES = (aten.empty.memory_format, aten.empty_strided.default, aten.eye.default)
_RANGES = (aten.arange.default, aten.arange.start, aten.arange.start_step)
_READING_TAGS = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}

_default_generators = [_Generator(), _Generator()]
_device_generators = {}  # by the address of each, since an operator gets another Python object for it
_libraries = []  # one that is freed takes its operators with it


class Sim(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, held, device=None, requires_grad=False):
        if device is None:  # accelerate makes a parameter by calling the old one's type
            return torch.nn.Parameter(held, requires_grad)
        if held.dtype in rules.missing_dtypes:
            raise TypeError(f"{device} has no {held.dtype}")
        layout = held.shape, held.stride(), held.storage_offset()
        self = torch.Tensor._make_wrapper_subclass(cls, *layout, dtype=held.dtype, device=device)
        self.held = held
        return self

    def __repr__(self):
        return f"Sim({self.held}, {self.device})"

    def __deepcopy__(self, memo):
        return self.clone()

    def tolist(self):
        return self.cpu().tolist()

    def data_ptr(self):
        return self.held.data_ptr()

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        return _run(func, *args, **(kwargs or {}))


def install():
    _setup_privateuseone_for_python_backend("sim", _device_module())
    fallback, operators = torch.library.Library("_", "IMPL"), torch.library.Library("aten", "IMPL")
    fallback.fallback(_run, "PrivateUse1")
    for op in (*_FACTORIES, *_RANGES, *_COPIES):
        operators.impl(op, lambda *args, op=op, **kwargs: _run(op, *args, **kwargs), "PrivateUse1")
    _libraries.extend([fallback, operators])
    torch.Generator = _GeneratorType("Generator", (), {})
    stream = types.SimpleNamespace(synchronize=lambda: waits.update(["read"]))
    torch.accelerator.current_stream = lambda device=None: stream
    torch.accelerator.empty_cache = lambda: None
    torch.__future__.set_swap_module_params_on_conversion(True)


def _run(func, *args, **kwargs):
    tensors = [each for each in tree_leaves((args, kwargs)) if isinstance(each, torch.Tensor)]
    if func in _COPIES:
        device = _indexed(kwargs.get("device") or args[0].device)
        args = _copying(func, list(args), kwargs, device)
    else:
        device = next((each.device for each in tensors if isinstance(each, Sim)), CPU)
        _check_devices(func, args, tensors, device)
        device = _indexed(kwargs.get("device") or device)
    if kwargs.get("device") is not None and device.type != "meta":
        kwargs["device"] = CPU
    if torch.Tag.nondeterministic_seeded not in func.tags or "attention" in str(func):
        return _call(func, args, kwargs, tensors, device)
    if (given := kwargs.get("generator")) is not None:
        if given._cdata not in _device_generators:
            raise RuntimeError(f"{func}: expected a 'sim' generator, found 'cpu'")
        return _call(func, args, kwargs, tensors, device)
    with torch.random.fork_rng([]):  # draw from the device's own stream
        torch.set_rng_state(_default_generators[device.index].get_state())
        result = _call(func, args, kwargs, tensors, device)
        _default_generators[device.index].set_state(torch.get_rng_state())
    return result


def _copying(func, args, kwargs, device):
    """Count the copy's wait, and return the arguments that it sees."""
    place = int(func is aten.copy_.default)
    source = args[place].device
    if device == CPU != source:
        waits["read"] += 1
    elif source == CPU != device:
        if not (kwargs.get("non_blocking") or args[2:] == [True]):
            waits["upload"] += 1
        elif rules.loses_uploads:
            args[place] = torch.zeros_like(args[place])
    return args


def _check_devices(func, args, tensors, device):
    """Scalars and indices may stay on the host."""
    indices = [each for each in args[1] if each is not None] if func in _INDEXING and isinstance(args[0], Sim) else []
    for tensor in tensors:
        may_stay = tensor.dim() == 0 or any(tensor is index for index in indices)
        if tensor.device != device and not (tensor.device == CPU and may_stay):
            raise RuntimeError(f"{func}: expected all tensors on one device, found {device} and {tensor.device}")
    waits["upload"] += sum(index.device == CPU for index in indices)
    masks = any(index.dtype == torch.bool for index in indices)
    waits["read"] += masks if func in _INDEXING else bool(_READING_TAGS & set(func.tags))


def _call(func, args, kwargs, tensors, device):
    result = func(*tree_map(_bare, args), **tree_map(_bare, kwargs))
    for tensor in tensors if func._schema.is_mutable else ():
        if _bare(tensor) is result:
            if isinstance(tensor, Sim) and tensor.shape != result.shape:  # resize_, squeeze_, out=
                with torch._C._DisableTorchDispatch():
                    tensor.data = Sim(result, tensor.device)
            return tensor
    if func is aten._to_copy.default and result is _bare(args[0]):
        result = result.clone()
    if device.type != "sim":
        return result
    return tree_map(lambda each: Sim(each, device) if isinstance(each, torch.Tensor) else each, result)


def _bare(value):
    return value.held if isinstance(value, Sim) else value


def _indexed(device):
    device = torch.device(device)
    return torch.device("sim", device.index or 0) if device.type == "sim" else device


def _device_module():
    """Return what becomes `torch.sim`."""
    return types.SimpleNamespace(
        is_available=lambda: True,
        is_initialized=lambda: True,
        _is_in_bad_fork=lambda: False,
        current_device=lambda: 0,
        device_count=lambda: len(_default_generators),
        manual_seed_all=lambda seed: [each.manual_seed(seed + 1) for each in _default_generators],
        get_rng_state=lambda device="sim": _default_generators[_indexed(device).index].get_state(),
        get_amp_supported_dtype=lambda: [torch.float16, torch.bfloat16],
    )


class _GeneratorType(type):
    def __instancecheck__(cls, value):
        return isinstance(value, _Generator)

    def __call__(cls, device="cpu"):
        generator = _Generator()
        if torch.device(device).type == "sim":
            _device_generators[generator._cdata] = generator
        return generator
