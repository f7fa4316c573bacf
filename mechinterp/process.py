"""Settings for a process that is ours alone: a command, or a cluster's worker."""

import atexit
import gc


def collect_garbage_less() -> None:
    """torch and transformers make a million lasting objects. Searching them for cycles takes seconds."""
    gc.set_threshold(50_000)
    atexit.register(gc.freeze)
