"""Before training: check the speech, and start the model's folder or reopen it."""

import math
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
import torch

from mechinterp.errors import UserError
from mechinterp.flow.features import FEATURES, Compact
from mechinterp.flow.folder import FlowFolder
from mechinterp.flow.model import MAX_FRAMES
from mechinterp.flow.symbols import Symbols
from mechinterp.flow.trained import speller
from mechinterp.flow.training.corpus import Recording, read_corpus
from mechinterp.flow.training.recipe import GENERATED, Recipe
from mechinterp.progress import note, progress
from mechinterp.store.audio import clip_seconds, read_clip_at
from mechinterp.store.places import way_to
from mechinterp.store.run_folder import digest

SHORTEST_S, LONGEST_S = 0.3, 30.0  # the clips that F5-TTS trains on
_CLIPS_TO_FIT, _CLIPS_A_PART, _OPEN_AT_ONCE = 1000, 1024, 16
_FREE_TO_CHANGE = ("checkpoint_every",)


def usable_speech(recipe: Recipe, folder: FlowFolder) -> tuple[list[Recording], list[int]]:
    """The clips to train on, with their text as the model spells it; and their lengths in frames."""
    source = folder.path / "speech" / "train.csv" if recipe.data == GENERATED else Path(str(recipe.data))
    features, spell = FEATURES[recipe.model.features], speller(recipe.model)
    listed, recordings, frames = read_corpus(source), [], []
    with ThreadPoolExecutor(_OPEN_AT_ONCE) as pool, progress("Checking clips", len(listed)) as advance:
        durations: list[float] = []
        for start in range(0, len(listed), _CLIPS_A_PART):  # in parts, so that a bad clip stops it soon
            durations += pool.map(
                clip_seconds, (each.audio for each in listed[start : start + _CLIPS_A_PART])
            )
            advance(min(_CLIPS_A_PART, len(listed) - start))
    for (audio, written), seconds in zip(listed, durations, strict=True):
        text = "".join(spell(written))
        length = math.ceil(round(seconds * features.sample_rate) / features.hop)
        if (
            SHORTEST_S <= seconds <= LONGEST_S
            and text
            and (recipe.model.text == "stretched" or len(text) < length)
        ):
            recordings.append(Recording(audio, text))
            frames.append(length)
    rule = f"last {SHORTEST_S} to {LONGEST_S:.0f} s, and have text that fits in its frames"
    if not recordings:
        raise UserError(f"None of the {len(listed)} clips in {source} can be used. A clip must {rule}.")
    if max(frames) * recipe.training.join[1] > MAX_FRAMES:
        raise UserError(
            f"Joining {recipe.training.join[1]} clips could pass the limit of {MAX_FRAMES} frames."
        )
    if len(recordings) < len(listed):
        note(f"Leaving out {len(listed) - len(recordings)} of {len(listed)} clips. A clip must {rule}.")
    note(
        f"Training on {len(recordings)} clips, "
        f"{sum(frames) * features.hop / features.sample_rate / 3600:.3g} hours"
    )
    return recordings, frames


def _differences(old: dict[str, Any], new: dict[str, Any]) -> list[str]:
    was, now = (x["settings"]["model"] | x["settings"]["training"] for x in (old, new))
    changed = [
        f"{k} was {was.get(k)} and is now {now[k]}"
        for k in now
        if was.get(k) != now[k] and k not in _FREE_TO_CHANGE
    ]
    return changed + ["the clips or their texts have changed"] * (old.get("corpus") != new["corpus"])


def _fit_features(recordings: list[Recording], folder: FlowFolder, seed: int) -> None:
    note("Fitting the features")
    torch.manual_seed(seed)
    features = Compact()
    chosen = np.random.default_rng(seed).permutation(len(recordings))[:_CLIPS_TO_FIT]
    clips = (read_clip_at(recordings[i].audio, features.sample_rate) for i in chosen)
    features.fit(torch.cat([features.stacked(torch.from_numpy(clip)) for clip in clips]))
    folder.write_weights("features", features.state_dict())


def prepare(recipe: Recipe, folder: FlowFolder) -> tuple[list[Recording], list[int]]:
    index: dict[str, Any] = {"settings": recipe.model_dump(mode="json")}
    index["settings"]["data"] = way_to(str(recipe.data), folder.path)
    if recipe.data == GENERATED:
        from mechinterp.flow.training.generated import write_generated

        if not folder.study_path.exists():
            folder.write_study(index)  # so that the folder is known as ours if this is interrupted
        write_generated(folder.path / "speech")
    recordings, frames = usable_speech(recipe, folder)
    index |= {
        "corpus": digest(f"{length} {each.text}" for each, length in zip(recordings, frames, strict=True)),
        "symbols": Symbols.of(each.text for each in recordings).symbols,
        "frames_per_byte": sum(frames) / sum(len(each.text.encode()) + 1 for each in recordings),
        "versions": {name: version(name) for name in ("mechinterp", "torch", "accelerate")},
    }
    if folder.has_checkpoint() or folder.has_weights("model"):
        if changed := _differences(folder.read_study(), index):
            raise UserError(f"Cannot resume {folder.path}: {'; '.join(changed[:3])}. Choose another --out.")
        if not folder.has_checkpoint():
            raise UserError(
                f"{folder.path} holds a model but no checkpoint.pt to resume. Choose another --out."
            )
        folder.write_study(index)
    else:
        folder.write_study(index)
        if recipe.model.features == "compact":
            _fit_features(recordings, folder, recipe.training.seed)
    return recordings, frames
