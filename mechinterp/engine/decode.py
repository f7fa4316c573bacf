"""One batch of the decode loop. `prefill` reads the prompts, and each `step` makes a frame a row."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, cast

import numpy as np
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from mechinterp.accel.slots import EditedPrompts
from mechinterp.backbones.causal_lm import CausalLmBackbone
from mechinterp.backbones.protocol import Backbone, Prompt
from mechinterp.engine import batching, stock
from mechinterp.engine.contexts import Context, PaddedContext, fastest_context, frame_graphs
from mechinterp.engine.control import Controller, Frame
from mechinterp.engine.hooks import Hooks
from mechinterp.engine.sampler import Sampler
from mechinterp.engine.sites import Sites
from mechinterp.sampling import Sampling, noise_key
from mechinterp.switch import fast_paths_are_on
from mechinterp.take import Take


@dataclass(frozen=True)
class Job:
    id: str
    text: str
    seed: int
    max_frames: int
    controller: Controller | None = None


@dataclass(frozen=True)
class Way:
    """How one call holds its batches. `stock` implies the other two."""

    stock: bool  # laid out as transformers' `generate` would
    plain: bool  # through transformers' own blocks and cache
    keep_shape: bool  # no row leaves, and none joins


@dataclass
class Row:
    place: int  # among the call's jobs
    job: Job
    prompt: Prompt
    budget: float
    frames: list[Frame] = field(default_factory=list)
    step: int = 0  # the frame that it predicts next
    done: bool = False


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
            PaddedContext(model, whole_prompts=way.stock)
            if way.plain
            else fastest_context(model, model.prompt(next(iter(jobs.values())).text).embeds, longest)
        )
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
        for (place, job), i in zip(jobs.items(), sources, strict=True):
            budget = min(job.max_frames, batching.frames_of_room(model, prompts[i]))
            self.rows.append(Row(place, job, prompts[i], budget))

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
        frame, stop = self._sample(self._forward())
        finished = self._settle(frame, stop)
        self._sampler.remember(frame[:, 0])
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

    def _sample(
        self, output: Float[Tensor, "item output"]
    ) -> tuple[Int[Tensor, "item codebook"], Bool[Tensor, " item"]]:
        """Each row's next frame, and whether the row stops instead."""
        if not self._reads_ids:
            return self._model.next_frame(output, self._sampler, [row.prompt for row in self.rows])
        model = cast(CausalLmBackbone, self._model)
        done = torch.tensor([row.done for row in self.rows], device=model.device)
        token = self._sampler.first(output).masked_fill(done, model.pad_id)
        return token[:, None], torch.isin(token, model.stop_ids)

    def _settle(self, frame: Int[Tensor, "item codebook"], stop: Bool[Tensor, " item"]) -> dict[int, Take]:
        """Give each row its frame, or the one that its controller chooses, which is written into `frame`."""
        finished, flags = {}, torch.stack([stop.to(frame), self._sampler.broken, self._sampler.redraws], 1)
        for i, (*drawn, stopped, broken, redraws) in enumerate(torch.cat([frame, flags], 1).tolist()):
            if (row := self.rows[i]).done:
                continue
            chosen = None if stopped else drawn
            if row.job.controller:
                chosen = row.job.controller(row.frames, chosen)
            if chosen is not None:
                row.frames.append(chosen)
                if chosen != drawn:
                    frame[i] = torch.tensor(chosen)
            if broken:
                row.frames, chosen = [], None
            if chosen is None or len(row.frames) == row.budget:
                row.done = True
                finished[row.place] = self._take(row, chosen is not None, redraws, bool(broken))
        return finished

    def _take(self, row: Row, hit_cap: bool, redraws: int, not_finite: bool) -> Take:
        codes = torch.tensor(row.frames, dtype=torch.long).reshape(-1, len(self._model.codebook_sizes))
        job, frames = row.job, codes.squeeze(1).numpy()
        return Take(job.id, job.text, frames, job.seed, hit_cap, redraws=redraws, not_finite=not_finite)

    def _drop_done(self, not_finite: bool) -> Int[Tensor, " item"]:
        """Returns where each row that stays was."""
        order = compacting_order([not row.done for row in self.rows])
        self.rows, kept = [self.rows[i] for i in order], torch.tensor(order, device=self._model.device)
        self.context.keep(order, not_finite)
        self._sampler.keep(kept)
        return kept

    def _feed(self, frame: Int[Tensor, "item codebook"]) -> None:
        """Make the next inputs. Rows that joined together are at the same step, and are embedded together."""
        cohorts, parts = defaultdict(list), []
        for i, row in enumerate(self.rows):
            cohorts[row.step].append(i)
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
