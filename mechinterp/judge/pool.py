"""Judging many clips. On a CPU, several at once on a few cores each beat one on all of them."""

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

import torch

from mechinterp.compute.linear import fast_linear
from mechinterp.judge.ctc import CtcRecogniser
from mechinterp.judge.hearing import Judge

_MAX_CLIPS_AT_ONCE = 4


@contextmanager
def clip_mapper(judge: Judge) -> Iterator[Callable[[Callable, Iterable], Iterator[Any]]]:
    """Yields a `map` for work that calls `judge`. Results come in order."""
    if not isinstance(judge, CtcRecogniser) or judge.device.type != "cpu":
        yield map
        return
    threads = torch.get_num_threads()
    workers = min(threads, _MAX_CLIPS_AT_ONCE)
    pool = ThreadPoolExecutor(workers, initializer=torch.set_num_threads, initargs=(threads // workers,))
    # Entered here, once, so that no worker takes the fast layers away from another.
    with fast_linear(judge.model, pack=True):
        try:
            yield pool.map
        finally:
            pool.shutdown(cancel_futures=True)
            torch.set_num_threads(threads)
