"""Flow models speaking a list into a folder. Each clip and each score is made once, so this resumes."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import torch

from mechinterp.backbones.protocol import Line
from mechinterp.backbones.registry import PRESETS, load
from mechinterp.checkpoints.loading import digest_of
from mechinterp.errors import UserError
from mechinterp.flow.evaluation.sentence_lists import Case, read_sentence_list
from mechinterp.flow.layouts import name_of
from mechinterp.flow.model import AudioPrompt
from mechinterp.flow.sampler import Utterance
from mechinterp.flow.synthesiser import FlowSynthesiser
from mechinterp.progress import progress
from mechinterp.sampling import Euler
from mechinterp.store import places
from mechinterp.store.audio import clip_seconds, read_clip_at, write_clip
from mechinterp.store.run_folder import RunFolder, digest

Models = str | Path | Iterable[str | Path]


class TrialFolder(RunFolder):
    format, index, kind = "mechinterp-flow-trials", "trials.json", "flow evaluation"

    def claim(self, command: str, sentences: str | Path | None) -> None:
        """One folder serves one command and one list, since their tables and reports share names."""
        listed = str(Path(sentences).resolve()) if sentences else "the generated list"
        wanted = {"command": command, "list": places.way_to(listed, self.path)}
        held = wanted | (self.read_study() if self.study_path.exists() else {})
        was = self.path / held["list"]
        moved = not was.exists() and was.name == Path(listed).name
        if held["command"] != command or not (moved or held["list"] in (listed, wanted["list"])):
            raise UserError(
                f"{self.path} holds flow {held['command']} on {held['list']}. Choose another --out."
            )
        self.write_study(wanted)


class Clip(NamedTuple):
    key: str
    case: Case
    columns: dict[str, Any]


def model_names(models: Models) -> dict[str, str]:
    """Each model's label, and its name for `load`. A plain folder is a trained flow model."""
    given = [str(model) for model in ([models] if isinstance(models, str | Path) else models)]
    if not given:
        raise UserError("Name at least one model.")
    sources = [str(Path(name).resolve()) if Path(name).is_dir() else name for name in given]
    if len(set(labels := places.distinct_labels(sources).values())) < len(given):
        raise UserError("A model is listed twice.")
    for name in given:
        if ":" not in name and name.lower() not in PRESETS and not Path(name).is_dir():
            raise UserError(f"There is no folder {name}. Give one that flow train wrote, or f5-tts.")
    return {
        label: f"flow:{Path(name).resolve()}" if Path(name).is_dir() else name
        for label, name in zip(labels, given, strict=True)
    }


def cases_for(
    names: dict[str, str], listed: str | Path | None, audio_root: str | Path | None, limit: int | None
) -> list[Case]:
    """The list's first `limit` sentences. Without a list, those generated beside the first model."""
    if limit is not None and limit < 1:
        raise UserError(f"limit must be 1 or more, not {limit}.")
    path = Path(listed or Path(next(iter(names.values())).partition(":")[2], "speech", "test.csv"))
    if listed is None and not path.exists():
        raise UserError(
            "Name the sentences with --list: a Seed-TTS or LibriSpeech-PC list, or a CSV with a text column."
        )
    cases = read_sentence_list(path, Path(audio_root) if audio_root else None)[:limit]
    for clip in (clip for case in cases for clip in (case.recording, case.prompt) if clip):
        clip_seconds(clip)  # an unreadable clip stops us now, not an hour in
    return cases


def list_label(listed: str | Path | None) -> str:
    return places.label(listed or "the generated test list")


def load_flow(name: str, device: str | None, dtype: str | None) -> FlowSynthesiser:
    if not isinstance(model := load(name, device, dtype), FlowSynthesiser):
        raise UserError(f"{name} is not a flow-matching model.")
    return model


class Trials:
    """One model on one list."""

    def __init__(
        self,
        label: str,
        model: FlowSynthesiser,
        cases: Sequence[Case],
        folder: RunFolder,
        true_duration: bool,
    ) -> None:
        self.label, self.model, self.flow, self.cases, self._folder = label, model, model.flow, cases, folder
        self.layout = name_of(self.flow.network.architecture.layout)
        if true_duration and (bare := [case for case in cases if not case.recording]):
            raise UserError(
                f"The true duration needs a recording of each sentence, and {bare[0].id} has none."
            )
        self._true_duration = true_duration
        self._prepared = [self._prepare(case) for case in cases]

    def _audio(self, path: Path) -> torch.Tensor:
        return torch.from_numpy(read_clip_at(path, self.model.sample_rate))

    def _prepare(self, case: Case) -> tuple[AudioPrompt | None, int | None]:
        """A prompt sets the pace. Without one, the recording does."""
        prompt = (
            self.flow.audio_prompt(self._audio(case.prompt), case.prompt_text)
            if case.prompt
            else self.model.audio_prompt
        )
        timed = case.recording and (self._true_duration or not case.prompt)
        frames = (
            round(clip_seconds(case.recording) * self.flow.frame_rate) if case.recording and timed else None
        )
        self.flow.utterance(case.text, prompt, frames, 0)  # so that a text it cannot say stops us now
        return prompt, frames

    def utterance(self, place: int, seed: int) -> Utterance:
        text = self.cases[place].text
        return self.flow.utterance(text, *self._prepared[place], Line(text, seed).noise_seed)

    @cached_property
    def _identities(self) -> list[str]:
        return [
            digest(
                [case.text, case.prompt_text, str(frames), digest_of([case.prompt] if case.prompt else [])]
            )
            for case, (_, frames) in zip(self.cases, self._prepared, strict=True)
        ]

    def _key(self, place: int, seed: int, euler: Euler, changed: str = "") -> str:
        about = [self.model.revision, str(self.model.dtype), euler.model_dump_json(), changed]
        return digest([*about, self._identities[place], str(seed)])

    def keep(self, features: torch.Tensor, place: int, seed: int, euler: Euler, changed: str = "") -> None:
        """Voice one sentence's features into its clip, unless it has one."""
        if not (path := self._folder.clip(self._key(place, seed, euler, changed))).exists():
            write_clip(path, self.flow.voiced(features, self._prepared[place][0]), self.model.sample_rate)

    def spoken(
        self,
        seeds: Sequence[int],
        euler: Euler,
        changed: str = "",
        change: Callable[[], AbstractContextManager] = nullcontext,
    ) -> list[Clip]:
        """`change` alters the network while it samples, and `changed` names that."""
        wanted = {
            (place, seed): self._key(place, seed, euler, changed)
            for place in range(len(self.cases))
            for seed in seeds
        }
        if pending := [pair for pair, key in wanted.items() if not self._folder.clip(key).exists()]:
            with (
                progress(f"{self.label}, {euler.steps} steps {changed}".strip(), len(pending)) as advance,
                change(),
            ):
                for batch in self.flow.generate([self.utterance(*pair) for pair in pending], euler):
                    for index, features in batch.items():
                        self.keep(features, *pending[index], euler, changed)
                    advance(len(batch))
        columns = {"model": self.label, "steps": euler.steps}
        return [
            Clip(key, self.cases[place], columns | {"seed": seed}) for (place, seed), key in wanted.items()
        ]

    def resynthesised(self, label: str) -> list[Clip]:
        """The recordings through this model's features and decoder: the best that it could sound."""
        clips = []
        for case in self.cases:
            if case.recording:
                # With the prompt, since the clip's scores are kept under this key, and one compares the two.
                heard = digest_of([case.recording, *([case.prompt] if case.prompt else [])])
                clips.append(Clip(digest([self.model.revision, heard]), case, {"model": label, "seed": 0}))
                if not (path := self._folder.clip(clips[-1].key)).exists():
                    features = self.flow.features.encode(self._audio(case.recording)).to(self.model.device)
                    write_clip(path, self.flow.voiced(features, None), self.model.sample_rate)
        return clips
