"""Microseconds for one row through a 14336x4096 layer, in bfloat16 and on each back end that `self` might use."""

import copy
from collections.abc import Callable
from functools import partial

import torch
from timing import DEVICE, HEADING, ON_GPU, interleaved
from torch import Tensor, nn

from spec_plugins.kernels import quantized
from spec_plugins.runner.static.graphs import Recorder

OUTER, INNER, LAYERS = (14336, 4096, 16) if ON_GPU else (64, 64, 2)  # together, far more than a GPU's cache holds


def ours(backend: quantized.Backend, bits: int, layer: nn.Linear) -> nn.Module:
    return quantized.builder(backend, bits, DEVICE)(layer.weight, None, bits)


def torchao(bits: int, layer: nn.Linear) -> nn.Module:
    from torchao import quantization as ao

    tiled = {"group_size": 32, "int4_packing_format": "tile_packed_to_4d"}
    holder = nn.Sequential(copy.deepcopy(layer))
    ao.quantize_(holder, ao.Int8WeightOnlyConfig() if bits == 8 else ao.Int4WeightOnlyConfig(**tiled))
    return holder[0]


def through(layers: list[nn.Module], x: Tensor) -> tuple[Tensor]:
    return ([layer(x) for layer in layers][-1],)


@torch.no_grad()
def main() -> None:
    print(HEADING)
    floats = [nn.Linear(INNER, OUTER, False, DEVICE, torch.bfloat16) for _ in range(LAYERS)]
    x = torch.randn((1, 1, INNER), dtype=torch.bfloat16, device=DEVICE)
    builders: dict[str, Callable[[nn.Linear], nn.Module]] = {"bfloat16": lambda layer: layer}
    for bits in (8, 4):
        builders |= {f"{name}, {bits} bits": partial(ours, name, bits) for name in ("torch", "bitsandbytes")}
        builders[f"torchao, {bits} bits"] = partial(torchao, bits)
    methods = {}
    for name, build in builders.items():
        try:
            layers = list(map(build, floats))
            run, label = partial(through, layers, x), f"{name} ({type(layers[0]).__name__})"
            graphed = ON_GPU and name != "bitsandbytes, 8 bits"  # LLM.int8 waits for the host
            replay = Recorder(DEVICE).capture(run) if graphed else run
            methods[label] = lambda replay=replay, alive=layers: [replay() for _ in range(20)]
        except Exception as error:  # a back end that is missing is a result too
            print(f"{name}: {type(error).__name__}: {error}")
    for label, spent in interleaved(methods).items():
        print(f"{label:48} {spent / 20 / LAYERS * 1e6:8.1f}")


if __name__ == "__main__":
    main()
