"""Lists of speech with its text: a LibriTTS folder, or a manifest."""

import os
from pathlib import Path
from typing import NamedTuple

from mechinterp.errors import UserError
from mechinterp.store.tables import read_rows, read_text

_TRANSCRIPT = ".normalized.txt"


class Recording(NamedTuple):
    audio: Path
    text: str


def _libritts(folder: Path) -> list[Recording]:
    """At the corpus's root, the training subsets alone: the others hold the test lists' speakers."""
    subsets = sorted(path for path in folder.glob("train-*") if path.is_dir())
    if not subsets and (inner := folder / "LibriTTS").is_dir():
        return _libritts(inner)
    walked = (entry for subset in subsets or [folder] for entry in os.walk(subset, followlinks=True))
    # macOS leaves a hidden file beside each one that it copies.
    clips = (
        Path(at, name)
        for at, _, names in walked
        for name in names
        if name.endswith(".wav") and name[0] != "."
    )
    recordings = []
    for audio in sorted(clips):
        if not (transcript := audio.with_name(audio.stem + _TRANSCRIPT)).exists():
            raise UserError(f"{audio} has no {transcript.name} beside it, as LibriTTS clips do.")
        if not (text := read_text(transcript).strip()):
            raise UserError(f"{transcript} is empty.")
        recordings.append(Recording(audio, text))
    return recordings


def _manifest(path: Path) -> list[Recording]:
    recordings = []
    for row in read_rows(
        path, ("audio", "text"), aliases={"audio_file": "audio", "audio_path": "audio"}, one_line=True
    ):
        if not row["text"]:
            raise row.fault("the text is empty.")
        recordings.append(Recording(row.file("audio"), row["text"]))
    return recordings


def read_corpus(source: Path) -> list[Recording]:
    if not (recordings := _libritts(source) if source.is_dir() else _manifest(source)):
        raise UserError(f"{source} holds no clips. Give a LibriTTS folder, or a CSV of audio and text.")
    return recordings
