"""Keep Ctrl-C and termination signals from being lost inside a native library."""

import signal
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

_interrupt_event = threading.Event()


@contextmanager
def propagate_interrupts() -> Iterator[None]:
    """Raise KeyboardInterrupt from the block if a signal raised one inside it.

    CasADi polls for signals while it solves, and turns the KeyboardInterrupt into a SystemError
    or into the RuntimeError of a failed solve. This applies to each signal that has Python's
    Ctrl-C handler, in the main thread.
    """
    with ExitStack() as handlers:
        if threading.current_thread() is threading.main_thread():
            for number in signal.valid_signals():
                if signal.getsignal(number) is signal.default_int_handler:
                    handlers.callback(_interrupt_event.clear)
                    handlers.callback(signal.signal, number, signal.default_int_handler)
                    signal.signal(number, _record_interrupt)
        try:
            yield
        except Exception:
            raise_if_interrupted()
            raise
        raise_if_interrupted()


def raise_if_interrupted() -> None:
    """Raise the KeyboardInterrupt again, in case a handler of solver errors discarded it."""
    if _interrupt_event.is_set():
        raise KeyboardInterrupt from None


def _record_interrupt(*_: object) -> None:
    _interrupt_event.set()
    raise KeyboardInterrupt
