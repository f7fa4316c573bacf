"""Finding runs in a text, and the two rewrites of it. No model is needed."""

import random
import time

import pytest

import mechinterp as mi
from mechinterp.repair.repeats import reading_of
from mechinterp.repair.treadmill import shortened
from mechinterp.repair.words import words_in


def runs_by_search(words):
    found, at = [], 0
    while at < len(words):
        for period in range(1, 13):
            unit, copies = words[at : at + period], 1
            while len(unit) == period and words[at + copies * period :][:period] == unit:
                copies += 1
            if copies > 3:
                found.append((at, period, copies))
                at += copies * period - 1
                break
        at += 1
    return found


def random_text(seed):
    """Its words, and the same under random case and punctuation."""
    rng, words = random.Random(seed), []
    for _ in range(rng.randint(1, 4)):
        words += rng.choices(
            ["a", "no", "don't", "été"], k=rng.choice([1, 1, 2, 3, 7, 12, 13])
        ) * rng.randint(1, 7)
    forms = "{} ", "{} ", "{}, ", "{}-", "{}.\n", "({}) ", "\u201c{}!\u201d "
    return words, "".join(rng.choice(forms).format(rng.choice([x, x.upper(), x.title()])) for x in words)


def test_runs_and_rewrites_agree_with_a_plain_search():
    with_runs = 0
    for words, text in map(random_text, range(100)):
        reading = reading_of(text, aloud=True)
        assert reading.runs == runs_by_search(words), text
        with_runs += bool(reading.runs)

        pieces = mi.split(text)
        assert "".join("".join(pieces).split()) == "".join(text.split())
        assert len(pieces) >= 1 + sum((run.copies - 1) // 2 for run in reading.runs)
        assert not any(runs_by_search([x.key for x in words_in(piece)]) for piece in pieces)
        assert all(piece.count("(") == piece.count(")") for piece in pieces)

        shown = shortened(reading)
        assert shown.words == reading_of(shown.text, aloud=True).words
        said = [word.key for word in shown.words]
        for first, period, copies in reversed(shown.runs):
            said[first:first] = said[first : first + period] * (copies - 2)
        assert said == words
    assert 50 < with_runs < 100


@pytest.mark.parametrize(
    ("text", "pieces"),
    [
        ("It was very, Very very VERY very big.", ["It was very, Very", "very VERY", "very big."]),
        ("Dial 5 5 5 5.", ["Dial 5 5", "5 5."]),
        ("Dial 0777712.", ["Dial 0 7 7", "7 7 1 2."]),
        ("About 3.33333 kg", ["About 3.3 3 3", "3 3 kg"]),
        ("0,000001", ["0,0 0 0", "0 0 1"]),
        ("999 999 999 999", ["999 999", "999 999"]),
        ("1 + 1 + 1 + 1 + 2", ["1 + 1 +", "1 + 1 + 2"]),
        ("他说哈哈哈哈哈。", ["他说哈哈", "哈哈", "哈。"]),
        ("「はい」「はい」「はい」「はい」", ["「はい」「はい」", "「はい」「はい」"]),
        ("So no no no no. " * 4, ["So no no", "no no. So no no", "no no."] * 2),
        ("$9.99, $9.99, $9.99, $9.99", ["$9.99, $9.99,", "$9.99, $9.99"]),
        ("1.99 9.99 9.99 9.99 9.99", ["1.99 9.99 9.99", "9.99 9.99"]),
        ("-5, -5, -5, -5", ["-5, -5,", "-5, -5"]),
        ("5-5-5-5", ["5-5-", "5-5"]),
        ("ดีดีดีดี", ["ดีดี", "ดีดี"]),
        ("नहीं नहीं नहीं नहीं", ["नहीं नहीं", "नहीं नहीं"]),
    ],
)
def test_what_makes_a_run(text, pieces):
    assert mi.split(text) == pieces


@pytest.mark.parametrize(
    "text",
    [
        "no no no", "It costs 10000.", "7777777", "1,000,000,000,000,000", "1 000 000 000 000",
        "1.000.000.000.000", "1,00,00,00,00,000", "10000.00", "10000th", "A00000", "有10000个",
        "Soooooo good", "a ***** b", "!!!!!!", "1 + 1 - 2 * 1 / 1 = 1",
        "Room 007, 0.25 kg", "At 10:00:00", "USD1,000,000", "Rp1.000.000", "R1 000 000",
        "1\uff0c000\uff0c000元",
        "5, 5, -5, 5, 5.", "On 2022-02-02 02:02:02", "11-11-11 11:11", "8.8.8.8",
    ],
)  # fmt: skip
def test_what_does_not(text):
    assert mi.split(text) == [text]


def test_time_grows_with_the_length_and_no_faster():
    def seconds(count):
        text = (
            "0" * count
            + " "
            + "11," * count
            + "999 " * count
            + "".join(f"w{i} x x x x " for i in range(count // 5))
        )
        start = time.process_time()
        mi.split(text), shortened(reading_of(text, aloud=False))
        return time.process_time() - start

    assert seconds(5000) < 30 * seconds(500)


def test_the_command_prints_a_piece_a_line(cli):
    assert cli("split", "[b]So\nno no no no[/b]") == (0, "[b]So no no\nno no[/b]\n", "")
    assert cli("split", " ")[0] == cli("split", "caf\udce9")[0] == 2
