"""Choose a scale for each input of a linear layer, by which its weights are divided before they are rounded.

A rounding error counts in proportion to the input that it meets, and a few inputs are far larger than the rest. Scales
that even out the two sides make up for the accuracy that rounding the inputs costs (AWQ, arXiv 2306.00978, and
SmoothQuant, arXiv 2211.10438). The large inputs are the same on any text, so a few arbitrary tokens find them.
"""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn

from spec_plugins.hf.traits import ModelTraits
from spec_plugins.kernels import formats
from spec_plugins.kernels.routing import routed

_TOKENS = 32
_FLOOR = 0.3  # of the mean size: so few tokens say little of the small inputs
_CEILING = 30.0  # of that size: past it, float32 would lose the other inputs of a group in its sums
_SAVED = {8: 3e-3, 4: 2e-2}  # by bits: a rounding error above that of 16-bit storage, and below any first rounding's
_POWERS = {8: (0.5, 0.15), 4: (0.0, 0.35)}  # by bits: the exponents of a column's size, and of its input's size


@torch.no_grad()
def input_sizes(twin: Any, layers: Mapping[nn.Module, nn.Module]) -> dict[nn.Module, Tensor]:
    """Run `twin`, a throwaway copy of a model, and return the root mean square of each input of its `layers`.

    `layers` maps the model's layers to the twin's. The result is empty for a model that needs more than token ids.
    """
    sizes: dict[nn.Module, Tensor] = {}
    for original, layer in layers.items():

        def note(_: nn.Module, arguments: tuple[Tensor, ...], key: nn.Module = original) -> None:
            sizes[key] = arguments[0].flatten(0, -2).float().square().mean(0).sqrt()

        layer.register_forward_pre_hook(note)
    traits = ModelTraits(twin)
    generator = torch.Generator().manual_seed(0)
    # Ids come in order of frequency in most vocabularies, after the special tokens and the bytes.
    ids = torch.randint(
        traits.config.vocab_size // 128,
        traits.config.vocab_size // 8 + 1,
        (1, _TOKENS),
        generator=generator,
        device="cpu",
    )
    with suppress(Exception), torch.autocast("cpu", enabled=False), routed(traits, "auto")():
        twin(input_ids=ids, use_cache=False)
        return {layer: size for layer, size in sizes.items() if size.isfinite().all() and size.any()}
    return {}


def is_rounded_already(weight: Tensor, bits: int) -> bool:
    """Whether `weight` was saved from a layer with no input scales. With them, it would be rounded a second time."""
    sample = weight.detach()[:8].float()
    fmt = f"int{bits}"
    return bool(
        (formats.dequantize(*formats.quantize(sample, fmt), fmt) - sample).norm() < _SAVED[bits] * sample.norm()
    )


def importance(sizes: Tensor) -> Tensor:
    """Return float32 [K]: how much the squared rounding error of each column counts, for inputs of these `sizes`."""
    return (sizes / sizes.mean()).clamp(_FLOOR, _CEILING).square()


def input_scales(weight: Tensor, sizes: Tensor, bits: int) -> Tensor:
    """Return float32 [K] for a `weight` [N, K] whose inputs have these `sizes`."""
    of_columns, of_inputs = _POWERS[bits]
    scales = sizes.clamp_min(_FLOOR * sizes.mean()) ** -of_inputs
    if of_columns:
        columns = weight.detach()[:: max(1, len(weight) // 512)].float().square().mean(0).sqrt()
        scales *= columns.clamp_min(1e-3 * columns.mean() + 1e-20) ** of_columns
    return scales / scales.mean()
