"""One item under several conditions, beside an unedited take with the same noise.

These takes are kept by their content, so identical outputs are judged once, and never again.
"""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import torch

from mechinterp.backbones.protocol import autoregressive
from mechinterp.engine import batching
from mechinterp.engine.control import opening_with
from mechinterp.engine.hooks import Detour, first_frame
from mechinterp.engine.render import render
from mechinterp.judge.records import Hearing, Word
from mechinterp.judge.scoring import score_takes
from mechinterp.runs import making
from mechinterp.runs.conditions import Condition, Request
from mechinterp.runs.workspace import Workspace
from mechinterp.stimuli import Item
from mechinterp.store.run_folder import digest
from mechinterp.take import Take

_ROWS_AT_ONCE = 128
_COLUMNS = "item_id family template k seed text output transcript count exact degenerate hit_cap length"
_UNDESCRIBED = {
    "layer": -1,
    "dose": 1.0,
    "donor_k": np.nan,
    "donor_text": "",
    "donor_short": False,
    "largest_write": np.nan,
}


class PairedTakes:
    def __init__(self, work: Workspace) -> None:
        self.work, self.model, self._judge = work, autoregressive(work.model), str(work.study.judge)
        self._free = {work.requests[t]: take for t, take in work.generated_takes().items()}
        self.records = "patching/heard"
        if work.speaks:
            work.judge(self._judge)
            self.records = f"patching/{work.plan.judges[self._judge].records}"
        self._heard = {key: Hearing(**record) for key, record in work.folder.records(self.records).items()}

    def free(self, wanted: Iterable[tuple[Item, int]]) -> list[Take]:
        """Unedited takes: the run's own where it has them."""
        requests = [Request(*pair) for pair in wanted]
        if missing := [request for request in dict.fromkeys(requests) if request not in self._free]:
            for batch in making.generate(self.work, [(request, Condition()) for request in missing]):
                self._free |= {missing[place]: take for place, take in batch.items()}
        return [self._free[request] for request in requests]

    def compare(
        self, item: Item, seed: int, conditions: Sequence[Condition], forced: int = 0
    ) -> list[dict[str, Any]]:
        """A row for each condition, of which the first is the baseline, from one prompt cache and one noise.

        Precisions below float32 round differently in each batch shape, so every `batch` has a baseline of
        its own, and no row leaves it. The first `forced` frames are those of the free take.
        """
        request, rows = Request(item, seed), []
        repair = opening_with(self.free([(item, seed)])[0].frames[:forced]) if forced else None
        baseline, *others = (
            replace(x, edits=x.edits_for(item, seed), repair=(lambda *_: repair) if repair else x.repair)
            for x in conditions
        )
        budget = making.job_of(self.work, request, baseline).max_frames
        size = batching.decoding_bytes(self.model, len(self.model.prompt_as_loaded(item.text)), budget)
        step = max(
            1, min(self.work.study.batch_size or _ROWS_AT_ONCE, batching.rows_that_fit(self.model, size) - 2)
        )
        traced = [x for x in others if any(isinstance(edit, Detour) for edit in x.edits_for(item, seed))]
        plain = [x for x in others if x not in traced]
        # Each batch is a list of engine calls. An nnsight edit takes a whole call to itself, and its
        # baseline must take the same plain path, to round in the same way.
        batches = [[[baseline, *plain[at : at + step]]] for at in range(0, len(plain), step)]
        batches += [[[condition] for condition in (baseline, *traced)]] if traced else []
        for number, calls in enumerate(batches):
            takes = [take for call in calls for take in self._together(request, call, plain=len(calls) > 1)]
            scored = self.scored([(item, take) for take in takes]).to_dict("records")
            for row, condition in zip(scored, (x for call in calls for x in call), strict=True):
                reached = 0 <= first_frame(condition.edits_for(item, seed)) <= row["length"]
                about = {"batch": f"{request.id} {number}", "unpatched": not reached}
                rows.append(_UNDESCRIBED | row | about | {"kind": condition.name} | condition.columns)
        return rows

    def _together(self, request: Request, conditions: Sequence[Condition], plain: bool) -> list[Take]:
        how = {"batch_size": len(conditions), "keep_shape": self.model.dtype != torch.float32, "plain": plain}
        batches = making.generate(self.work, [(request, condition) for condition in conditions], **how)
        return [take for _, take in sorted(pair for batch in batches for pair in batch.items())]

    def scored(self, takes: Sequence[tuple[Item, Take]]) -> pd.DataFrame:
        work, keys, clips = self.work, [], dict[str, making.Clip]()
        for item, take in takes:
            # Where the vocoder reads states, the same frames can sound different.
            output = render(self.model, take) if self.model.vocodes_hidden else None
            keys.append(
                key := digest(
                    [item.text, np.asarray(take.frames if output is None else output).tobytes().hex()]
                )
            )
            if key not in self._heard and key not in clips:
                path = partial(work.folder.file, "patching", "audio", f"{key}.flac")
                output = render(self.model, take) if output is None else output
                if isinstance(output, str):
                    self._heard[key] = Hearing(output.strip())
                else:
                    making.voiced(work, take, output, path)
                    clips[key] = making.Clip(item, path())
        if clips:
            self._heard |= making.hear_clips(work, self._judge, clips, self.records)
        heard = (
            work.heard_take(Request(item, take.seed or 0), making.made_take(take), self._heard[key])
            for key, (item, take) in zip(keys, takes, strict=True)
        )
        table = score_takes(heard, work.method).assign(
            output=keys, length=lambda rows: rows.frames.astype(int)
        )
        return table[_COLUMNS.split()].assign(cut_short=[take.edit_cut_short for _, take in takes])

    def words(self, take: Take, output: str) -> list[Word] | None:
        """With their times, for a take that has been scored as `output`."""
        if self.work.speaks:
            return self._heard[output].words
        return making.timed_words(self.model, take, str(render(self.model, take)))
