import numpy as np
import pandas as pd
import pytest
from scipy import special, stats

import mechinterp as mi
from mechinterp.experiments.flatness.correlation import flatness_analysis
from mechinterp.experiments.flatness.pointing import pointing
from mechinterp.method import DEFAULT, PAPER
from mechinterp.stats.correlation import fisher_interval, pooled_z
from tests.synthetic import (
    ITEMS,
    NULLS,
    Stored,
    null_states,
    table,
    take,
    unequal_lengths,
    within_nominal,
    word_spans,
)

LONG = mi.items(families=["word_rep"], counts=[6, 8, 12, 16])
TAKES = table([take(item, seed) for item in LONG for seed in range(2)])


def test_unit_columns_follow_the_tokenizer(gpt2):
    item = ITEMS["ct_very_t1_k12"]
    columns = mi.unit_columns(item.text, item.units, np.array(gpt2.prompt(item.text).text_spans))
    tokens = gpt2.tokenizer(item.text).input_ids
    assert [gpt2.tokenizer.decode(tokens[c]).strip() for c in columns] == list(item.units)
    text = "Every Very very day very"
    assert mi.unit_columns(text, ["very", "very", "night", "very"], word_spans(text)).tolist() == [1, 2]


def test_uniform_and_sharp_attention():
    np.testing.assert_allclose(mi.flatness(np.full((9, 5), 1e-7)), [-1 / 5, np.log(5), 0], atol=1e-12)
    np.testing.assert_allclose(mi.flatness(np.eye(4)), [-1, 0, -0.75])
    assert np.isnan(mi.flatness(np.zeros((3, 4)))).all()


def test_boundaries_follow_a_moving_centroid_and_otherwise_are_uniform():
    moving = np.repeat(np.eye(9), 10, axis=0)
    frames, method = mi.attention_boundaries(moving, np.array([2, 4, 6]), 3)
    assert method == "attention"
    assert np.abs(frames - [30, 60, 82]).max() <= 1
    frames, method = mi.attention_boundaries(moving, np.array([2, 4]), 2)
    assert (frames.tolist(), method) == ([22, 66], "uniform")


def test_fisher_pooling():
    assert fisher_interval(np.arctanh(0.5869), 42).mapped(np.tanh)[1:3] == pytest.approx(
        (0.354, 0.751), abs=6e-4
    )
    rng, cells = np.random.default_rng(0), np.repeat([0, 1, 2], [5, 9, 3])
    x, y = rng.standard_normal((2, 17))
    z = [np.arctanh(stats.pearsonr(x[cells == c], y[cells == c]).statistic) for c in (0, 1)]
    assert np.ravel(pooled_z(x[:, None], y, cells)) == pytest.approx([np.average(z, weights=[2, 6]), 8])


def analyse(rng, logits_of, method=DEFAULT):
    """`logits_of(frames, columns, error)` gives [head, frame, text] logits. Templates err unequally."""
    tendency = dict(zip(sorted(set(TAKES.template)), rng.uniform(0, 3, 6), strict=True))
    errors = rng.poisson(TAKES.template.map(tendency)).clip(max=5)
    takes = TAKES.assign(count=TAKES.k - errors, count_a=TAKES.k - errors)
    store, items = {}, [ITEMS[item_id] for item_id in takes.item_id]
    for take_id, item, frames, error in zip(
        takes.take_id, items, unequal_lengths(items, rng), errors, strict=True
    ):
        spans = word_spans(item.text)
        store[take_id] = Stored(
            attention=special.softmax(logits_of(frames, len(spans), error), -1)[None], text_spans=spans
        )
    return flatness_analysis(takes, store, ITEMS, method)


def test_a_planted_link_is_found_in_the_average_and_in_its_head():
    rng = np.random.default_rng(0)

    def logits(frames, columns, error):
        return (
            rng.standard_normal((3, frames, columns)) * np.array([0.3, 4 / (1 + error), 0.3])[:, None, None]
        )

    result = analyse(rng, logits)
    assert result.summary["low"] > 0.5
    assert result.summary["held_out_head"]["low"] > 0.5
    assert result.tables["flatness_heads"].r.idxmax() == 1
    assert analyse(rng, logits, PAPER).summary["high"] < 0  # these errors are all under-counts


@pytest.mark.parametrize("kind", NULLS)
def test_attention_unrelated_to_error_raises_few_alarms(kind):
    rng, trials, alarms = np.random.default_rng(0), 40, np.zeros(2)
    for _ in range(trials):
        heads = [null_states(kind, rng, 30) for _ in range(3)]
        summary = analyse(
            rng, lambda n, columns, _, heads=heads: np.stack([h(n)[:, :columns] for h in heads])
        ).summary
        alarms += [part["low"] > 0 or part["high"] < 0 for part in (summary, summary["held_out_head"])]
    assert all(within_nominal(count, trials) for count in alarms)


def test_frames_that_cannot_see_every_unit_are_left_out():
    rng = np.random.default_rng(0)

    def streamed(frames, columns, error):
        return np.where(np.arange(columns) <= np.arange(20)[:, None], 0.0, -np.inf)[None]

    ours, papers = (analyse(rng, streamed, method).tables["flatness_takes"] for method in (DEFAULT, PAPER))
    np.testing.assert_allclose(ours.largest_share, -1 / ours.k)
    assert (papers.largest_share < -1 / papers.k - 0.01)[papers.k == 16].all()


def pointer_takes(rng, planted):
    """Five frames a copy. In seed 1 the pointer stalls on unit 3, so one copy too many is spoken."""
    store, copies = {}, []
    for row in TAKES.itertuples():
        item = ITEMS[row.item_id]
        spans, first = word_spans(item.text), item.text.split().index(item.target)
        path = sorted([*range(item.k), *[2] * row.seed])
        attention = rng.dirichlet(np.ones(len(spans)), (2, 3, 5 * len(path)))
        attention[1, 2, np.arange(5 * len(path)), first + np.repeat(path, 5)] += planted
        store[row.take_id] = Stored(attention=attention, text_spans=spans)
        copies += [(row.take_id, i + 1, 5 * i, 5 * i + 4) for i in range(len(path))]
    takes = TAKES.assign(count=TAKES.k + TAKES.seed, exact=TAKES.seed == 0)
    return takes, store, ITEMS, pd.DataFrame(copies, columns=["take_id", "copy", "first_frame", "last_frame"])


def test_a_planted_pointer_is_ranked_first_and_its_stall_is_located():
    result = pointing(*pointer_takes(np.random.default_rng(0), planted=1.0))
    assert [result.summary[key] for key in ("layer", "head", "lead", "hit_rate")] == [1, 2, 0, 1]
    assert result.summary["slips_per_100_miscounted"] == pytest.approx(
        np.mean(100 / np.array([7, 9, 13, 17]))
    )
    assert result.summary["slips_per_100_exact"] == 0
    slips = result.tables["pointing_slips"]
    assert slips[["copy", "frame", "kind", "to_unit"]].drop_duplicates().to_numpy().tolist() == [
        [4, 15, "stall", 3]
    ]


def test_noise_has_no_pointer():
    for seed in range(10):
        assert (
            "no stored head"
            in pointing(*pointer_takes(np.random.default_rng(seed), planted=0.0)).summary["verdict"]
        )
