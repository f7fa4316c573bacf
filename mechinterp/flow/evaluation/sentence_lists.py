"""Lists of sentences to synthesise: Seed-TTS's, LibriSpeech-PC's, or a CSV."""

import re
from collections import Counter
from pathlib import Path
from typing import NamedTuple

from mechinterp.errors import UserError
from mechinterp.store.tables import Row, read_rows, read_text

_LIBRISPEECH = re.compile(
    r"\s*([0-9]+-[0-9]+-[0-9]+)\t[0-9.,]+\t([^\t]+)\t([0-9]+-[0-9]+-[0-9]+)\t[0-9.,]+\t([^\t]+)\s*"
)
_SEED = re.compile(
    r"([^|]+)\|([^|]+)\|([^|]+\.(?:wav|flac|mp3|m4a|aac|ogg|oga|opus|aiff?)\s*)\|([^|]+)(?:\|([^|]*))?",
    re.IGNORECASE,
)
_ALIASES = {"audio_file": "audio", "audio_path": "audio", "prompt_wav": "prompt_audio", "utterance": "id"}


class Case(NamedTuple):
    id: str
    text: str
    recording: Path | None  # of the text, as a person said it
    prompt: Path | None
    prompt_text: str


def _case(row: Row, name: str) -> Case:
    if not row["text"]:
        raise row.fault("the text is empty.")
    if bool(row["prompt_audio"]) != bool(row["prompt_text"]):
        raise row.fault("a prompt needs both prompt_audio and prompt_text.")
    recording, prompt = (row.file(column) if row[column] else None for column in ("audio", "prompt_audio"))
    return Case(row["id"] or name, row["text"], recording, prompt, row["prompt_text"])


def _librispeech(name: str, text_of_prompt: str, target: str, text: str) -> dict[str, str]:
    prompt, recording = ("/".join([*clip.split("-")[:2], f"{clip}.flac"]) for clip in (name, target))
    return {
        "id": target,
        "text": text,
        "audio": recording,
        "prompt_audio": prompt,
        "prompt_text": text_of_prompt,
    }


def _seed(name: str, text_of_prompt: str, prompt: str, text: str, recording: str | None) -> dict[str, str]:
    return {
        "id": name,
        "text": text,
        "audio": recording or f"wavs/{name.strip()}.wav",
        "prompt_audio": prompt,
        "prompt_text": text_of_prompt,
    }


def _headerless(path: Path, lines: dict[int, str], root: Path, pattern: re.Pattern) -> list[Row]:
    rows: list[Row] = []
    for number, line in lines.items():
        if not (match := pattern.fullmatch(line)):
            if not rows and line.count("|") + line.count("\t") < 3:  # a title
                continue
            raise UserError(f"{path}, line {number}: it lacks the fields that the other lines have.")
        cells = _librispeech(*match.groups()) if pattern is _LIBRISPEECH else _seed(*match.groups())
        row = Row({name: cell.strip() for name, cell in cells.items()})
        row.where, row.folder = f"{path}, line {number}", root
        if not (root / row["audio"]).is_file():  # the published lists are used without their recordings too
            del row["audio"]
        rows.append(row)
    return rows


def read_sentence_list(path: Path, audio_root: Path | None = None) -> list[Case]:
    """Paths start from `audio_root`, by default the list's folder. LibriSpeech-PC needs its test-clean."""
    lines = {number: line for number, line in enumerate(read_text(path).split("\n"), 1) if line.strip("\t| ")}
    root, opening = audio_root or path.parent, list(lines.values())[:5]
    has_header = any(re.search(r"(^|[|\t])\s*text\s*($|[|\t])", line, re.IGNORECASE) for line in opening)
    pattern = next(
        (form for form in (_LIBRISPEECH, _SEED) if not has_header and any(map(form.fullmatch, opening))), None
    )
    rows = (
        _headerless(path, lines, root, pattern)
        if pattern
        else list(read_rows(path, ["text"], _ALIASES, one_line=True))
    )
    for row in rows:
        row.folder = root
    if not (cases := [_case(row, str(number)) for number, row in enumerate(rows, 1)]):
        raise UserError(f"{path} lists no sentences.")
    # A LibriSpeech-PC target can be paired with more than one prompt.
    seen = Counter[str]()
    for place, case in enumerate(cases):
        seen[case.id] += 1
        if seen[case.id] > 1:
            cases[place] = case._replace(id=f"{case.id}#{seen[case.id]}")
    return cases
