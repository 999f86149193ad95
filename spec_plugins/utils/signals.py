"""Let work that is interrupted come to a clean stop."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def deferred_interrupt(terminate: bool) -> Iterator[threading.Event]:
    """Yield an event that the first Ctrl-C sets, or with `terminate` the first SIGTERM. A second one acts at once."""
    event = threading.Event()
    is_main = threading.current_thread() is threading.main_thread()

    def restore() -> None:
        for number, handler in previous.items():
            signal.signal(number, handler)

    def note(*_: object) -> None:
        event.set()
        restore()

    numbers = [signal.SIGINT, signal.SIGTERM] if terminate else [signal.SIGINT]
    previous = {number: signal.signal(number, note) for number in numbers if is_main}
    try:
        yield event
    finally:
        restore()
