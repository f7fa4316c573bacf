"""Writing captures to a states file. On a GPU, one take is copied and written while the next is computed."""

from collections import deque
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor

import torch
from torch import Tensor

from mechinterp.engine.teacher import Capture
from mechinterp.store.states import StatesWriter

# Takes that may wait to be written. On a CPU there is nothing to overlap with, and memory to save.
IN_FLIGHT = {"cpu": 0, "cuda": 2}


def _on_host(values: Tensor) -> Tensor:
    """The copy is only queued: `_write` waits for it."""
    if not values.is_cuda:
        return values
    return torch.empty(values.shape, dtype=values.dtype, pin_memory=True).copy_(values, non_blocking=True)


def _write(writer: StatesWriter, capture: Capture, copied: torch.cuda.Event | None) -> None:
    if copied:
        copied.synchronize()
    hidden = capture.hidden.view(torch.uint16) if capture.hidden.dtype == torch.bfloat16 else capture.hidden
    final = None if capture.final is None else capture.final.float().numpy()
    writer.add(capture.take, capture.text_spans, hidden.numpy(), capture.attention.numpy(), final)


def write_captures(
    writer: StatesWriter, captures: Iterable[Capture], on_finish: Callable[[int], None]
) -> None:
    writing: deque[Future] = deque()

    def finish(until: int) -> None:
        while len(writing) > until:
            writing.popleft().result()
            on_finish(1)

    with ThreadPoolExecutor(1) as disk:
        for capture in captures:
            device, final = capture.hidden.device, None if capture.final is None else _on_host(capture.final)
            held = Capture(
                capture.take, capture.text_spans, _on_host(capture.hidden), _on_host(capture.attention), final
            )
            copied = torch.cuda.current_stream(device).record_event() if device.type == "cuda" else None
            writing.append(disk.submit(_write, writer, held, copied))
            del capture, held, final  # or one more take's states would stay in memory
            finish(until=IN_FLIGHT[device.type])
        finish(until=0)
