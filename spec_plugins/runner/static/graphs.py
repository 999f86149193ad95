"""Record a pass as a CUDA graph, and find out beforehand whether it can be."""

import gc
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from spec_plugins.errors import describe
from spec_plugins.hf.traits import ModelTraits
from spec_plugins.utils.generators import CAPTURING

Pass = Callable[..., tuple[Tensor, ...]]  # besides its inputs it reads only fixed tensors, and may run twice


class CaptureError(Exception):
    """Why a pass has no graph."""


class Captures:
    """One model's graphs on one workspace. They hold addresses, so they are valid for one `layout` of the model."""

    def __init__(self, layout: Hashable, device: torch.device) -> None:
        self.layout = layout
        self._recorder = Recorder(device)
        self._graphs: dict[Hashable, tuple[list[Tensor], Pass]] = {}  # each with the tensors that it reads

    def replay(self, key: Hashable, run: Pass, uncompiled: Pass, inputs: Sequence[Tensor]) -> tuple[Tensor, ...]:
        """Return `run(*inputs)` from a graph, which is captured at the first use of `key` with such inputs.

        After a `CaptureError`, all of the graphs and their memory are gone.
        """
        key = key, *((tensor.shape, tensor.dtype) for tensor in inputs)
        if key not in self._graphs:
            with _outside_inference_mode():
                fixed = [tensor.clone(memory_format=torch.contiguous_format) for tensor in inputs]
            if failure := self._capture(key, run, uncompiled, fixed):
                self._graphs.clear()
                self._recorder.free()
                raise CaptureError(failure)
        fixed, graph = self._graphs[key]
        for buffer, given in zip(fixed, inputs, strict=True):
            buffer.copy_(given)
        return graph()

    def _capture(self, key: Hashable, run: Pass, uncompiled: Pass, inputs: list[Tensor]) -> str | None:
        """Return why the capture failed, if it did. An exception's frames would hold tensors in the graph's pool."""
        uncompiled(*inputs)  # a first pass may set things up that later ones do not
        if operator := needs_the_host(partial(uncompiled, *inputs)):
            return f"its pass needs the host, in {operator}"
        try:
            self._graphs[key] = inputs, self._recorder.capture(partial(run, *inputs))
        except RuntimeError as error:
            return f"the capture failed ({describe(error)})"
        return None


def unsupported_reason(traits: ModelTraits) -> str | None:
    """Return why the model's passes are not to be captured, as far as that shows without running one."""
    model = traits.model
    if traits.is_sharded:
        return "it is sharded over processes"
    if len(traits.devices) > 1:
        return "it is spread over devices"
    if not Recorder.runs_on(model.device):
        return f"it runs on {model.device.type}, which has no CUDA graphs"
    if torch.is_autocast_enabled(model.device.type):
        return "autocast is on"
    if traits.has_forward_hooks:
        return "it has forward hooks, which a graph would not call"
    return None


def needs_the_host(run: Pass) -> str | None:
    """Run a pass, and name the first of its operators that waits for the host or makes the host wait."""
    with _outside_inference_mode(), _Watch() as watch:
        run()
    return watch.found


class _Watch(TorchDispatchMode):
    found: str | None = None

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if self.found is None and _crosses(func, args, result):
            self.found = str(func)
        return result


def _crosses(func: Any, args: Any, result: Any) -> bool:
    aten = torch.ops.aten
    if func in (aten.index.Tensor, aten.index_put_.default):
        return any(i is not None and (i.dtype == torch.bool or i.device != args[0].device) for i in args[1])
    if "grouped_mm" in str(func):  # expert routing, which reads its offsets on the host in all but one kernel
        return func.namespace != "aten" or result.dtype != torch.bfloat16
    if func is aten.lift_fresh.default:  # a tensor made from Python's numbers
        return not result.is_cpu
    if func in (aten._to_copy.default, aten.copy_.default):
        return any(isinstance(arg, Tensor) and arg.device != result.device for arg in args)
    return torch.Tag.data_dependent_output in func.tags or torch.Tag.dynamic_output_shape in func.tags


class Recorder:
    """Captures passes that never run at the same time, so that they can share their memory."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._pool = torch.cuda.graph_pool_handle()
        self._stream = torch.cuda.Stream(device)

    @staticmethod
    def runs_on(device: torch.device) -> bool:
        return device.type == "cuda"

    def capture(self, run: Pass) -> Pass:
        """Return a replay of `run`. It holds no reference to `run`, and so none to its model."""
        graph = torch.cuda.CUDAGraph()
        stream = self._stream
        with CAPTURING, torch.cuda.device(self._device), _outside_inference_mode():
            stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(stream):  # it also restores the stream when a capture fails
                run()  # what initialises itself at first use must do so outside the graph
                with self._guarded(), torch.cuda.graph(graph, self._pool, stream, capture_error_mode="thread_local"):
                    outputs = run()
            torch.cuda.current_stream().wait_stream(stream)

        def replay() -> tuple[Tensor, ...]:
            graph.replay()
            return tuple(output.clone() for output in outputs)  # the next replay writes over them

        return replay

    def free(self) -> None:
        """Return the pool's memory to the device, once no replay is left.

        Up to torch 2.13 a failed capture keeps its hold on the pool (pytorch 190348). Where it does not, a release
        would corrupt the count, so first look whether the allocator still keeps memory that nothing uses.
        """
        with CAPTURING, torch.cuda.device(self._device):
            gc.collect()
            torch.cuda.empty_cache()
            segments = (segment for segment in torch.cuda.memory_snapshot() if segment["segment_pool_id"] == self._pool)
            if any(segment["total_size"] and not segment["active_size"] for segment in segments):
                torch._C._cuda_releasePool(torch.cuda.current_device(), self._pool)
                torch.cuda.empty_cache()

    @contextmanager
    def _guarded(self) -> Iterator[None]:
        collects = gc.isenabled()
        gc.disable()  # freeing an old graph would spoil the capture
        torch._C._cuda_clearCublasWorkspaces()  # so that cuBLAS takes its scratch memory from the graph's own pool
        try:
            yield
        except BaseException:
            with suppress(RuntimeError):  # torch 2.11 takes the capture for still running (pytorch 180395)
                torch._C._cuda_endAllocateToPool(torch.cuda.current_device(), self._pool)
            # A failed capture leaves the random generator refusing to draw, until another capture ends.
            with torch.cuda.graph(torch.cuda.CUDAGraph(), None, torch.cuda.Stream(), capture_error_mode="thread_local"):
                torch.zeros(1, device=self._device)
            raise
        finally:
            torch._C._cuda_clearCublasWorkspaces()
            if collects:
                gc.enable()


@contextmanager
def _outside_inference_mode() -> Iterator[None]:
    """In inference mode, operators are not decomposed, and what a capture allocates could not be used outside it."""
    with torch.inference_mode(False), torch.no_grad():
        yield
