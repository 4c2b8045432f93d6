"""Deferring SIGINT and SIGTERM to the end of a step."""

import contextlib
import signal
import threading
from collections.abc import Iterator


@contextlib.contextmanager
def defer_signals() -> Iterator[list[int]]:
    """Yield a list that gets the first signal. A second one has its usual effect."""
    received: list[int] = []
    on_main_thread = threading.current_thread() is threading.main_thread()

    def record_signal(number: int, _: object) -> None:
        received.append(number)
        handlers.close()

    with contextlib.ExitStack() as handlers:
        for number in (signal.SIGINT, signal.SIGTERM) if on_main_thread else ():
            handlers.callback(
                signal.signal, number, signal.signal(number, record_signal) or signal.SIG_DFL
            )
        yield received
