"""Which jobs run together, and when: the queue, refills, running out of memory, and handing takes over."""

import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from functools import partial
from itertools import islice
from numbers import Integral

import torch

from mechinterp.accel.fused_blocks import FastSteps
from mechinterp.backbones.protocol import Backbone, autoregressive
from mechinterp.device import steady_attention
from mechinterp.engine import batching, stock
from mechinterp.engine.contexts import watch_of
from mechinterp.engine.decode import Batch, Way
from mechinterp.engine.hooks import Hooks, Intervention, first_frame, for_take
from mechinterp.engine.rows import Job
from mechinterp.engine.sites import where_of
from mechinterp.errors import UserError, out_of_memory
from mechinterp.sampling import Sampling
from mechinterp.switch import fast_paths_are_on
from mechinterp.take import Take

_MAX_ROWS = {"cpu": 64, "cuda": 256}
# Repacking weights for oneDNN costs about as much as it saves over this many steps.
_STEPS_WORTH_PACKING = 16
# Finished takes are handed over once there are this many, or after this long.
_HAND_OVER_TAKES, _HAND_OVER_S = 64, 60


class _Queue:
    """The jobs that wait, by place, and the batch that is running."""

    def __init__(
        self, model: Backbone, jobs: Sequence[Job], sampling: Sampling, hooks: Hooks, way: Way, max_rows: int
    ) -> None:
        self._model, self._jobs, self._max_rows, self._hooked = model, jobs, max_rows, model.is_hooked
        self._new_batch = partial(Batch, model, sampling, hooks, way)
        self._refills = model.refills and not way.keep_shape
        with model.as_loaded.restored():
            texts = dict.fromkeys(job.text for job in jobs)
            lengths = {text: len(batching.checked_prompt(model, text)) for text in texts}
        self._starts = [lengths[job.text] for job in jobs]
        self._ends = [min(lengths[job.text] + job.max_frames, model.max_positions or 2**62) for job in jobs]
        spans = zip(self._starts, self._ends, strict=True)
        self._bytes = [batching.decoding_bytes(model, start, end - start) for start, end in spans]
        order = list(range(len(jobs)))
        if not self._hooked:  # a hook may tell rows by their order
            order.sort(key=lambda i: (-self._starts[i], jobs[i].text))
        self._waiting, self.unfinished = deque(order), dict.fromkeys(order)
        self._batch: Batch | None = None
        self._size = self._longest = 0  # the latest batch's rows and positions, at most

    def _next(self, count: int) -> dict[int, Job]:
        return {(place := self._waiting.popleft()): self._jobs[place] for _ in range(count)}

    def _start(self) -> Batch:
        self._batch = None  # so that its memory counts as free
        places = batching.first_batch(self._model, self._waiting, self._bytes, self._max_rows)
        self._size, self._longest = len(places), max(self._ends[place] for place in places)
        if self._hooked and self._size < min(self._max_rows, len(self._waiting)):
            stock.warn_of_split(self._model)
        return self._new_batch(self._next(self._size), self._longest)

    def _refill(self, batch: Batch) -> None:
        """Jobs join in groups, since reading prompts takes a pass."""
        free = self._size - len(batch.rows)
        if 4 * free < self._size:
            return
        joining = list(islice(self._waiting, free))
        # New rows attend over the longest row's length. That must cost less than a batch of their own.
        padding = max(len(row.prompt) + row.step - 1 for row in batch.rows) - self._starts[joining[0]]
        fit = all(self._ends[place] <= self._longest for place in joining)
        if fit and free * padding < batching.positions_worth_a_step(self._model):
            batch.prefill(self._next(len(joining)))

    def step(self) -> dict[int, Take]:
        if not (self._batch and self._batch.rows):
            self._batch = self._start()
        elif self._waiting and self._refills and self._batch.context.refills:
            self._refill(self._batch)
        for place in (finished := self._batch.step()):
            del self.unfinished[place]
        return finished

    def shrink(self) -> bool:
        """Start the running rows again, with the same noise, in batches of half the size."""
        self._batch, self._waiting, self._max_rows = None, deque(self.unfinished), self._size // 2
        return self._max_rows > 0


def generate_batches(
    model: Backbone,
    jobs: Sequence[Job],
    sampling: Sampling,
    edits: Sequence[Intervention] = (),
    batch_size: int | None = None,
    on_finish: Callable[[int], None] = lambda count: None,
    keep_shape: bool = False,
    plain: bool = False,
) -> Iterator[dict[int, Take]]:
    """Groups of finished takes, by their place in `jobs`. Every text is checked first.

    With `keep_shape`, finished rows stay in the batch. It is meant for jobs of one text.
    `plain` keeps to transformers' own blocks and cache, as some edits always do.
    A model that the user has hooked is run as transformers' `generate` would run it.
    """
    texts = {place: batching.checked_text(job.text) for place, job in enumerate(jobs)}
    hooks, hooked = Hooks(autoregressive(model), texts, edits), model.is_hooked
    if batch_size is not None and (not isinstance(batch_size, Integral) or batch_size < 1):
        raise UserError(f"batch_size must be a whole number from 1 up, not {batch_size!r}.")
    max_rows = batch_size or (len(jobs) if hooked else _MAX_ROWS[model.device.type])
    plain = plain or hooks.needs_plain_path
    # An nnsight intervention is promised one position a step, with fast paths or without.
    as_stock = hooked or not (plain or fast_paths_are_on())
    watch = watch_of(model, (head for job in jobs for head in getattr(job.controller, "heads", ())))
    way = Way(as_stock, plain or as_stock, keep_shape or as_stock, watch)
    queue = _Queue(model, jobs, sampling, hooks, way, max_rows)
    if not jobs:
        return
    pack = max(job.max_frames for job in jobs) >= _STEPS_WORTH_PACKING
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
            own = [edit for edit in edits if edit.take in (None, i)]
            if model.vocodes_hidden:
                take.edits = [for_take(edit, None) for edit in own]
            take.edit_cut_short = any(where_of(edit.frames).is_cut_short_by(len(take.frames)) for edit in own)
            take.unreached = not take.not_finite and len(take.frames) + (not take.hit_cap) <= first_frame(own)
        if takes:
            yield takes
        if failure:
            raise failure
