"""CUDA graphs: record a decode step once for each shape, then replay it without Python."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

_LENGTH_STEP = 256


def row_bucket(rows: int) -> int:
    """The next of 1, 2, 3, 4, 6, 8, 12, 16, 24 and so on, so that few shapes need a graph."""
    power = 1 << (rows - 1).bit_length()
    return 3 * power // 4 if rows <= 3 * power // 4 else power


def length_bucket(length: int) -> int:
    return -(-length // _LENGTH_STEP) * _LENGTH_STEP


class CudaRecorder:
    """Its graphs share one pool of memory, so each output lasts only until the next replay."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._pool: Any = None

    def record(self, step: Callable[[], Tensor]) -> Callable[[], Tensor]:
        """`step` must read and write the same tensors every time, and be harmless to repeat."""
        with torch.cuda.device(self._device):
            stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
            stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(stream):
                step()  # libraries set up their workspaces on first use, which cannot be recorded
            torch.cuda.current_stream().wait_stream(stream)
            with torch.cuda.graph(graph, pool=self._pool, stream=stream, capture_error_mode="thread_local"):
                output = step()
        self._pool = graph.pool()

        def replay() -> Tensor:
            graph.replay()
            return output

        return replay


def recorder_for(device: torch.device) -> CudaRecorder | None:
    return CudaRecorder(device) if device.type == "cuda" else None
