"""One batch of the decode loop. `prefill` reads the prompts, and each `step` makes a frame a row."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import Any, cast

import numpy as np
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from mechinterp.accel.slots import EditedPrompts
from mechinterp.accel.watch import Watch
from mechinterp.backbones.causal_lm import CausalLmBackbone
from mechinterp.backbones.protocol import Backbone, Prompt
from mechinterp.engine import stock
from mechinterp.engine.contexts import (
    Context,
    PaddedContext,
    fastest_context,
    frame_graphs,
    require_rewindable,
)
from mechinterp.engine.hooks import Hooks
from mechinterp.engine.rows import Job, Row
from mechinterp.engine.sampler import Past, Sampler
from mechinterp.engine.sites import Sites
from mechinterp.sampling import Sampling, noise_key
from mechinterp.switch import fast_paths_are_on
from mechinterp.take import Take


@dataclass(frozen=True)
class Way:
    """How one call holds its batches. `stock` implies `plain` and `keep_shape`."""

    stock: bool  # laid out as transformers' `generate` would
    plain: bool  # through transformers' own blocks and cache
    keep_shape: bool  # no row leaves, and none joins
    watch: Watch | None = None  # the heads that its controllers see


class Batch:
    """Rows that draw their frames together. None will pass `longest` positions."""

    def __init__(
        self, model: Backbone, sampling: Sampling, hooks: Hooks, way: Way, jobs: dict[int, Job], longest: int
    ) -> None:
        self._model, self._hooks, self._way = model, hooks, way
        self._reads_ids, self._fast = stock.reads_ids(model, way.stock), fast_paths_are_on() and not way.stock
        graphs = None if way.plain else frame_graphs(model)
        self._sampler = Sampler(sampling, model.device, model.early_stop_ids, graphs, plain=not self._fast)
        self.context: Context = (
            PaddedContext(model, way.stock, way.watch)
            if way.plain
            else fastest_context(
                model, model.prompt(next(iter(jobs.values())).text).embeds, longest, way.watch
            )
        )
        self._require_rewindable = cache(partial(require_rewindable, model))
        self.rows: list[Row] = []
        self._inputs: list[stock.Inputs] = []  # of the next step, in the rows' order
        self.prefill(jobs)

    def prefill(self, jobs: dict[int, Job]) -> None:
        """Add a row for each job, by its place in the call."""
        model, own = self._model, [job.text for job in jobs.values()]
        edited = self._hooks.acts_on(-1, -1)
        shares = self._fast and not edited
        # Each text once, and sorted, so that those that open alike are neighbours.
        texts = sorted(set(own)) if shares else own
        sources = [texts.index(text) for text in own] if shares else list(range(len(own)))
        prompts, tokens = zip(*(stock.prompt_inputs(model, x, self._way.stock) for x in texts), strict=True)
        self.context.prefill(tokens, sources, self._edited(list(jobs), prompts) if edited else None)
        self._inputs.append(torch.stack([tokens[i][-1:] for i in sources]))
        self._sampler.add([noise_key(x.text, x.seed) for x in jobs.values()], [prompts[i] for i in sources])
        heads = self._way.watch.heads if self._way.watch else []
        for (place, job), i in zip(jobs.items(), sources, strict=True):
            self.rows.append(Row(model, place, job, prompts[i], heads))

    def _edited(self, places: list[int], prompts: Sequence[Prompt]) -> EditedPrompts:
        lengths = torch.tensor([len(prompt) for prompt in prompts])

        def run(arguments: dict[str, Any], rows: Tensor, positions: Tensor) -> None:
            # The last position is read again in the first step, and is edited there.
            positions = positions.where(positions < lengths[rows] - 1, -1)
            sites = Sites(torch.tensor(places)[rows], torch.full_like(positions, -1), positions)
            self._hooks.run(arguments, sites, stock.final_states)

        return EditedPrompts([self._hooks.first_in_prompt(place) for place in places], run)

    def step(self) -> dict[int, Take]:
        """One frame for every row. Returns the takes that end with it, by place."""
        output = self._forward()
        self._show_attention()
        frame, finished = self._settle(*self._sample(output))
        if all(row.done for row in self.rows):
            self.rows = []
            return finished
        if finished and not self._way.keep_shape:
            frame = frame[self._drop_done(any(take.not_finite for take in finished.values()))]
        self._feed(frame)
        return finished

    def _forward(self) -> Float[Tensor, "item output"]:
        """The stack's final states, or the logits of a model that is called whole."""
        # `generate` feeds padding to a finished row, which so predicts no frame for an edit to reach.
        steps = [-1 if row.done and self._way.stock else row.step for row in self.rows]
        call = stock.logits if self._reads_ids else stock.final_states

        def through_hooks(arguments: dict[str, Any]) -> Tensor:
            # The context may have put the prompts before these positions, or spare rows after them.
            count, width = arguments["position_ids"].shape
            spare, lengths = [-1] * (count - len(steps)), [len(row.prompt) for row in self.rows]
            newest = [-1 if step < 0 else n - 1 + step for n, step in zip(lengths, steps, strict=True)]
            positions = torch.tensor(newest + spare)[:, None] + torch.arange(1 - width, 1)
            sites = Sites.of_rows(
                [row.place for row in self.rows] + spare, positions, lengths + [1] * len(spare)
            )
            return cast(Tensor, self._hooks.run(arguments, sites, call))

        first = -1 if self._way.stock and not max(steps) else min(steps)  # the prompts are read now
        stack_alone = not (self._reads_ids or self._hooks.acts_on(first, max(steps)))
        return self.context.step(torch.cat(self._inputs), None if stack_alone else through_hooks)

    def _show_attention(self) -> None:
        if length := max(row.text_end for row in self.rows):
            for row, weights in zip(self.rows, self.context.attention(length).cpu().numpy(), strict=True):
                row.attend(weights)

    def _controlled(self, logits: Float[Tensor, "item token"]) -> Float[Tensor, "item token"]:
        logits = logits.clone()
        for i, row in enumerate(self.rows):
            if row.changes_logits:
                logits[i] = row.logits(logits[i])
        return logits

    def _sample(
        self, output: Float[Tensor, "item output"]
    ) -> tuple[Int[Tensor, "item codebook"], Bool[Tensor, " item"]]:
        """Each row's next frame, and whether the row stops instead."""
        self._sampler.adjust = self._controlled if any(row.changes_logits for row in self.rows) else None
        if not self._reads_ids:
            return self._model.next_frame(output, self._sampler, [row.prompt for row in self.rows])
        model = cast(CausalLmBackbone, self._model)
        done = torch.tensor([row.done for row in self.rows], device=model.device)
        token = self._sampler.first(output).masked_fill(done, model.pad_id)
        return token[:, None], torch.isin(token, model.stop_ids)

    def _settle(
        self, frame: Int[Tensor, "item codebook"], stop: Bool[Tensor, " item"]
    ) -> tuple[Int[Tensor, "item codebook"], dict[int, Take]]:
        """What each row reads next, which its controller may have chosen, and the finished takes."""
        flags = torch.stack([stop.to(frame), self._sampler.broken, self._sampler.redraws], 1)
        finished, drawn, fed, cropped, caught_up = {}, [], [], {}, {}
        for i, (*codes, stopped, broken, redraws) in enumerate(torch.cat([frame, flags], 1).tolist()):
            drawn.append(codes)
            fed.append(codes)
            if (row := self.rows[i]).done:
                continue
            rereading = row.is_rereading
            if rewound := row.settle(None if stopped else codes, redraws):
                cropped[i] = len(row.prompt) + row.step
            if row.done or broken:
                row.done, finished[row.place] = True, row.take(not_finite=bool(broken))
                continue
            fed[i] = row.remembered[row.step]
            if (rewound or rereading) and row.step == len(row.remembered) - 1:
                caught_up[i] = Past(row.prompt, len(row.frames), [x[0] for x in row.remembered], row.redraws)
        if fed != drawn:
            frame = frame.new_tensor(fed)
        self._sampler.remember(frame[:, 0])
        if cropped:
            self._require_rewindable()
            self.context.crop(cropped)
        if caught_up:
            self._sampler.resume(caught_up)
        return frame, finished

    def _drop_done(self, not_finite: bool) -> Int[Tensor, " item"]:
        """Returns where each row that stays was."""
        order = compacting_order([not row.done for row in self.rows])
        self.rows, kept = [self.rows[i] for i in order], torch.tensor(order, device=self._model.device)
        self.context.keep(order, not_finite)
        self._sampler.keep(kept)
        return kept

    def _feed(self, frame: Int[Tensor, "item codebook"]) -> None:
        """Make the next inputs. Rows that are at the same step are embedded together."""
        cohorts, parts, timeless = defaultdict(list), [], hasattr(self._model.embed, "ignores_offset")
        for i, row in enumerate(self.rows):
            # A finished row may be carried past the model's last position.
            cohorts[0 if timeless else int(min(row.step, row.room - 1))].append(i)
            row.step += 1
        for step, cohort in cohorts.items():
            own = frame if len(cohorts) == 1 else frame[cohort]
            prompts = [self.rows[i].prompt for i in cohort]
            parts.append(stock.frame_inputs(self._model, own[:, None], step, prompts, self._way.stock))
        if len(parts) > 1:
            parts = [torch.cat(parts)[np.argsort(np.concatenate([*cohorts.values()]))]]
        self._inputs = parts


def compacting_order(alive: list[bool]) -> list[int]:
    """The surviving rows, ordered so that as few as possible change place."""
    count = sum(alive)
    from_the_tail = (row for row in range(count, len(alive)) if alive[row])
    return [row if alive[row] else next(from_the_tail) for row in range(count)]
