"""The random numbers that plain decoding would use, for a verifier that shares them with the drafter.

For each new token, `torch.multinomial` draws Exp(1) noise of shape [batch, vocab] and takes `argmax(probs / noise)`.
The same noise is drawn here, from the same generator, and only once a request reaches that token. A drafter gets a
forecast from a copy of the generator. The generator itself is never set back, since other threads may be using it.
A generator of the request's own has no other user, so its noise may be drawn ahead.
"""

from typing import Any

import torch
from torch import Tensor

from spec_plugins.utils.generators import CAPTURING


class Noise:
    """Serves the requests that plain decoding would sample together. An `index` counts new tokens."""

    def __init__(self, batch_size: int, device: torch.device, generator: torch.Generator | None = None) -> None:
        self._batch_size = batch_size
        self._device = device
        self._generator = generator
        self._drawn: dict[int, Tensor] = {}
        self._next = 0  # the first index that is not drawn yet
        self._forecast: list[Tensor] = []  # the expected noise from `_next` on
        self._copy = torch.Generator(device)

    def drawn(self, index: int, vocab_size: int) -> Tensor:
        """Return the noise [batch, vocab]."""
        while self._next <= index:
            self._drawn[self._next] = noise = self._draw(vocab_size, self._generator)
            self._next += 1
            if self._forecast and not torch.equal(self._forecast.pop(0)[0, :4], noise[0, :4]):
                self._forecast.clear()  # someone else has used the generator
        return self._drawn[index]

    def expected(self, index: int, vocab_size: int) -> Tensor:
        """Return what `drawn` will return, if nothing else uses the generator until then."""
        if index < self._next or self._generator is not None:
            return self.drawn(index, vocab_size)
        if not self._forecast:
            with CAPTURING:
                self._copy.set_state(_default_state(self._device))
        while len(self._forecast) <= index - self._next:
            self._forecast.append(self._draw(vocab_size, self._copy))
        return self._forecast[index - self._next]

    def forget(self, index: int) -> None:
        self._drawn.pop(index, None)

    def _draw(self, vocab_size: int, generator: torch.Generator | None) -> Tensor:
        noise = torch.empty((self._batch_size, vocab_size), dtype=torch.float32, device=self._device)
        with CAPTURING:
            noise.exponential_(generator=generator)
        # MPS can draw exactly 0, and a barred token's 0 / 0 would then win the argmax.
        return noise.clamp_min_(torch.finfo(noise.dtype).tiny)


def _default_state(device: torch.device) -> Tensor:
    backend: Any = None if device.type == "cpu" else torch.get_device_module(device)
    return backend.get_rng_state(device) if backend else torch.get_rng_state()
