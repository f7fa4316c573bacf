"""Settings for a process that is ours alone: a command, or a cluster's worker."""

import _thread
import atexit
import gc
import sys
from threading import Timer
from typing import Any


def collect_garbage_less() -> None:
    """torch and transformers make a million lasting objects. Searching them for cycles takes seconds."""
    gc.set_threshold(50_000)
    atexit.register(gc.freeze)


def keep_interrupts() -> None:
    """Python prints and drops a Ctrl-C that lands in a finaliser, of which h5py runs many. Send it again."""

    def handle(unraisable: Any) -> None:
        if unraisable.exc_type is KeyboardInterrupt:
            Timer(0.05, _thread.interrupt_main).start()
        else:
            sys.__unraisablehook__(unraisable)

    sys.unraisablehook = handle
