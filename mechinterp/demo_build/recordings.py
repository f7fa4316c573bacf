"""Have Piper say each word several times, and keep the clearest renditions."""

from collections import defaultdict

import numpy as np
import torch
from einops import rearrange
from jaxtyping import Float
from rich.progress import track
from torch import Tensor

from mechinterp import stimuli
from mechinterp.backbones import stacked_mels
from mechinterp.backbones.demo.lexicon import PAUSE_FRAMES, split_text
from mechinterp.backbones.piper_voice import PiperVoice
from mechinterp.judge.ctc import CtcRecogniser
from mechinterp.judge.spellings import spellings

VOICE = "en_US-ljspeech-medium"
KEPT = 2
LIST_LENGTH = 8
COPIES = 3
_MAX_ROUNDS = 12
CLEAR = -0.5  # log-probability at which a rendition needs no rival

Rendition = Float[Tensor, "frame feature"]
Recordings = dict[str, list[Rendition]]


def vocabulary() -> list[str]:
    texts = (item.text for name in stimuli.set_names() for item in stimuli.items_of(name))
    return sorted({token for text in texts for token, _ in split_text(text)} - set(PAUSE_FRAMES))


def rendition_of(clip: Float[np.ndarray, " sample"]) -> Rendition:
    """Trim, level and fade a clip, and pad it to whole frames with a short gap after the word."""
    envelope = np.convolve(np.abs(clip), np.ones(160) / 160, mode="same")
    loud = np.flatnonzero(envelope > 0.02 * envelope.max())
    word = clip[max(loud[0] - 160, 0) : loud[-1] + 160]
    ramp = np.minimum(np.arange(len(word)) / 80, 1)
    word = word * ramp * ramp[::-1] * 0.08 / np.sqrt(np.mean(word**2))
    lead, gap = 320, 800
    tail = gap + -(lead + len(word) + gap) % stacked_mels.SAMPLES_PER_FRAME
    return stacked_mels.features(torch.from_numpy(np.pad(word, (lead, tail))).float())


def stretched(
    rendition: Rendition, frames: int, mels_per_frame: int = stacked_mels.MELS_PER_FRAME
) -> Rendition:
    mels = rearrange(rendition, "frame (sub mel) -> 1 mel (frame sub)", mel=stacked_mels.MELS)
    mels = torch.nn.functional.interpolate(mels, frames * mels_per_frame, mode="linear")
    return rearrange(mels, "1 mel (frame sub) -> frame (sub mel)", sub=mels_per_frame)


def clarity(judge: CtcRecogniser, words: list[str], renditions: list[Rendition]) -> list[float]:
    """Each word's log-probability over its own stretch of the list, as the codec will voice it."""
    posteriors = torch.from_numpy(judge.posteriors(stacked_mels.waveform(torch.cat(renditions)).numpy()))
    alphabet = judge.alphabet
    blank = posteriors[:, [alphabet.blank, alphabet.delimiter]].logsumexp(-1)
    posteriors[:, alphabet.blank] = blank
    steps = stacked_mels.SAMPLES_PER_FRAME // judge.hop
    cuts = np.cumsum([len(rendition) * steps for rendition in renditions])[:-1]
    scores = []
    for word, stretch in zip(words, posteriors.tensor_split(cuts.tolist()), strict=True):
        losses = []
        for spelling in spellings(word):
            letters = torch.tensor([alphabet.symbols.index(c) for c in spelling.replace(" ", "")])
            lengths = (len(stretch),), (len(letters),)
            losses.append(torch.ctc_loss(stretch[:, None], letters[None], *lengths, alphabet.blank, 2))
        scores.append(-float(min(losses)))
    return scores


def record_words(judge: CtcRecogniser) -> Recordings:
    """The clearest rendition of each word, and a second if it is clear too."""
    voice, rng = PiperVoice(VOICE), np.random.default_rng(0)
    words = vocabulary()
    best: dict[str, list[tuple[float, Rendition]]] = defaultdict(list)
    for attempt in track(range(_MAX_ROUNDS), "Recording words"):
        unclear = [w for w in words if attempt < 2 or best[w][0][0] < CLEAR]
        order = rng.permutation(unclear).tolist()
        for start in range(0, len(order), LIST_LENGTH):
            group = order[start : start + LIST_LENGTH]
            pace = rng.uniform(0.95, 1.1 + 0.02 * attempt)
            lists = [group] if attempt % 2 else [[word] for word in group]
            said = [rendition_of(c) for part in lists for c in voice.say_words(part, length_scale=pace)]
            for word, rendition, score in zip(group, said, clarity(judge, group, said), strict=True):
                if len(best[word]) == KEPT and score <= best[word][-1][0]:
                    continue
                # The judge normalises each clip, so a word alone with itself sounds different to it.
                score = min(score, *clarity(judge, [word] * COPIES, [rendition] * COPIES))
                ranked = sorted([*best[word], (score, rendition)], key=lambda pair: -pair[0])
                best[word] = ranked[:KEPT]
    return {
        word: [r for rank, (score, r) in enumerate(best[word]) if rank == 0 or score >= CLEAR]
        for word in words
    }
