"""The 180 core items of "Repetition, Not Length" (Borodin, Kudryavtsev, Maslov and Mkrtchian)."""

from collections.abc import Iterator, Sequence

from mechinterp.stimuli.item import Carrier, Item, StimulusSet, cycle

WORD_COUNTS = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32)
SENTENCE_COUNTS = (1, 2, 3, 4, 6, 8, 12, 16)
TWISTER_COUNTS = (1, 2, 4)

_SLOTS = {
    "t1": ("The dog was", "very", "big and it ran across the field."),
    "t2": ("She said", "no", "to the offer and then left the room."),
    "t3": ("He walked", "far", "into the forest before turning back."),
    "t4": ("The light was", "blue", "before the storm arrived."),
    "t5": ("The runner moved", "quick", "along the narrow path."),
    "t6": ("They were", "really", "tired after the long journey."),
}
_FILLERS = {
    "t1": "quite really truly fairly rather somewhat extremely notably",
    "t2": "yes maybe sure fine okay well right hmm",
    "t3": "deep fast long wide high low near past",
    "t4": "green bright pale dim warm cold sharp soft",
    "t5": "swift smooth steady light sharp loose tight clean",
    "t6": "truly quite very rather deeply clearly plainly surely",
}
CARRIERS = {name: Carrier(name, *slot, pool=tuple(_FILLERS[name].split())) for name, slot in _SLOTS.items()}

_SENTENCES = {
    "s1": ("The bell rang twice.", "bell"),
    "s2": ("He counted the stones.", "stones"),
    "s3": ("Rain fell on the roof.", "rain"),
    "s4": ("The door stayed open.", "door"),
}
_TWISTERS = {  # sentence, target, targets in one copy
    "w1": ("She sells sea shells by the sea shore.", "sea", 2),
    "w2": ("Peter Piper picked a peck of pickled peppers.", "peck", 1),
    "w3": ("How much wood would a woodchuck chuck.", "chuck", 1),
    "w4": ("Red lorry yellow lorry red lorry yellow lorry.", "lorry", 4),
    "w5": ("The sixth sick sheikh's sixth sheep is sick.", "sixth", 2),
    "w6": ("Six slick slim sycamore saplings.", "s", 0),
    "w7": ("Fresh French fried fly fritters.", "fr", 0),
    "w8": ("Truly rural truly rural truly rural.", "rural", 3),
}
_NUMBERS = {  # each phrase starts with its target
    "n01": "six hundred sixty six thousand six hundred sixty six",
    "n02": "seven hundred seventy seven thousand seven hundred seventy seven",
    "n03": "nine hundred ninety nine thousand nine hundred ninety nine",
    "n04": "three hundred thirty three thousand three hundred thirty three",
    "n05": "six hundred sixty six million six hundred sixty six thousand six hundred sixty six",
    "n06": "eight hundred eighty eight thousand eight hundred eighty eight",
    "n07": "five hundred fifty five",
    "n08": "four hundred forty four",
    "n09": "two hundred twenty two million two hundred twenty two thousand two hundred twenty two",
    "n10": "one hundred eleven thousand one hundred eleven",
}


def word_items(carrier: Carrier, counts: Sequence[int]) -> Iterator[Item]:
    """The repeated item at each count, then the cycled controls."""
    for k in counts:
        yield carrier.item(carrier.item_id("wr", k), [carrier.target] * k)
    for k in counts:
        if k > 1 and carrier.pool:
            yield carrier.item(carrier.item_id("ct", k), cycle(carrier.pool, k))


def sentence_items(template: str, sentence: str, target: str, counts: Sequence[int]) -> Iterator[Item]:
    for k in counts:
        text = " ".join([sentence] * k)
        item_id = f"sr_{template}_k{k:02d}"
        yield Item(item_id, "sentence_rep", template, text, k, target, k, (target,) * k)


def core_items() -> Iterator[Item]:
    for carrier in CARRIERS.values():
        yield from word_items(carrier, WORD_COUNTS)
    for template, (sentence, target) in _SENTENCES.items():
        yield from sentence_items(template, sentence, target, SENTENCE_COUNTS)
    for template, (sentence, target, per_copy) in _TWISTERS.items():
        for k in TWISTER_COUNTS:
            text = " ".join([sentence] * k)
            yield Item(f"tw_{template}_k{k}", "twisters", template, text, k, target, per_copy * k, ())
    for template, phrase in _NUMBERS.items():
        words = phrase.split()
        target, k = words[0], words.count(words[0])
        text = f"{phrase.capitalize()}."
        yield Item(f"nm_{template}", "numbers", template, text, k, target, k, (target,) * k)


CORE = StimulusSet(core_items, language="en")
