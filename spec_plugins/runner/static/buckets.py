"""The few sizes that passes are padded to. Each new one costs a graph capture, or a plan from cuDNN's attention."""

from spec_plugins.config import MAX_DRAFT_TOKENS

WIDTHS = (1, 2, 3, 5, 9, 17, 33, 65, MAX_DRAFT_TOKENS + 1)  # a draft of 2^n tokens fills one with no padding


def width_for(query_len: int) -> int:
    """Return one of `WIDTHS`, or `query_len` itself if it is past them."""
    return next((width for width in WIDTHS if width >= query_len), query_len)


def rows_for(batch_size: int) -> int:
    """Return 1, 2, 4, 8, 16, 24, 32, 48, 64 and so on."""
    return _round_up(batch_size, smallest=1, doubles_to=16, steps=2)


def capacity_for(length: int) -> int:
    """Return 512, 1024, 1536, 2048, 3072, 4096 and so on."""
    return _round_up(length, smallest=512, doubles_to=1024, steps=2)


def prompt_length_for(length: int) -> int:
    """Return 256, 512, 1024, 1280, 1536 and so on. The steps are finer, since attention's cost is quadratic."""
    return _round_up(length, smallest=256, doubles_to=1024, steps=4)


def _round_up(size: int, smallest: int, doubles_to: int, steps: int) -> int:
    """Round up to a power of two. Past `doubles_to`, each doubling is divided into `steps` equal steps."""
    power = max(smallest, 1 << (size - 1).bit_length())
    step = power if power <= doubles_to else power // (2 * steps)
    return -(-size // step) * step
