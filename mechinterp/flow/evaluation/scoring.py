"""WER, SIM-o and UTMOS of clips. A metric whose model cannot be had is missing, with the reason."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch

from mechinterp.device import pick_device
from mechinterp.errors import UserError
from mechinterp.flow.evaluation.quality import SAMPLE_RATE, utmos
from mechinterp.flow.evaluation.quality.similarity import Similarity
from mechinterp.flow.evaluation.scores import METRICS
from mechinterp.flow.evaluation.trials import Clip
from mechinterp.judge.hearing import is_audible
from mechinterp.judge.loading import load_judge
from mechinterp.judge.normalise import benchmark_error_rate
from mechinterp.judge.pool import clip_mapper
from mechinterp.progress import progress
from mechinterp.store.audio import read_clip_at
from mechinterp.store.run_folder import RunFolder, digest

PAPER_JUDGE = "openai/whisper-large-v3"
_SHORTEST_S = 1.0


def _padded(path: Path) -> torch.Tensor:
    audio = read_clip_at(path, SAMPLE_RATE)
    return torch.from_numpy(np.pad(audio, (0, max(0, round(_SHORTEST_S * SAMPLE_RATE) - len(audio)))))


class Scorer:
    """A model that the user names must load. The default judge may turn out to be missing."""

    def __init__(
        self,
        folder: RunFolder,
        device: str | None,
        judge: str | None,
        speaker: str | None,
        naturalness: str | Path | None,
    ) -> None:
        self._folder, self._device = folder, pick_device(device)
        self.judge = load_judge(judge, device) if judge else None
        self.similarity = Similarity(str(speaker), self._device) if speaker else None
        self.utmos = utmos.Utmos(Path(naturalness), self._device) if naturalness else None
        self.missing = {
            metric: why
            for metric, given, why in (
                ("sim", speaker, "give UniSpeech's wavlm_large_finetune.pth as --speaker-model"),
                ("utmos", naturalness, f"give {utmos.RELEASE} as --utmos"),
            )
            if not given
        }

    def default_judge(self, name: str) -> None:
        try:
            self.judge = self.judge or load_judge(name, self._device)
        except UserError as error:
            self.missing["wer"] = f"{error} Choose another with --judge."

    def _values(
        self,
        what: str,
        revision: str,
        clips: Sequence[Clip],
        measure: Callable[[Clip], Any],
        mapper: AbstractContextManager | None = None,
    ) -> list[Any]:
        kind = f"scores/{what}-{digest([revision])}"
        known = self._folder.records(kind)

        def measured(clip: Clip) -> tuple[str, dict[str, Any]]:
            known[clip.key] = {"value": measure(clip)}
            advance(1)
            return clip.key, known[clip.key]

        if pending := list({clip.key: clip for clip in clips if clip.key not in known}.values()):
            with progress(f"Scoring: {what}", len(pending)) as advance, mapper or nullcontext(map) as each:
                self._folder.add_as_they_come(kind, each(measured, pending))
        return [known[clip.key]["value"] for clip in clips]

    def table(self, clips: Sequence[Clip]) -> pd.DataFrame:
        path, judge, similarity, naturalness = self._folder.clip, self.judge, self.similarity, self.utmos
        rows = (
            clip.columns
            | {"utterance": clip.case.id, "text": clip.case.text, "clip": f"audio/{clip.key}.flac"}
            for clip in clips
        )
        table = pd.DataFrame(rows).assign(transcript="", **dict.fromkeys(METRICS, np.nan))
        if judge:

            def transcript(clip: Clip) -> str:
                audio = read_clip_at(path(clip.key), judge.sample_rate)
                return judge.transcript(audio) if is_audible(audio, judge.sample_rate) else ""

            table["transcript"] = self._values("words", judge.revision, clips, transcript, clip_mapper(judge))
            pairs = zip(table.transcript, table.text, strict=True)
            table["wer"] = [100 * benchmark_error_rate(*pair) for pair in pairs]
        if similarity and any(clip.case.prompt for clip in clips):

            def likeness(clip: Clip) -> float | None:
                return (
                    similarity(_padded(path(clip.key)), _padded(clip.case.prompt))
                    if clip.case.prompt
                    else None
                )

            table["sim"] = np.array(self._values("speaker", similarity.revision, clips, likeness), float)
        elif similarity:
            self.missing["sim"] = "the list has no audio prompts"
        if naturalness:
            table["utmos"] = self._values(
                "utmos", naturalness.revision, clips, lambda clip: naturalness(_padded(path(clip.key)))
            )
        return table
