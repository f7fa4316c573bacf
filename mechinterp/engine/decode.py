"""The decode loop: batched and cached. Finished rows leave, and waiting ones take their places."""

import time
from abc import ABC, abstractmethod
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from numbers import Integral

import numpy as np
import torch
from jaxtyping import Bool, Int
from torch import Tensor

from mechinterp.accel.fused_blocks import FastSteps
from mechinterp.backbones.protocol import Backbone, Prompt, autoregressive
from mechinterp.device import steady_attention
from mechinterp.engine import batching, stock
from mechinterp.engine.cache import compacting_order
from mechinterp.engine.contexts import frame_graphs, new_context
from mechinterp.engine.control import Controller
from mechinterp.engine.hooks import Edit, Hooks, Intervention
from mechinterp.engine.sampler import Sampler
from mechinterp.engine.slots import SlotContext
from mechinterp.errors import UserError, out_of_memory
from mechinterp.sampling import Sampling, noise_key
from mechinterp.switch import fast_paths_are_on
from mechinterp.take import Take

_MAX_ROWS = {"cpu": 64, "cuda": 256}
# Repacking weights for oneDNN costs about as much as it saves over this many steps.
_STEPS_WORTH_PACKING = 16
# Finished takes are handed over once there are this many, or after this long.
_HAND_OVER_TAKES, _HAND_OVER_S = 64, 60


@dataclass(frozen=True)
class Job:
    id: str
    text: str
    seed: int
    max_frames: int
    controller: Controller | None = None


@dataclass(frozen=True)
class _Way:
    """How one call holds its batches."""

    hooked: bool  # by the user
    stock: bool  # laid out as transformers' `generate` would
    plain: bool  # through transformers' own blocks and cache
    keep_shape: bool


@dataclass
class _Row:
    place: int  # among the requests
    request: Job
    prompt: Prompt
    budget: float
    frames: list[list[int]] = field(default_factory=list)
    step: int = 0
    done: bool = False


class _Batch(ABC):
    """Rows that draw their frames together. A subclass holds what they have read."""

    def __init__(self, model: Backbone, sampler: Sampler, hooks: Hooks) -> None:
        self._model, self._sampler, self._hooks = model, sampler, hooks
        self.rows: list[_Row] = []

    def _add_rows(self, requests: dict[int, Job], prompts: Sequence[Prompt]) -> None:
        self.rows += [
            _Row(place, r, prompt, min(r.max_frames, batching.frames_of_room(self._model, prompt)))
            for (place, r), prompt in zip(requests.items(), prompts, strict=True)
        ]
        self._sampler.add([noise_key(r.text, r.seed) for r in requests.values()], prompts)

    @abstractmethod
    def _draw(self) -> tuple[Int[Tensor, "item codebook"], Bool[Tensor, " item"]]:
        """Each row's next frame, and whether the row stops instead."""

    @abstractmethod
    def _feed(self, frame: Int[Tensor, "item codebook"], finished: dict[int, Take]) -> None:
        """Get ready for the next step."""

    def step(self) -> dict[int, Take]:
        """One frame for every row. Returns the takes that end with it."""
        rows, finished = self.rows, {}
        frame, stop = self._draw()
        flags = torch.stack([stop.to(frame), self._sampler.broken], 1)
        for i, (*codes, stopped, broken) in enumerate(torch.cat([frame, flags], 1).tolist()):
            if (row := rows[i]).done:
                continue
            if control := row.request.controller:
                stopped = (chosen := control(row.frames, None if stopped else codes)) is None
                if chosen is not None and chosen != codes:
                    frame[i] = torch.tensor(codes := chosen)
            if not stopped:
                row.frames.append(codes)
            if broken:
                row.frames.clear()
            if stopped or broken or len(row.frames) == row.budget:
                row.done = True
                finished[row.place] = self._take(row, bool(stopped or broken), int(self._sampler.redraws[i]))
                finished[row.place].not_finite = bool(broken)
        self._sampler.remember(frame[:, 0])
        if all(row.done for row in rows):
            self.rows = []
        else:
            self._feed(frame, finished)
        return finished

    def _take(self, row: _Row, stopped: bool, redraws: int) -> Take:
        codes = (
            torch.tensor(row.frames, dtype=torch.long).reshape(-1, len(self._model.codebook_sizes)).squeeze(1)
        )
        request = row.request
        return Take(request.id, request.text, codes.numpy(), request.seed, not stopped, redraws=redraws)


class _StockBatch(_Batch):
    """As under transformers' `generate`: no row leaves, and none joins."""

    def __init__(self, model: Backbone, sampling: Sampling, hooks: Hooks, requests: dict[int, Job]) -> None:
        super().__init__(model, Sampler(sampling, model.device, model.early_stop_ids, plain=True), hooks)
        prompts = stock.prompts_of(model, [request.text for request in requests.values()])
        self._context = stock.StockContext(model, prompts)
        self._add_rows(requests, prompts)

    def _draw(self) -> tuple[Int[Tensor, "item codebook"], Bool[Tensor, " item"]]:
        places, done = [row.place for row in self.rows], [row.done for row in self.rows]
        return self._context.next_frame(self._hooks, self._sampler, places, done)

    def _feed(self, frame: Int[Tensor, "item codebook"], finished: dict[int, Take]) -> None:
        self._context.feed(frame)
        for row in self.rows:
            row.step += 1


class _RollingBatch(_Batch):
    """Finished rows leave, unless it must keep its shape, and others may take their places."""

    def __init__(
        self,
        model: Backbone,
        sampling: Sampling,
        hooks: Hooks,
        way: _Way,
        first: dict[int, Job],
        longest: int,
    ) -> None:
        graphs = frame_graphs(model, way.plain)
        sampler = Sampler(sampling, model.device, model.early_stop_ids, graphs, plain=not fast_paths_are_on())
        super().__init__(model, sampler, hooks)
        self.size, self.longest, self._keep_shape = len(first), longest, way.keep_shape
        self._context = new_context(
            model, way.plain, model.prompt(next(iter(first.values())).text).embeds, longest
        )
        self._inputs: list[Tensor] = []
        self.admit(first)

    def admit(self, requests: dict[int, Job]) -> None:
        # Sorted, so that texts that open alike are neighbours.
        texts = sorted({request.text for request in requests.values()})
        prompts = [self._model.prompt(text) for text in texts]
        rows = [texts.index(request.text) for request in requests.values()]
        self._context.add([prompt.embeds for prompt in prompts], rows)
        self._inputs.append(torch.stack([prompts[row].embeds[-1:] for row in rows]))
        self._add_rows(requests, [prompts[row] for row in rows])

    def places_for(self, prompt_length: int) -> int:
        """How many rows should join now. They are admitted in groups, since reading prompts takes a pass."""
        free = self.size - len(self.rows)
        if 4 * free < self.size or not self._model.refills or not isinstance(self._context, SlotContext):
            return 0
        # New rows attend over the longest row's length. That must cost less than a batch of their own.
        padding = free * (max(self._context.lengths) - prompt_length)
        return free if padding < batching.positions_worth_a_step(self._model) else 0

    def _draw(self) -> tuple[Int[Tensor, "item codebook"], Bool[Tensor, " item"]]:
        places, steps = [row.place for row in self.rows], [row.step for row in self.rows]
        hidden = self._context.step(torch.cat(self._inputs), self._hooks, places, steps)
        return self._model.next_frame(hidden, self._sampler, [row.prompt for row in self.rows])

    def _feed(self, frame: Int[Tensor, "item codebook"], finished: dict[int, Take]) -> None:
        if any(take.not_finite for take in finished.values()):
            self._context.forget_not_finite()
        if finished and not self._keep_shape:
            order = compacting_order([not row.done for row in self.rows])
            self.rows, kept = [self.rows[i] for i in order], torch.tensor(order, device=self._model.device)
            self._context.keep(kept)
            self._sampler.keep(kept)
            frame = frame[kept]
        self._inputs = [self._embedded(frame[:, None])]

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


class _Queue:
    """The requests that wait, and the batch that is running."""

    def __init__(
        self,
        model: Backbone,
        requests: Sequence[Job],
        sampling: Sampling,
        hooks: Hooks,
        way: _Way,
        max_rows: int,
    ) -> None:
        self._model, self._requests, self._sampling, self._hooks = model, requests, sampling, hooks
        self._way, self._max_rows = way, max_rows
        texts = dict.fromkeys(request.text for request in requests)
        with model.as_loaded.restored():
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
        self._order = list(range(len(requests)))
        if not way.hooked:  # a hook may tell rows by their order
            self._order.sort(key=lambda i: (-self._prompts[i], requests[i].text))
        self._waiting = deque(self._order)
        self._batch: _Batch | None = None
        self._size = 0  # of the latest batch
        self.unfinished = set(self._order)

    def _next(self, count: int) -> dict[int, Job]:
        return {(place := self._waiting.popleft()): self._requests[place] for _ in range(count)}

    def _new_batch(self) -> _Batch:
        model, way = self._model, self._way
        places = next(batching.batches(model, self._waiting, self._bytes, self._max_rows))
        self._size, longest = len(places), max(self._ends[place] for place in places)
        if way.hooked and self._size < min(self._max_rows, len(self._waiting)):
            stock.warn_of_split(model)
        if way.stock:
            return _StockBatch(model, self._sampling, self._hooks, self._next(self._size))
        return _RollingBatch(model, self._sampling, self._hooks, way, self._next(self._size), longest)

    def step(self) -> dict[int, Take]:
        waiting = self._waiting
        if not (self._batch and self._batch.rows):
            self._batch = None  # so that its memory counts as free
            self._batch = self._new_batch()
        elif waiting and isinstance(self._batch, _RollingBatch) and not self._way.keep_shape:
            count = min(self._batch.places_for(self._prompts[waiting[0]]), len(waiting))
            if count and all(self._ends[waiting[i]] <= self._batch.longest for i in range(count)):
                self._batch.admit(self._next(count))
        finished = self._batch.step()
        self.unfinished.difference_update(finished)
        return finished

    def shrink(self) -> bool:
        """Start the running rows again, with the same noise, in batches of half the size."""
        self._batch, self._max_rows = None, self._size // 2
        self._waiting = deque(place for place in self._order if place in self.unfinished)
        return self._max_rows > 0


def generate_batches(
    model: Backbone,
    requests: Sequence[Job],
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
    A model that the user has hooked is run as transformers' `generate` would run it.
    """
    hooks, hooked = Hooks(autoregressive(model), edits), model.is_hooked
    if batch_size is not None and (not isinstance(batch_size, Integral) or batch_size < 1):
        raise UserError(f"batch_size must be a whole number from 1 up, not {batch_size!r}.")
    max_rows = batch_size or (len(requests) if hooked else _MAX_ROWS[model.device.type])
    plain = plain or hooks.detours
    # An nnsight intervention is promised one position a step, with fast paths or without.
    way = _Way(hooked, hooked or not (plain or fast_paths_are_on()), plain, keep_shape)
    queue = _Queue(model, requests, sampling, hooks, way, max_rows)
    if not requests:
        return
    pack = max(request.max_frames for request in requests) >= _STEPS_WORTH_PACKING
    steps = nullcontext if way.stock else FastSteps(model.stepping_parts, pack, fuse=not plain).active
    no_gradients = torch.no_grad if hooked else torch.inference_mode  # a hook may keep what it sees
    while queue.unfinished:
        takes: dict[int, Take] = {}
        due = time.monotonic() + _HAND_OVER_S
        failure: BaseException | None = None
        try:
            with no_gradients(), steady_attention(), steps():
                while queue.unfinished and len(takes) < min(max_rows, _HAND_OVER_TAKES):
                    if finished := queue.step():
                        takes |= finished
                        on_finish(len(finished))
                    if takes and time.monotonic() > due:
                        break
        except torch.OutOfMemoryError:
            if keep_shape or hooked or not queue.shrink():  # a hook would see a second start
                failure = out_of_memory(model.name)
        except (Exception, KeyboardInterrupt) as error:  # what is finished is handed over first
            failure = error
        for i, take in takes.items():
            own = [edit for edit in edits if not isinstance(edit, Edit) or edit.take in (None, i)]
            if model.vocodes_hidden:
                take.edits = [replace(edit, take=None) if isinstance(edit, Edit) else edit for edit in own]
            take.edit_cut_short = any(len(take.frames) < edit.frames.stop for edit in own)
        if takes:
            yield takes
        if failure:
            raise failure
