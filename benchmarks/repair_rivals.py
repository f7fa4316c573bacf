"""Both repairs beside other remedies, on one repeated word: python -m benchmarks.repair_rivals [MODEL ...]"""

import sys

import numpy as np
import torch

import mechinterp as mi
from benchmarks.harness import say
from benchmarks.repair import SHORT, budgets, is_right, tally, texts_of
from mechinterp.repair.calibration import calibration_of
from mechinterp.repair.pointer import Pointer, WordShares
from mechinterp.repair.words import words_in

_BEHIND, _AHEAD, _TRIES = 1, 2, 8  # words that the window leaves in view; takes to choose among


class Following(mi.Controller):
    """Keeps each text's pointer."""

    def __init__(self, model):
        self.heads, self.pointers = mi.following_heads(model), {}
        self._look_ahead = calibration_of(model).look_ahead

    def start(self, text, prompt):
        self._pointer = self.pointers[text] = Pointer(
            WordShares(words_in(text), prompt.text_spans, self._look_ahead)
        )

    def attend(self, frame, attention):
        self._pointer.follow(frame, attention)


def windowed(model, texts):
    """The pointer's heads see only the words around it, after Wang et al. (arXiv 2404.19723)."""
    following, owners = Following(model), []
    for text in texts:
        prompt, starts = model.prompt(text), [word.start for word in words_in(text)]
        own = np.searchsorted(starts, [end for _, end in prompt.text_spans]) - 1
        owners.append((np.array(prompt.text_positions), own))

    def mask_for(heads):
        def mask(scores, sites):
            hidden = np.zeros(scores.shape, bool)
            for site, take in enumerate(sites.takes.tolist()):
                (positions, own), at = owners[take], (following.pointers[texts[take]].words or [0])[-1]
                hidden[site][np.ix_(heads, positions[(own < at - _BEHIND) | (own > at + _AHEAD)])] = True
            return scores.masked_fill(torch.from_numpy(hidden).to(scores.device), -torch.inf)

        return mask

    edits = [
        mi.Edit(
            f"blocks.{x}.attn.hook_attn_scores",
            mi.ALL_FRAMES,
            mask_for([h for b, h in following.heads if b == x]),
        )
        for x in {block for block, _ in following.heads}
    ]
    return mi.generate(model, texts, max_frames=budgets(model, texts), edits=edits, controller=following)


def best_of_several(model, texts):
    """For each text, the take in which the pointer dwelt most evenly on the repeated word; and every take."""
    takes, unevenness = [], []
    for seed in range(_TRIES):
        following = Following(model)
        takes.append(mi.generate(model, texts, seed, budgets(model, texts), controller=following))
        unevenness.append([_unevenness(following.pointers[text], text) for text in texts])
    return [takes[seed][i] for i, seed in enumerate(np.argmin(unevenness, 0))], list(zip(*takes, strict=True))


def _unevenness(pointer, text):
    keys = [word.key for word in words_in(text)]
    frames = np.bincount(np.maximum(pointer.words, 0), minlength=len(keys))
    own = frames[np.array(keys) == max(keys, key=keys.count)]
    return np.std(np.log1p(own))


def measure(model, texts):
    ways = {
        "plain": {},
        "greedy": {"temperature": 0},
        "repetition penalty 1.3": {"repetition_penalty": 1.3},
        "split": {"repair": "split"},
        "treadmill": {"repair": "treadmill"},
    }
    made = {
        name: mi.generate(model, texts, max_frames=budgets(model, texts), **x) for name, x in ways.items()
    }
    made["window mask"] = windowed(model, texts)
    made[f"best of {_TRIES}, by the pointer"], tries = best_of_several(model, texts)
    for name, takes in made.items():
        say(f"  {name}: {tally([is_right(model, take) for take in takes])}")
    say(f"  any of {_TRIES}: {tally([any(is_right(model, take) for take in own) for own in tries])}")


def main(*names):
    for name in names or ("demo", "demo-letters"):
        model = mi.load(name)
        for counts, draws in ((SHORT, 6), ((48, 64), 3)):
            say(f"{name}, k {counts[0]} to {counts[-1]}")
            measure(model, list(dict.fromkeys(texts_of([1], counts, draws))))


if __name__ == "__main__":
    main(*sys.argv[1:])
