"""Judging many clips. On a CPU, several at once on a few cores each beat one on all of them.
On a GPU, the windows that several clips are waiting on share one pass."""

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from queue import SimpleQueue
from typing import Any

import numpy as np
import torch

from mechinterp.accel.linear import fast_linear
from mechinterp.judge.ctc import CtcRecogniser
from mechinterp.judge.records import Judge
from mechinterp.switch import fast_paths_are_on

_MAX_CLIPS_AT_ONCE, _MAX_BATCH = 4, 16
Mapper = Callable[[Callable, Iterable], Iterator[Any]]


@contextmanager
def _on_shares_of_the_cores(judge: CtcRecogniser) -> Iterator[Mapper]:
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


@contextmanager
def in_batches(judge: CtcRecogniser) -> Iterator[Mapper]:
    waiting: SimpleQueue[tuple[np.ndarray, Future]] = SimpleQueue()

    def run_waiting() -> None:
        if batch := [waiting.get() for _ in range(waiting.qsize())]:
            try:
                for (_, answer), posteriors in zip(
                    batch, judge.windows([audio for audio, _ in batch]), strict=True
                ):
                    answer.set_result(posteriors)
            except Exception as error:  # each clip's own thread raises it
                for _, answer in batch:
                    answer.set_exception(error)

    def window(audio: np.ndarray) -> np.ndarray:
        waiting.put((audio, answer := Future[np.ndarray]()))
        device.submit(run_waiting)
        return answer.result()

    with ThreadPoolExecutor(1) as device:
        clips, vars(judge)["window"] = ThreadPoolExecutor(_MAX_BATCH), window
        try:
            yield clips.map
        finally:
            clips.shutdown(cancel_futures=True)
            del vars(judge)["window"]


@contextmanager
def clip_mapper(judge: Judge) -> Iterator[Mapper]:
    """Yields a `map` for work that calls `judge`. Results come in order."""
    if not isinstance(judge, CtcRecogniser) or not fast_paths_are_on():
        yield map
        return
    with (_on_shares_of_the_cores if judge.device.type == "cpu" else in_batches)(judge) as each:
        yield each
