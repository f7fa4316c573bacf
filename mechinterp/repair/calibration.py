"""Which heads of a checkpoint follow the text as it is read. It takes six takes, and no recogniser."""

import json
from contextlib import suppress
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
from jaxtyping import Float, Int

from mechinterp.backbones.protocol import Backbone, Model, autoregressive
from mechinterp.engine.contexts import require_watchable
from mechinterp.engine.rows import Job
from mechinterp.engine.scheduling import generate_batches
from mechinterp.engine.teacher import teacher_force
from mechinterp.repair.pointer import WordShares
from mechinterp.repair.words import words_in
from mechinterp.sampling import Sampling
from mechinterp.stimuli.core import CARRIERS
from mechinterp.store import atomic
from mechinterp.store.places import cache_folder
from mechinterp.store.run_folder import digest

_VERSION = "2"  # of this procedure, so that an older result is not reused
_HEADS, _LEAST_SHARE = 3, 0.25  # at most so many, each with this share of the best one's weight
_AT_ONCE, _CLEARLY = 0.2, 0.3  # a share of a word's time; a lead of one correlation over another
# Every bundled model knows the words of the built-in controls.
_TEXTS = [
    " ".join([carrier.prefix, *fillers, carrier.suffix])
    for carrier in (CARRIERS[name] for name in ("t1", "t2", "t3"))
    for fillers in (carrier.pool[:4], carrier.pool[4:])
]
_SECONDS, _TOKENS = 15, 48  # the budget of a take, for speech and for text


class Calibration(NamedTuple):
    heads: list[tuple[int, int]]  # (block, head), the best first
    attention: float  # their mean weight on the word that is being said
    frames_a_word: float
    look_ahead: bool = False  # they are on the next word, not on the one that is being said


_known = WeakKeyDictionary[object, Calibration]()


def best_paths(attention: Float[np.ndarray, "head frame word"]) -> Int[np.ndarray, "head frame"]:
    """For each head, the word at each frame on the path of most attention that visits every word in turn."""
    heads, frames, words = attention.shape
    total, moved = np.full((heads, words + 1), -np.inf), np.zeros(attention.shape, bool)
    total[:, 1] = attention[:, 0, 0]
    for frame in range(1, frames):
        moved[:, frame] = total[:, :-1] > total[:, 1:]
        total[:, 1:] = np.maximum(total[:, :-1], total[:, 1:]) + attention[:, frame]
    paths = np.full((heads, frames), words - 1)
    for frame in range(frames - 1, 0, -1):
        paths[:, frame - 1] = paths[:, frame] - moved[np.arange(heads), frame, paths[:, frame]]
    return paths


def _along(attention: Float[np.ndarray, "head frame word"], paths: np.ndarray) -> Float[np.ndarray, " head"]:
    """The mean weight on a path. Each word counts alike, or a head that rests on the first would win."""
    on_path = paths[..., None] == np.arange(attention.shape[2])
    return ((attention * on_path).sum(1) / on_path.sum(1)).mean(1)


def _looks_ahead(paths: dict[str, Int[np.ndarray, " frame"]]) -> bool:
    """Whether the time spent on a word goes with the length of the word before it, rather than its own.

    Heads that look ahead also leave the first word at once, unless a silence opens the take.
    """
    rows, first = list[tuple](), []
    for text, path in paths.items():
        letters, frames = [len(word.key) for word in words_in(text)], np.bincount(path)
        times = frames / np.median(frames)
        rows += zip(times[1:-1], letters[1:-1], letters[:-2], strict=True)
        first.append(times[0])
    with np.errstate(invalid="ignore", divide="ignore"):  # a text model may spend one frame on each
        _, own, before = np.corrcoef(np.transpose(rows))[0]
    return bool(before > max(own, 0) + (0 if np.median(first) < _AT_ONCE else _CLEARLY))


def _attention_to_words(model: Backbone) -> dict[str, Float[np.ndarray, "head frame word"]]:
    """By text, in each take that is long enough to have said it."""
    budget = round(_SECONDS * model.frame_rate) if model.frame_rate else _TOKENS
    jobs = [Job("calibration", text, 0, budget) for text in _TEXTS]
    sampling = model.sampling if model.frame_rate else Sampling(temperature=0)
    made = {place: take for batch in generate_batches(model, jobs, sampling) for place, take in batch.items()}
    takes = [take for _, take in sorted(made.items()) if len(take.frames) >= len(words_in(take.text))]
    return {
        x.take.text: x.attention.flatten(0, 1).cpu().numpy()
        @ WordShares(words_in(x.take.text), x.text_spans).matrix(len(x.text_spans))
        for x in teacher_force(model, takes, attention_layers=range(len(model.blocks)))
    }


def _measured(model: Backbone) -> Calibration:
    by_text = _attention_to_words(model)
    if not (takes := list(by_text.values())):
        return Calibration([], 0, 0)
    paths = [best_paths(attention) for attention in takes]
    leader = np.mean([_along(*take) for take in zip(takes, paths, strict=True)], 0).argmax()
    # The leader's path stands for the words' times, so that the heads that are chosen agree with each other.
    scores = np.mean([_along(x, own[leader, None]) for x, own in zip(takes, paths, strict=True)], 0)
    best = np.argsort(-scores)[:_HEADS]
    best = best[scores[best] >= _LEAST_SHARE * scores[best[0]]]
    heads = [divmod(head, model.stack_config.num_attention_heads) for head in best.tolist()]
    pace = np.median([x.shape[1] / x.shape[2] for x in takes])
    look_ahead = _looks_ahead({text: own[leader] for text, own in zip(by_text, paths, strict=True)})
    return Calibration(heads, float(scores[best].mean()), float(pace), look_ahead)


def calibration_of(model: Backbone) -> Calibration:
    """Measured once for each checkpoint and voice, and then kept in the user's cache."""
    if model.stack in _known:
        return _known[model.stack]
    # Weights that were changed after loading must not speak for the checkpoint.
    sums = (f"{weight.sum().item():.2g}" for weight in model.stack.parameters())
    path = cache_folder() / "heads" / f"{digest([_VERSION, model.architecture, model.revision, *sums])}.json"
    try:
        heads, *rest = json.loads(path.read_bytes())
        found = Calibration([(block, head) for block, head in heads], *rest)
    except (OSError, ValueError, TypeError):
        with model.as_loaded.restored():
            found = _measured(model.reader())
        with suppress(OSError):  # then the next process measures it again
            path.parent.mkdir(parents=True, exist_ok=True)
            atomic.write_text(path, json.dumps(found))
    return _known.setdefault(model.stack, found)


def following_heads(model: Model) -> list[tuple[int, int]]:
    """Up to three heads, as (block, head), whose attention best follows the text as it is read out."""
    require_watchable(backbone := autoregressive(model))
    return list(calibration_of(backbone).heads)
