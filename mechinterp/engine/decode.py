"""The decode loop: batched and cached, and finished rows leave."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, cast

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from mechinterp.backbones.protocol import Backbone, Prompt
from mechinterp.compute.linear import fast_linear
from mechinterp.engine import batching
from mechinterp.engine.cache import compacting_order, new_cache
from mechinterp.engine.hooks import Edit, Hooks, Intervention
from mechinterp.engine.noise import noise_key
from mechinterp.engine.sampler import Sampler
from mechinterp.sampling import Sampling
from mechinterp.take import Take

_MAX_ROWS = {"cpu": 64, "cuda": 256}
# Repacking weights for oneDNN costs about as much as it saves over this many steps.
_STEPS_WORTH_PACKING = 16


@dataclass(frozen=True)
class Request:
    id: str
    text: str
    seed: int
    max_frames: int
    forced: Int[np.ndarray, "frame *codebook"] | None = None  # opening frames to use, whatever is drawn


class _Context:
    """What a batch has read so far. Prompts are padded on the left, so frames line up."""

    def __init__(self, model: Backbone, prompts: Sequence[Prompt], rows: list[int]) -> None:
        """Read each distinct prompt but for its last position, then give row i prompt rows[i]."""
        self._cache = new_cache(model.stack.config)
        embeds = pad_sequence([p.embeds for p in prompts], batch_first=True, padding_side="left")
        lengths = torch.tensor([len(p) for p in prompts], device=model.device)
        positions = torch.arange(-embeds.shape[1], 0, device=model.device) + lengths[:, None]
        self._mask = positions[:, :-1] >= 0
        self._positions = positions[:, -1:]
        if embeds.shape[1] > 1:
            model.stack(**self._arguments(embeds[:, :-1], positions[:, :-1].clamp(min=0)))
        self.inputs = embeds[:, -1:]
        self.keep(torch.tensor(rows, device=model.device))

    def _arguments(self, embeds: Tensor, positions: Tensor) -> dict[str, Any]:
        return {
            "inputs_embeds": embeds,
            "attention_mask": self._mask,
            "position_ids": positions,
            "past_key_values": self._cache,
            "use_cache": True,
        }

    def step(self, hooks: Hooks, takes: list[int], frame: int) -> Float[Tensor, "item width"]:
        self._mask = torch.nn.functional.pad(self._mask, (0, 1), value=True)
        arguments = self._arguments(self.inputs, self._positions)
        self._positions = self._positions + 1
        return cast(Tensor, hooks.run(arguments, takes, torch.full((len(takes), 1), frame)))[:, 0]

    def keep(self, rows: Int[Tensor, " item"]) -> None:
        if self._mask.shape[1]:
            self._cache.reorder_cache(rows)
        self._mask, self._positions = self._mask[rows], self._positions[rows]
        self.inputs = self.inputs[rows]


def _decode(
    model: Backbone,
    requests: Sequence[Request],
    batch: list[int],
    sampling: Sampling,
    hooks: Hooks,
    on_finish: Callable[[int], None],
    keep_shape: bool,
) -> dict[int, Take]:
    distinct = {text: model.prompt(text) for text in dict.fromkeys(requests[i].text for i in batch)}
    prompt_of = {i: distinct[requests[i].text] for i in batch}
    budget = {i: min(requests[i].max_frames, batching.frames_of_room(model, prompt_of[i])) for i in batch}
    texts = list(distinct)
    context = _Context(model, list(distinct.values()), [texts.index(requests[i].text) for i in batch])
    keys = [noise_key(requests[i].text, requests[i].seed) for i in batch]
    sampler = Sampler(sampling, keys, [prompt_of[i].penalised for i in batch], model.device)
    frames: dict[int, list[list[int]]] = {i: [] for i in batch}
    takes: dict[int, Take] = {}
    live = batch

    while True:
        hidden = context.step(hooks, live, sampler.step)
        frame, stop = model.next_frame(hidden, sampler, [prompt_of[i] for i in live])
        for row, i in enumerate(live):
            if (forced := requests[i].forced) is not None and sampler.step < len(forced):
                frame[row], stop[row] = torch.tensor(forced[sampler.step]), False
        sampler.remember(frame[:, 0])

        for row, (i, codes, stopped) in enumerate(zip(live, frame.tolist(), stop.tolist(), strict=True)):
            if i in takes:
                continue
            if not stopped:
                frames[i].append(codes)
            if stopped or len(frames[i]) == budget[i]:
                takes[i] = _take(model, requests[i], frames[i], stopped, int(sampler.redraws[row]))
                on_finish(1)
        if len(takes) == len(batch):
            return takes
        alive = [i not in takes for i in live]
        if not keep_shape and not all(alive):
            order = compacting_order(alive)
            live, rows = [live[row] for row in order], torch.tensor(order, device=model.device)
            context.keep(rows)
            sampler.keep(rows)
            frame = frame[rows]
        context.inputs = model.embed(frame[:, None], sampler.step, [prompt_of[i] for i in live])
        sampler.step += 1


def _take(model: Backbone, request: Request, frames: list[list[int]], stopped: bool, redraws: int) -> Take:
    codes = torch.tensor(frames, dtype=torch.long).reshape(-1, len(model.codebook_sizes)).squeeze(1)
    return Take(request.id, request.text, codes.numpy(), request.seed, not stopped, redraws=redraws)


def generate_batches(
    model: Backbone,
    requests: Sequence[Request],
    sampling: Sampling,
    edits: Sequence[Intervention] = (),
    batch_size: int | None = None,
    on_finish: Callable[[int], None] = lambda count: None,
    keep_shape: bool = False,
) -> Iterator[dict[int, Take]]:
    """Each finished batch of takes, by their place in `requests`. Every text is checked first.

    With `keep_shape`, finished rows stay in the batch. It is meant for requests of one text.
    """
    hooks = Hooks(model, edits)
    texts = dict.fromkeys(request.text for request in requests)
    lengths = {text: len(batching.checked_prompt(model, text)) for text in texts}
    row_bytes = [batching.decoding_bytes(model, lengths[r.text], r.max_frames) for r in requests]
    order = sorted(range(len(requests)), key=lambda i: (-lengths[requests[i].text], requests[i].text))
    for batch in batching.batches(model, order, row_bytes, batch_size or _MAX_ROWS[model.device.type]):
        pack = max(requests[i].max_frames for i in batch) >= _STEPS_WORTH_PACKING
        with torch.inference_mode(), fast_linear(model.stack, model.head, pack=pack):
            takes = _decode(model, requests, batch, sampling, hooks, on_finish, keep_shape)
        for i, take in takes.items():
            own = (edit for edit in edits if not isinstance(edit, Edit) or edit.take in (None, i))
            take.edit_cut_short = any(len(take.frames) < edit.frames.stop for edit in own)
        yield takes
