"""The decode loop: batched and cached. Finished rows leave, and waiting ones take their places."""

import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from jaxtyping import Int
from torch import Tensor

from mechinterp.backbones.protocol import Backbone, Prompt
from mechinterp.compute.device import steady_attention
from mechinterp.compute.fused_blocks import FastSteps
from mechinterp.engine import batching
from mechinterp.engine.cache import compacting_order
from mechinterp.engine.contexts import frame_graphs, new_context
from mechinterp.engine.hooks import Edit, Hooks, Intervention
from mechinterp.engine.sampler import Sampler
from mechinterp.engine.slots import SlotContext
from mechinterp.errors import out_of_memory
from mechinterp.sampling import Sampling, noise_key
from mechinterp.take import Take

_MAX_ROWS = {"cpu": 64, "cuda": 256}
# Repacking weights for oneDNN costs about as much as it saves over this many steps.
_STEPS_WORTH_PACKING = 16
# Finished takes are handed over once there are this many, or after this long.
_HAND_OVER_TAKES, _HAND_OVER_S = 64, 60


@dataclass(frozen=True)
class Request:
    id: str
    text: str
    seed: int
    max_frames: int
    forced: Int[np.ndarray, "frame *codebook"] | None = None  # opening frames to use, whatever is drawn


@dataclass
class _Row:
    place: int  # among the requests
    request: Request
    prompt: Prompt
    budget: float
    frames: list[list[int]] = field(default_factory=list)
    step: int = 0
    done: bool = False


class _Batch:
    def __init__(
        self,
        model: Backbone,
        sampling: Sampling,
        hooks: Hooks,
        plain: bool,
        first: dict[int, Request],
        longest: int,
    ) -> None:
        self._model, self._hooks, self.size, self.longest = model, hooks, len(first), longest
        self._context = new_context(
            model, plain, model.prompt(next(iter(first.values())).text).embeds, longest
        )
        self._sampler = Sampler(sampling, model.device, model.early_stop_ids, frame_graphs(model, plain))
        self._inputs: list[Tensor] = []
        self.rows: list[_Row] = []
        self.admit(first)

    def admit(self, requests: dict[int, Request]) -> None:
        # Sorted, so that texts that open alike are neighbours.
        prompts = {text: self._model.prompt(text) for text in sorted({r.text for r in requests.values()})}
        rows = [
            _Row(
                place,
                r,
                prompts[r.text],
                min(r.max_frames, batching.frames_of_room(self._model, prompts[r.text])),
            )
            for place, r in requests.items()
        ]
        texts = list(prompts)
        self._context.add(
            [p.embeds for p in prompts.values()], [texts.index(row.request.text) for row in rows]
        )
        self._sampler.add(
            [noise_key(r.text, r.seed) for r in requests.values()], [row.prompt for row in rows]
        )
        self._inputs.append(torch.stack([row.prompt.embeds[-1:] for row in rows]))
        self.rows += rows

    def places_for(self, prompt_length: int) -> int:
        """How many rows should join now. They are admitted in groups, since reading prompts takes a pass."""
        free = self.size - len(self.rows)
        if 4 * free < self.size or not self._model.refills or not isinstance(self._context, SlotContext):
            return 0
        # New rows attend over the longest row's length. That must cost less than a batch of their own.
        padding = free * (max(self._context.lengths) - prompt_length)
        return free if padding < batching.positions_worth_a_step(self._model) else 0

    def step(self, keep_shape: bool) -> dict[int, Take]:
        """One frame for every row. Returns the takes that end with it."""
        model, rows, finished = self._model, self.rows, {}
        places, steps = [row.place for row in rows], [row.step for row in rows]
        hidden = self._context.step(torch.cat(self._inputs), self._hooks, places, steps)
        frame, stop = model.next_frame(hidden, self._sampler, [row.prompt for row in rows])
        for i, row in enumerate(rows):
            if (forced := row.request.forced) is not None and row.step < len(forced):
                frame[i], stop[i] = torch.tensor(forced[row.step]), False
        self._sampler.remember(frame[:, 0])

        flags = torch.stack([stop.to(frame), self._sampler.broken], 1)
        for i, (*codes, stopped, broken) in enumerate(torch.cat([frame, flags], 1).tolist()):
            if (row := rows[i]).done:
                continue
            if not stopped:
                row.frames.append(codes)
            if broken:
                row.frames.clear()
                self._context.forget_not_finite()
            if stopped or broken or len(row.frames) == row.budget:
                row.done = True
                finished[row.place] = self._take(row, bool(stopped or broken), int(self._sampler.redraws[i]))
                finished[row.place].not_finite = bool(broken)
        if all(row.done for row in rows):
            self.rows = []
            return finished
        if finished and not keep_shape:
            order = compacting_order([not row.done for row in rows])
            self.rows, kept = [rows[i] for i in order], torch.tensor(order, device=model.device)
            self._context.keep(kept)
            self._sampler.keep(kept)
            frame = frame[kept]
        self._inputs = [self._embedded(frame[:, None])]
        return finished

    def _embedded(self, frames: Int[Tensor, "item 1 codebook"]) -> Tensor:
        """The next inputs. Rows that joined together are at the same frame, and are embedded together."""
        cohorts = defaultdict(list)
        for i, row in enumerate(self.rows):
            cohorts[row.step].append(i)
            row.step += 1
        parts = [
            self._model.embed(
                frames if len(cohorts) == 1 else frames[cohort], step, [self.rows[i].prompt for i in cohort]
            )
            for step, cohort in cohorts.items()
        ]
        return (
            parts[0] if len(parts) == 1 else torch.cat(parts)[np.argsort(np.concatenate([*cohorts.values()]))]
        )

    def _take(self, row: _Row, stopped: bool, redraws: int) -> Take:
        codes = (
            torch.tensor(row.frames, dtype=torch.long).reshape(-1, len(self._model.codebook_sizes)).squeeze(1)
        )
        request = row.request
        return Take(request.id, request.text, codes.numpy(), request.seed, not stopped, redraws=redraws)


class _Queue:
    """The requests that wait, longest prompt first, and the batch that is running."""

    def __init__(
        self,
        model: Backbone,
        requests: Sequence[Request],
        sampling: Sampling,
        hooks: Hooks,
        plain: bool,
        max_rows: int,
    ) -> None:
        self._model, self._requests, self._sampling, self._hooks = model, requests, sampling, hooks
        self._plain, self._max_rows = plain, max_rows
        texts = dict.fromkeys(request.text for request in requests)
        lengths = {text: len(batching.checked_prompt(model, text)) for text in texts}
        self._prompts = [lengths[request.text] for request in requests]
        self._ends = [
            min(n + r.max_frames, model.max_positions or 2**62)
            for n, r in zip(self._prompts, requests, strict=True)
        ]
        self._bytes = [
            batching.decoding_bytes(model, n, end - n)
            for n, end in zip(self._prompts, self._ends, strict=True)
        ]
        self._order = sorted(range(len(requests)), key=lambda i: (-self._prompts[i], requests[i].text))
        self._waiting = deque(self._order)
        self._batch: _Batch | None = None
        self._size = 0  # of the latest batch
        self.unfinished = set(self._order)

    def _next(self, count: int) -> dict[int, Request]:
        return {(place := self._waiting.popleft()): self._requests[place] for _ in range(count)}

    def step(self, keep_shape: bool) -> dict[int, Take]:
        waiting = self._waiting
        if not (self._batch and self._batch.rows):
            self._batch = None  # so that its memory counts as free
            places = next(batching.batches(self._model, waiting, self._bytes, self._max_rows))
            self._size, longest = len(places), max(self._ends[place] for place in places)
            self._batch = _Batch(
                self._model, self._sampling, self._hooks, self._plain, self._next(self._size), longest
            )
        elif waiting and not keep_shape:
            count = min(self._batch.places_for(self._prompts[waiting[0]]), len(waiting))
            if count and all(self._ends[waiting[i]] <= self._batch.longest for i in range(count)):
                self._batch.admit(self._next(count))
        finished = self._batch.step(keep_shape)
        self.unfinished.difference_update(finished)
        return finished

    def shrink(self) -> bool:
        """Start the running rows again, with the same noise, in batches of half the size."""
        self._batch, self._max_rows = None, self._size // 2
        self._waiting = deque(place for place in self._order if place in self.unfinished)
        return self._max_rows > 0


def generate_batches(
    model: Backbone,
    requests: Sequence[Request],
    sampling: Sampling,
    edits: Sequence[Intervention] = (),
    batch_size: int | None = None,
    on_finish: Callable[[int], None] = lambda count: None,
    keep_shape: bool = False,
    plain: bool = False,
) -> Iterator[dict[int, Take]]:
    """Groups of finished takes, by their place in `requests`. Every text is checked first.

    With `keep_shape`, finished rows stay in the batch. It is meant for requests of one text.
    `plain` keeps to transformers' own blocks and cache, as an nnsight intervention always does.
    """
    max_rows = batch_size or _MAX_ROWS[model.device.type]
    hooks = Hooks(model, edits)
    plain = plain or hooks.detours
    queue = _Queue(model, requests, sampling, hooks, plain, max_rows)
    if not requests:
        return
    pack = max(request.max_frames for request in requests) >= _STEPS_WORTH_PACKING
    steps = FastSteps(model.stepping_parts, pack, fuse=not plain)
    while queue.unfinished:
        takes: dict[int, Take] = {}
        due = time.monotonic() + _HAND_OVER_S
        failure: BaseException | None = None
        try:
            with torch.inference_mode(), steady_attention(), steps.active():
                while queue.unfinished and len(takes) < min(max_rows, _HAND_OVER_TAKES):
                    if finished := queue.step(keep_shape):
                        takes |= finished
                        on_finish(len(finished))
                    if takes and time.monotonic() > due:
                        break
        except torch.OutOfMemoryError:
            if keep_shape or not queue.shrink():
                failure = out_of_memory(model.name)
        except (Exception, KeyboardInterrupt) as error:  # what is finished is handed over first
            failure = error
        for i, take in takes.items():
            own = (edit for edit in edits if not isinstance(edit, Edit) or edit.take in (None, i))
            take.edit_cut_short = any(len(take.frames) < edit.frames.stop for edit in own)
        if takes:
            yield takes
        if failure:
            raise failure
