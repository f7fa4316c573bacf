"""Tables of takes and stored states with known contents."""

from dataclasses import dataclass, field

import numpy as np

import mechinterp as mi
from mechinterp.analysis.selection import flagged
from mechinterp.judge.records import Hearing
from mechinterp.judge.scoring import HeardTake, score_takes
from mechinterp.method import DEFAULT
from mechinterp.stimuli import set_names

ITEMS = {item.id: item for item in mi.items(set_names())}
WORD_ITEMS = mi.items(families=["word_rep", "control_word"])
# Architecture, then exact and total for controls and for repeated items, at k >= 6, from the paper.
PUBLISHED = {
    "llasa-1b": ("llasa", 75, 82, 8, 60),
    "llasa-3b": ("llasa", 80, 85, 10, 59),
    "llasa-8b": ("llasa", 82, 88, 8, 68),
    "qwen-0.6b": ("qwen", 90, 90, 7, 90),
    "qwen-1.7b": ("qwen", 89, 90, 35, 90),
    "xtts": ("xtts", 79, 90, 15, 90),
}


def take(item, seed=0, exact=True, **columns):
    """A take that reads its item, or drops the last unit."""
    item = ITEMS[item] if isinstance(item, str) else item
    head, _, tail = item.text.lower().rpartition(item.units[-1] if item.units else item.target)
    transcript = item.text if exact else head + tail
    about = {"model": "m", "architecture": "a", "take_id": f"{item.id}_s{seed}", "item_id": item.id}
    return about | {"seed": seed, "transcript": transcript} | columns


def heard(takes):
    for columns in map(dict, takes):
        hearing = Hearing(**{name: columns.pop(name) for name in Hearing._fields if name in columns})
        yield HeardTake(ITEMS[columns.pop("item_id")], hearing, **columns)


def table(takes, method=DEFAULT):
    return flagged(score_takes(heard(takes), method))


def with_rates(items, rate, rng, seeds=3, **columns):
    return [take(i, s, rng.random() < rate(i), **columns) for i in items for s in range(seeds)]


def published_panel():
    """Takes with the paper's cells. Which of them are exact, within a cell, is arbitrary."""
    takes, rng = [], np.random.default_rng(0)
    for model, (architecture, *cells) in PUBLISHED.items():
        for family, exact, total in ("control_word", *cells[:2]), ("word_rep", *cells[2:]):
            slots = [
                (i, s)
                for i in WORD_ITEMS
                if i.family == family and i.k >= 6 and i.template != "t2"
                for s in range(3)
            ]
            for rank, slot in enumerate(rng.permutation(90)[:total]):
                takes.append(take(*slots[slot], rank < exact, model=model, architecture=architecture))
    return table(takes)


@dataclass
class Stored:
    hidden: np.ndarray = field(default_factory=lambda: np.zeros((0, 0, 0)))
    attention: np.ndarray = field(default_factory=lambda: np.zeros((0, 0, 0, 0)))
    text_spans: np.ndarray = None
    final = None

    def __post_init__(self):
        self.layers, self.attention_layers = list(range(len(self.hidden))), list(range(len(self.attention)))
        self.frames = np.arange(self.hidden.shape[1]) % 17

    def hidden_at(self, layer):
        return self.hidden[layer]

    def attention_at(self, layer):
        return self.attention[layer]


def word_spans(text):
    lengths = np.array([len(word) for word in text.split()])
    ends = np.cumsum(lengths + 1) - 1
    return np.stack([ends - lengths, ends], 1)


def unequal_lengths(items, rng):
    """Frames for each item: growing with k, faster for controls, and differing by template."""
    pace = {template: rng.uniform(3, 5) for template in sorted({item.template for item in items})}
    return [
        int(
            (30 + i.k * pace[i.template] * (1.4 if i.family == "control_word" else 1)) * rng.uniform(0.9, 1.1)
        )
        for i in items
    ]


def null_states(kind, rng, width):
    """A function from a length to [frame, width] states that hold no count."""
    if kind == "white":
        return lambda frames: rng.standard_normal((frames, width))
    if kind == "autocorrelated":
        from scipy.signal import lfilter

        return lambda frames: lfilter([1], [1, -0.9], rng.standard_normal((frames + 50, width)), axis=0)[50:]
    # A position code whose own rank drifts along the take, as real ones may.
    place = np.arange(1, 2000)[:, None]
    code = np.sin(place**0.8 * np.geomspace(0.003, 2, width) + rng.uniform(0, 7, width))
    return lambda frames: code[:frames] + 0.02 * rng.standard_normal((frames, width))


NULLS = ["white", "autocorrelated", "position"]


def within_nominal(alarms, trials, rate=0.05):
    """False if this many false alarms would be a 1-in-100 event at the nominal rate."""
    from scipy.stats import binom

    return alarms <= binom.ppf(0.99, trials, rate)
