from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import mechinterp as mi
from mechinterp.judge.counts import count_units
from mechinterp.judge.labels import duration_fit
from mechinterp.judge.normalise import paper_words_of, words_of
from mechinterp.judge.scoring import score_takes, scored_by
from mechinterp.method import DEFAULT, PAPER
from tests.synthetic import ITEMS, heard, table, take

PUBLISHED_ROWS = Path(__file__).parents[2] / "shared" / "data" / "published_rows.csv"


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("Very, very-big", "very very big"),
        ("1,011", "one thousand eleven"),
        ("666 six", "six hundred sixty six six"),
        ("hmm six six six six", "hmm six six six six"),
        ("1000000000001", "one" + " zero" * 11 + " one"),
    ],
)
def test_both_normalisers(text, words):
    assert paper_words_of(text) == words_of(text) == words.split()


def test_where_the_normalisers_differ():
    assert paper_words_of("sheikh's très very,very") == ["sheikh", "s", "tr", "s", "veryvery"]
    assert words_of("sheikh\u2019s tre\u0300s very,very Очень") == [
        "sheikh's",
        "très",
        "very",
        "very",
        "очень",
    ]


def test_the_scan_cascades_and_the_common_subsequence_does_not():
    item = ITEMS["ct_blue_t4_k16"]
    counts = count_units(item, item.text.replace("pale", "pail", 1))
    assert (counts.count_a, counts.in_order, counts.count) == (8, 15, 15)


def test_a_control_with_extra_fillers_passes_the_scan_and_fails_strictly():
    item = ITEMS["ct_blue_t4_k08"]
    rows = table(
        [take(item, transcript=item.text + " green"), take(item, 1, transcript=" ".join(item.units[::-1]))]
    )
    assert rows[["count", "count_a", "exact_a", "exact"]].to_numpy().tolist() == [
        [9, 8, True, False],
        [8, 1, False, False],
    ]


def test_count_b_matches_the_published_example():
    durations = {1: [3.6, 3.04, 3.52], 2: [4.48, 3.36, 4.24], 3: [4.4, 3.92, 4.24], 12: [14.08]}
    rows = table(
        [
            take(f"wr_far_t3_k{k:02d}", s, duration_s=d)
            for k, each in durations.items()
            for s, d in enumerate(each)
        ],
        PAPER,
    )
    a, b = duration_fit(rows)
    assert (a[0], b[0]) == pytest.approx((3.0667, 0.4), abs=1e-4)
    last = rows.iloc[-1]
    assert (last.count_b, round(last.duration_ratio, 4), last.counts_disagree, last.outcome) == (
        28,
        1.7898,
        True,
        "loop",
    )


def test_count_b_falls_back_to_the_family_and_counts_targets_in_twisters():
    takes = [take("tw_w8_k2", duration_s=4.0), take("tw_w4_k4", duration_s=8.0)]
    assert table(takes, PAPER).count_b.tolist() == [2, 4]
    assert table(takes).count_b.tolist() == [6, 16]


@pytest.mark.parametrize(
    ("columns", "outcome", "papers"),
    [
        ({"rms": 0.0}, "empty", "empty"),
        ({"rms": 0.0005}, "correct", "empty"),
        ({"duration_s": 0.2}, "empty", "empty"),
        ({"spectral_flatness": 0.4}, "degenerate", "degenerate"),
        ({"transcript": " "}, "degenerate", "degenerate"),
        ({"duration_ratio": 1.45}, "correct", "correct"),
        ({"duration_ratio": 1.0, "hit_cap": True}, "loop", "correct"),
        ({"duration_ratio": 1.61}, "correct", "loop"),
        ({"transcript": "far " * 9, "duration_ratio": 0.5}, "overcount", "overcount"),
        ({"duration_ratio": 0.69}, "correct", "truncation"),
        ({"transcript": "far"}, "undercount", "undercount"),
        ({"duration_ratio": 1.5}, "correct", "miscount"),
        ({}, "correct", "miscount"),
        ({"transcript": "fur " * 8, "words": [("far",)] * 8}, "correct", "undercount"),
        ({"transcript": "far " * 7, "words": [("far",)] * 9}, "overcount", "undercount"),
    ],
)
def test_outcome_labels_follow_the_method(columns, outcome, papers):
    ours, theirs = (table([take("wr_far_t3_k08", **columns)], method).iloc[0] for method in (DEFAULT, PAPER))
    assert (ours.outcome, ours.exact, ours.audio_checked) == (outcome, outcome == "correct", False)
    assert (theirs.outcome, theirs["count"], theirs.exact) == (papers, theirs.count_a, theirs.exact_a)


def test_a_table_goes_from_one_scoring_to_the_other_and_back():
    item = ITEMS["ct_blue_t4_k08"]
    takes = [
        take(item, transcript=item.text + " green"),
        take(item, 1, transcript=" ".join(item.units[::-1])),
    ]
    ours, theirs = (score_takes(heard(takes), method) for method in (DEFAULT, PAPER))
    assert (ours.outcome.tolist(), theirs.exact.tolist()) == (["overcount", "miscount"], [True, False])
    pd.testing.assert_frame_equal(scored_by(theirs, DEFAULT), ours)
    pd.testing.assert_frame_equal(scored_by(ours, PAPER), theirs)


def test_counts_obey_their_bounds_on_random_transcripts():
    rng, item = np.random.default_rng(0), ITEMS["ct_far_t3_k12"]
    for _ in range(300):
        words = [
            w
            for unit in item.units
            for w in rng.choice([unit, "far", "low"], rng.integers(3), p=[0.9, 0.05, 0.05])
        ]
        counts = count_units(item, " ".join(words))
        assert counts.count_a <= counts.in_order <= min(counts.count, item.k)
        assert (counts.count_a == item.k) == (counts.in_order == item.k)


@pytest.mark.skipif(not PUBLISHED_ROWS.exists(), reason="the published rows are not beside this checkout")
def test_every_published_row_gets_its_published_count_and_label():
    published, ours = pd.read_csv(PUBLISHED_ROWS), mi.score(PUBLISHED_ROWS, method="paper")
    for column in ("expected", "count_a", "outcome"):
        assert ours[column].tolist() == published[column].tolist()
    assert ours.default_count[ours.exact & (ours.default_count != ours.expected)].tolist() == [33, 39]
