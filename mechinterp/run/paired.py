"""Where edited takes are made and judged. Identical outputs are judged once, and never again."""

from collections.abc import Iterable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float

from mechinterp.backbones.protocol import autoregressive
from mechinterp.engine import batching
from mechinterp.engine.decode import Job, generate_batches
from mechinterp.engine.hooks import Detour, Edit, Intervention
from mechinterp.engine.render import render
from mechinterp.engine.teacher import teacher_force
from mechinterp.errors import UserError
from mechinterp.judge.hearing import hear
from mechinterp.judge.pool import clip_mapper
from mechinterp.judge.scoring import score_takes
from mechinterp.sampling import Sampling
from mechinterp.stimuli import Item, items_of
from mechinterp.store.audio import read_clip, write_clip
from mechinterp.store.run_folder import digest
from mechinterp.run.planning import frame_budget
from mechinterp.run.run import Run
from mechinterp.take import Take

_ROWS_AT_ONCE = 128
_DEFAULT_COLUMNS = {
    "layer": -1,
    "dose": 1.0,
    "donor_k": np.nan,
    "donor_text": "",
    "donor_short": False,
    "largest_write": np.nan,
}


@dataclass(eq=False)
class Condition:
    """One way of generating a receiver, with the columns that describe it."""

    columns: dict[str, Any]
    edits: Sequence[Intervention] = field(default_factory=list)


class Bench:
    def __init__(self, run: Run) -> None:
        self.run, self.model, self.study = run, autoregressive(run.model), run.study
        self._sampling = Sampling(**run.plan["sampling"])
        self._items = [*items_of("core"), *(item for item in run.items.values() if item.set == "custom")]
        self._free = {
            (take.text, take.seed): take
            for take_id, take in run.generated_takes().items()
            if "@" not in take_id
        }
        self.heard_kind = "patching/heard"
        if run.speaks:
            self._judge = run.judge(run.judge_names[0])
            self.heard_kind = f"patching/{run.plan['judges'][run.judge_names[0]]['records']}"
        self._heard = run.folder.records(self.heard_kind)

    def items(self, family: str, template: str | None = None) -> list[Item]:
        """Core items, whether or not the study chose them, and the study's own."""
        return [item for item in self._items if item.family == family and template in (None, item.template)]

    def item(self, family: str, template: str, k: int) -> Item:
        if found := [item for item in self.items(family, template) if item.k == k]:
            return found[0]
        raise UserError(
            f"Patching needs a {family} item of template {template!r} with k = {k}, and there is none."
        )

    def _request(self, item: Item, seed: int) -> Job:
        with self.model.as_loaded.restored():
            prompt = batching.checked_prompt(self.model, item.text)
        return Job(
            f"{item.id}_s{seed}", item.text, seed, frame_budget(self.study, self.model, item, prompt)
        )

    def free_runs(self, wanted: Iterable[tuple[Item, int]]) -> list[Take]:
        """Unedited takes: the run's own where it has them."""
        wanted = list(wanted)
        missing = {
            (item.text, seed): (item, seed) for item, seed in wanted if (item.text, seed) not in self._free
        }
        requests = [self._request(*pair) for pair in missing.values()]
        for batch in generate_batches(self.model, requests, self._sampling, batch_size=self.study.batch_size):
            self._free |= {(take.text, take.seed): take for take in batch.values()}
        return [self._free[item.text, seed] for item, seed in wanted]

    def states(
        self, item: Item, seed: int, layers: Sequence[int], frames: int | None = None
    ) -> Float[np.ndarray, "layer frame width"]:
        """A free run's block outputs, for its first `frames` frames or all of them."""
        (take,) = self.free_runs([(item, seed)])
        (capture,) = teacher_force(self.model, [replace(take, frames=take.frames[:frames])], layers)
        return capture.hidden.float().cpu().numpy()

    def outcomes(
        self, item: Item, seed: int, conditions: Sequence[Condition], forced: int = 0
    ) -> list[dict[str, Any]]:
        """Generate a receiver under every condition, with one prompt cache and one noise.

        The first condition is the baseline. Precisions below float32 round differently in each
        batch shape, so every `batch` has a baseline of its own, and no row leaves it. The first
        `forced` frames are those of the free run, as in the resume protocol.
        """
        request = self._request(item, seed)
        if forced:
            request = replace(request, forced=self.free_runs([(item, seed)])[0].frames[:forced])
        size = batching.decoding_bytes(self.model, len(self.model.prompt(item.text)), request.max_frames)
        step = max(
            1, min(self.study.batch_size or _ROWS_AT_ONCE, batching.rows_that_fit(self.model, size) - 2)
        )
        baseline, *others = conditions
        traced = [c for c in others if any(isinstance(edit, Detour) for edit in c.edits)]
        plain = [c for c in others if c not in traced]
        # Each batch is a list of engine calls. An nnsight edit takes a whole call to itself, and its
        # baseline must take the same plain path, to round in the same way.
        batches = [[[baseline, *plain[at : at + step]]] for at in range(0, len(plain), step)]
        batches += [[[condition] for condition in (baseline, *traced)]] if traced else []
        rows = []
        for number, calls in enumerate(batches):
            takes = [(item, take) for call in calls for take in self._generate(request, call, len(calls) > 1)]
            batch = [condition for call in calls for condition in call]
            scored = self.scored(takes, [condition.edits for condition in batch]).to_dict("records")
            for row, condition in zip(scored, batch, strict=True):
                reached = any(edit.frames.start <= row["length"] for edit in condition.edits)
                about = {"batch": f"{request.id} {number}", "unpatched": not reached}
                rows.append(_DEFAULT_COLUMNS | row | about | condition.columns)
        return rows

    def _generate(self, request: Job, conditions: Sequence[Condition], plain: bool) -> list[Take]:
        edits = [
            replace(edit, take=row) if isinstance(edit, Edit) else edit
            for row, condition in enumerate(conditions)
            for edit in condition.edits
        ]
        count, keep_shape = len(conditions), self.model.dtype != torch.float32
        made = generate_batches(
            self.model, [request] * count, self._sampling, edits, count, keep_shape=keep_shape, plain=plain
        )
        takes = {row: take for batch in made for row, take in batch.items()}
        return [takes[row] for row in range(count)]

    def _saved(self, key: str, output: Float[np.ndarray, " sample"] | str) -> Path | str:
        if isinstance(output, str):
            return output
        write_clip(
            path := self.run.folder.file("patching", "audio", f"{key}.flac"), output, self.model.sample_rate
        )
        return path

    def _hear(self, outputs: dict[str, tuple[Item, Path | str]]) -> None:
        def heard(key: str) -> dict[str, Any]:
            item, output = outputs[key]
            if isinstance(output, str):
                return {"transcript": output.strip(), "words": None}
            return hear(self._judge, *read_clip(output), item, self.study.method)

        if outputs:
            with clip_mapper(self._judge) if self.run.speaks else nullcontext(map) as each:
                new = dict(zip(outputs, each(heard, outputs), strict=True))
            self.run.folder.add_records(self.heard_kind, new)
            self._heard |= new

    def scored(
        self, takes: Sequence[tuple[Item, Take]], edits: Sequence[Sequence[Intervention]] | None = None
    ) -> pd.DataFrame:
        keys, unheard = [], {}
        for i, (item, take) in enumerate(takes):
            active, identity = edits[i] if edits else (), take.frames.tobytes()
            # Where the vocoder reads states, the same frames can sound different.
            output = render(self.model, take, active) if self.model.vocodes_hidden else None
            keys.append(
                key := digest(
                    [item.text, (identity if output is None else np.asarray(output).tobytes()).hex()]
                )
            )
            if key not in self._heard and key not in unheard:
                unheard[key] = (
                    item,
                    self._saved(key, render(self.model, take, active) if output is None else output),
                )
        self._hear(unheard)
        rows = [
            self._heard[key]
            | {
                "model": "",
                "architecture": "",
                "take_id": key,
                "item_id": item.id,
                "seed": take.seed,
                "hit_cap": take.hit_cap,
            }
            for key, (item, take) in zip(keys, takes, strict=True)
        ]
        table = score_takes(rows, {item.id: item for item, _ in takes}, self.study.method)
        table = table.rename(columns={"take_id": "output"})
        kept = "item_id family template k seed text output transcript count exact degenerate hit_cap"
        lengths, cut_short = zip(*((len(take.frames), take.edit_cut_short) for _, take in takes), strict=True)
        return table[kept.split()].assign(length=lengths, cut_short=cut_short)
