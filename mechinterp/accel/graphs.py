"""CUDA graphs: record a decode step once for each shape, then replay it without Python."""

from collections.abc import Callable, Hashable, Iterable
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn

from mechinterp.accel.agreement import agrees
from mechinterp.accel.overrides import is_altered

_LENGTH_STEP = 256


def row_bucket(rows: int) -> int:
    """The next of 1, 2, 3, 4, 6, 8, 12, 16, 24 and so on, so that few shapes need a graph."""
    power = 1 << (rows - 1).bit_length()
    return 3 * power // 4 if rows <= 3 * power // 4 else power


def length_bucket(length: int) -> int:
    return -(-length // _LENGTH_STEP) * _LENGTH_STEP


@cache
def _stream(device: torch.device) -> torch.cuda.Stream:
    """One for all graphs: they can share a pool only on one stream, and each stream costs a workspace."""
    return torch.cuda.Stream(device)


class CudaRecorder:
    """Its graphs share one pool of memory, so each output lasts only until the next replay."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._pool: Any = None

    def record(self, step: Callable[[], Tensor]) -> Callable[[], Tensor]:
        """`step` must read and write the same tensors every time, and be harmless to repeat."""
        stream, graph = _stream(self._device), torch.cuda.CUDAGraph()
        stream.wait_stream(torch.cuda.current_stream(self._device))
        with torch.cuda.device(self._device), torch.cuda.stream(stream):
            # A rehearsal sets up workspaces, and fails on a wait for the GPU, which would wreck a recording.
            strictness = torch.cuda.get_sync_debug_mode()
            torch.cuda.set_sync_debug_mode("error")
            try:
                step()
            finally:
                torch.cuda.set_sync_debug_mode(strictness)
                stream.synchronize()
            with torch.cuda.graph(graph, pool=self._pool, stream=stream, capture_error_mode="thread_local"):
                output = step()
        self._pool = graph.pool()

        def replay() -> Tensor:
            graph.replay()
            return output

        return replay


def recorder_for(device: torch.device) -> CudaRecorder | None:
    return CudaRecorder(device) if device.type == "cuda" else None


def recorder_of(parts: Iterable[nn.Module], device: torch.device) -> CudaRecorder | None:
    """None if a replay would pass by a hook, such as one that a family has put on its own modules."""
    return None if is_altered(x for part in parts for x in part.modules()) else recorder_for(device)


class RowGraphs:
    """Functions of tensors that have a row an item, recorded for each bucket of rows.

    A bucket whose first replay differs from a plain run is run plainly.
    """

    def __init__(self, recorder: CudaRecorder) -> None:
        self._recorder = recorder
        self._buckets: dict[tuple[Hashable, int], tuple[list[Tensor], Callable[[], Tensor]]] = {}

    def _recorded(self, step: Callable[[], Tensor]) -> Callable[[], Tensor]:
        recorded = cache(partial(self._recorder.record, step))  # in the trial, since recording may fail too
        exact = agrees(step, "CUDA graphs for the later codebooks", lambda: recorded()(), step, tolerance=0)
        return recorded() if exact else step

    def run(self, name: Hashable, work: Callable[..., Tensor], *tensors: Tensor) -> Tensor:
        """Work of one `name` must be the same every time. The result lasts until the next call."""
        live = len(tensors[0])
        if (key := (name, row_bucket(live))) not in self._buckets:
            spread = torch.arange(key[1], device=tensors[0].device) % live
            held = [tensor[spread] for tensor in tensors]
            self._buckets[key] = held, self._recorded(partial(work, *held))
        held, replay = self._buckets[key]
        for buffer, tensor in zip(held, tensors, strict=True):
            buffer[:live] = tensor
        return replay()[:live]
