"""Deferred handling of SIGINT, so that Ctrl-C stops a fit only where it has a result to return."""

import contextlib
import contextvars
import dataclasses
import signal
import threading
from collections.abc import Iterator
from types import FrameType

import numpy as np
from jaxtyping import Array

from .hosts import all_gather


@dataclasses.dataclass
class Interrupt:
    """Whether the user has asked to stop."""

    is_requested: bool = False
    is_handled: bool = False

    def poll(self, result: Array) -> bool:
        """Return whether any host that holds `result` was interrupted. If so, the caller must report it."""
        self.is_handled = bool(all_gather(np.array(self.is_requested), result).any())
        self.is_requested |= self.is_handled
        return self.is_handled

    def handle_signal(self, signal_number: int, frame: FrameType | None) -> None:
        if self.is_requested:
            raise KeyboardInterrupt
        self.is_requested = True


_active_interrupt: contextvars.ContextVar[Interrupt | None] = contextvars.ContextVar("interrupt", default=None)


@contextlib.contextmanager
def defer_interrupts() -> Iterator[Interrupt]:
    """Record the first SIGINT in the yielded `Interrupt`, which nested contexts share. The second one raises.

    An interrupt that was never polled, as during tracing, is raised on exit. A handler that the application
    installed is not replaced.
    """
    if (interrupt := _active_interrupt.get()) is not None:
        yield interrupt
        return
    interrupt = Interrupt()
    with contextlib.ExitStack() as stack:
        stack.callback(_active_interrupt.reset, _active_interrupt.set(interrupt))
        is_main_thread = threading.current_thread() is threading.main_thread()
        if is_main_thread and signal.getsignal(signal.SIGINT) is signal.default_int_handler:
            stack.callback(signal.signal, signal.SIGINT, signal.signal(signal.SIGINT, interrupt.handle_signal))
        yield interrupt
    if interrupt.is_requested and not interrupt.is_handled:
        raise KeyboardInterrupt
