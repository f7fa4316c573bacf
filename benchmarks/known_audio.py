"""Piper audio whose count of one word is known, for choosing and for testing the judge's constants."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import cycle, islice

import numpy as np

from mechinterp.backbones.piper_voice import PiperVoice
from mechinterp.judge.normalise import words_of
from mechinterp.judge.records import Judge
from mechinterp.stimuli.item import Carrier, Item
from mechinterp.tools.audit import RATE, joined

KINDS = ("spaced", "back-to-back", "spoken")
_LEADS = ("the next word is", "now say", "she wrote down")
_TRIES = 3
_HOMOPHONES = [{"no", "know"}, {"blue", "blew"}, {"right", "write"}, {"sea", "see"}]


@dataclass(frozen=True)
class Split:
    voices: tuple[str, ...]
    words: tuple[str, ...]
    carrier: tuple[str, str]
    counts: tuple[int, ...]
    long_counts: tuple[int, ...]  # one for each word and kind, in rotation
    absent: dict[str, tuple[str, ...]]  # kind: "asked for/spoken instead"


def _split(text: str) -> tuple[str, ...]:
    return tuple(text.split())


DEVELOPMENT = Split(
    ("en_US-john-medium",),
    _split("go big cold slow dark again happy little never more good small heavy true"),
    ("And then he said", "to all of them"),
    (3, 10),
    (24,),
    {
        "near miss": _split(
            "go/goal big/bag cold/gold slow/snow dark/park more/mole good/wood small/smell true/tree "
            "heavy/heaven little/litter never/river happy/hobby car/cast night/might day/say"
        ),
        "inside a longer word": _split(
            "go/going go/ago cold/colder dark/darkness ever/never more/moreover good/goodness car/carpet"
        ),
        "other word": _split("go/water big/table cold/morning again/house never/people true/window"),
    },
)
HELD_OUT = Split(
    ("en_US-john-medium", "en_US-ljspeech-medium", "en_GB-cori-high"),
    _split("very no far blue quick really bell door"),
    ("The answer was", "after the long journey"),
    (1, 2, 6, 12),
    (32, 64, 128),
    {
        "near miss": _split(
            "far/fast fast/far light/right right/light no/now blue/blow quick/quite very/fairy "
            "bell/ball door/deer really/rarely low/long deep/keep warm/worm sharp/shark green/grain"
        ),
        "inside a longer word": _split(
            "very/every no/nothing no/nobody far/farther far/farmer six/sixty quick/quickly "
            "bell/belly door/doorway light/delight rain/train low/below"
        ),
        "other word": _split(
            "very/yellow no/forest far/stone blue/river quick/garden really/mountain bell/paper door/summer "
            "very/candle no/winter far/ocean blue/kitchen quick/letter really/doctor bell/music door/apple"
        ),
        "same sound": _split("no/know blue/blew right/write sea/see"),
    },
)


@dataclass(frozen=True)
class Trial:
    voice: str
    kind: str
    item: Item
    true_count: int
    audio: np.ndarray


def _item(split: Split, word: str, k: int) -> Item:
    return Carrier("known", split.carrier[0], word, split.carrier[1], ()).item("known", [word] * k)


def _renditions(
    voice: PiperVoice, word: str, wanted: int, whisper: Judge, lead: np.ndarray
) -> list[np.ndarray]:
    """Piper often garbles a short word, and then the count is not known. So a rendition is used
    only if Whisper, which is not the judge under test, hears the word in it when said once."""
    same_sound = {word, *(w for pair in _HOMOPHONES if word in pair for w in pair)}
    kept = []
    for attempt in range(_TRIES * wanted):
        clip = voice.say_words([_LEADS[attempt % len(_LEADS)], word], length_scale=1.15)[-1]
        heard = words_of(whisper.hear(joined([lead, clip], 0.2), _item(HELD_OUT, word, 1))[0])
        kept += [clip] * bool(heard and heard[-1] in same_sound)
        if len(kept) == wanted:
            break
    return kept


def trials(split: Split, whisper: Judge, unsayable: list[str]) -> Iterator[Trial]:
    """Spaced and back-to-back copies are spliced from checked renditions. Spoken ones are a single
    unchecked utterance. Words that a voice never says clearly are added to `unsayable`."""
    long_counts = cycle(split.long_counts)
    for name in split.voices:
        voice = PiperVoice(name)
        before, after = map(voice.say, split.carrier)
        for word in split.words:
            renditions = _renditions(voice, word, 3, whisper, before)
            unsayable += [f"{name}: {word}"] * (not renditions)
            next(long_counts)  # so that each kind meets each long count
            for kind in KINDS if renditions else ("spoken",):
                for k in (*split.counts, next(long_counts)):
                    item = _item(split, word, k)
                    if kind == "spoken":
                        audio = voice.say(item.text)
                    else:
                        copies = joined(list(islice(cycle(renditions), k)), 0.25 * (kind == "spaced"))
                        audio = joined([before, copies, after], 0.2)
                    yield Trial(name, kind, item, k, audio.astype(np.float32))
        for kind, pairs in split.absent.items():
            for asked, spoken in (pair.split("/") for pair in pairs):
                renditions = _renditions(voice, spoken, 1, whisper, before)
                unsayable += [f"{name}: {spoken}"] * (not renditions)
                for clip in renditions:
                    yield Trial(name, kind, _item(split, asked, 1), 0, joined([before, clip, after], 0.2))
    rng = np.random.default_rng(0)
    for word in split.words:
        white = rng.standard_normal(3 * RATE)
        for noise in 0.1 * white, 0.002 * white.cumsum(), 1e-4 * white, 0 * white:
            yield Trial("none", "noise or silence", _item(split, word, 1), 0, noise.astype(np.float32))
