import numpy as np
import pandas as pd
import pytest

import mechinterp as mi
from mechinterp.analysis import horizon, period
from mechinterp.analysis.behavior import behavior
from mechinterp.analysis.decoding import decoding
from mechinterp.analysis.selection import flagged
from mechinterp.experiments.likelihood import cross_entropies, likelihood
from mechinterp.method import DEFAULT, PAPER
from mechinterp.tools.gate import paired_drop
from tests.synthetic import WORD_ITEMS, table, take, with_rates, within_nominal

LADDER = np.array([6.0, 8, 12, 16, 24, 32])


def test_the_published_horizon_fit():
    fit = horizon.horizon_fit(LADDER, np.array([5.0, 7, 11, 15, 24, 30]), PAPER)
    names = ["constant_error", "slope", "proportional_error", "horizon", "soft_horizon_error"]
    assert [fit[name] for name in names] == pytest.approx([485.33, 0.94952, 2.6495, 278.19, 3.5808], rel=3e-5)
    assert fit["verdict"] == "proportional"


def test_the_edge_of_the_search_is_not_a_horizon():
    assert horizon.horizon_fit(LADDER, LADDER, PAPER)["horizon"] == 640
    assert np.isnan(horizon.horizon_fit(LADDER, LADDER)["horizon"])
    assert horizon.horizon_fit(LADDER, 20 * -np.expm1(-LADDER / 20))["horizon"] == pytest.approx(20, abs=0.8)
    assert "needs 4" in horizon.horizon_fit(LADDER[:3], LADDER[:3])["verdict"]


def test_the_extension_recovers_each_arms_horizon():
    takes = []
    for item in mi.items(["core", "extension"], families=["word_rep", "control_word"]):
        limit = 25 if item.family == "word_rep" else 100
        takes.append(take(item, transcript=" ".join(item.units[: round(limit * -np.expm1(-item.k / limit))])))
    assert horizon.extension(table(takes), DEFAULT).summary["ratio"] == pytest.approx(4, rel=0.05)


def test_k_star_stops_at_the_first_failure_unless_the_papers_way():
    takes = [take(i, exact=i.k not in (4, 24, 32), duration_ratio=1.0) for i in WORD_ITEMS]
    assert [horizon.k_star(table(takes, method), method).k_star[0] for method in (DEFAULT, PAPER)] == [
        3,
        16,
    ]


def test_exclusions_are_counted_in_order_and_our_default_keeps_them_as_failures():
    def spoil(item):
        if item.template == "t2":
            return {"transcript": item.text.replace("hmm", "him")}
        if (item.family, item.template) == ("word_rep", "t1"):
            return {"hit_cap": True, "rms": 0.0 if item.k == 32 else 0.1}
        return {}

    takes = [take(i, s, **spoil(i)) for i in WORD_ITEMS for s in range(3)]
    result, papers = (behavior(table(takes, method), method) for method in (DEFAULT, PAPER))
    ours, theirs = result.tables["exclusions"], papers.tables["exclusions"]
    for exclusions in (ours, theirs):
        assert exclusions.repeated_removed.tolist() == [0, 3, 18, 15, 36]
        assert exclusions.control_removed.tolist() == [0, 0, 18, 0, 18]
    assert (ours.applied.tolist(), theirs.applied.all()) == ([True] + [False] * 4, True)
    assert theirs.gap_if_lifted.tolist()[1:4] == pytest.approx([0, -100 * 15 / 108, 0])
    headline = 100 * (93 - 90) / 108
    assert ours.gap_if_lifted.tolist()[1:] == pytest.approx([headline] * 4)
    assert ours.gap_if_applied.tolist() == pytest.approx(
        [headline, 100 * (93 / 108 - 90 / 105), 100 * (1 - 72 / 90), 100 * (93 / 108 - 1), 0]
    )
    summary = result.summary["behavior"]
    assert (summary["paper_gap"], summary["repeated_exact"], summary["repeated_n"]) == (0, 90, 108)
    assert summary["words_missing_from_transcripts"] == ["hmm"]


def test_a_word_that_the_judge_cannot_hear_removes_its_template_from_both_arms():
    rows = flagged(table([take(item) for item in mi.items()]), deaf_to={"okay"})
    assert behavior(rows, DEFAULT).summary["behavior"]["unscorable_templates"] == ["t2", "w6", "w7"]
    assert behavior(rows, DEFAULT).summary["behavior"]["repeated_n"] == 30


def test_the_five_rules_differ_only_where_they_should():
    takes = [
        take(i, transcript=f"{i.text} {i.units[0]}" if i.family == "control_word" else i.text)
        for i in WORD_ITEMS
    ]
    assert behavior(table(takes), PAPER).tables["rules"].gap.tolist() == [0, -100, -100, 0, 0]


def ladder(rates, sets=("period",), rate=None):
    return table(
        with_rates(
            mi.items(sets), rate or (lambda i: rates.get(i.period, 0.9)), np.random.default_rng(0), seeds=12
        )
    )


@pytest.mark.parametrize(
    ("rates", "verdict", "odd"),
    [
        ({1: 0.085, 2: 0.3, 3: 0.55, 4: 0.7, 6: 0.82, 8: 0.96}, "periodicity", "confirmed"),
        ({1: 0.1, 3: 1.0}, "token identity", "refuted"),
        ({}, "no deficit to explain", "no deficit to explain"),
    ],
)
def test_period_verdicts(rates, verdict, odd):
    summary = period.period_ladder(ladder(rates), DEFAULT).summary
    assert (summary["verdict"], summary["odd_periods"]) == (verdict, odd)


def test_the_published_odd_periods_confirm():
    assert period.odd_period_verdict({2: 51.2, 3: 62.3, 4: 75.2, 6: 90.0, 8: 92.9}) == "confirmed"


def test_recovered_fractions():
    def rate(item):
        if item.set == "shuffled":
            return 0.0 if (item.period, item.variant) == (4, "z") else 1.0
        return {"bare": 0.0, "comma": 0.0, "stop": 1.0, "and": 0.3}.get(item.variant, 1.0)

    rows = ladder({}, ("period", "punctuation", "shuffled"), rate)
    marks = period.punctuation(rows, DEFAULT).tables["punctuation"]
    assert marks.recovered.tolist() == pytest.approx([0, 1, 0.3], abs=0.08)
    assert marks.verdict.tolist() == ["falsified", "supported", "partial"]
    assert period.shuffled(rows, DEFAULT).tables["shuffled"].verdict[1] == "supported"
    assert (
        "needs the period set"
        in period.punctuation(rows[rows["set"] != "period"], DEFAULT).summary["verdict"]
    )


def test_decoding_verdicts():
    rng, takes = np.random.default_rng(0), []
    cases = {  # exact rate and redraws in 100 steps, for repeated items and for controls
        "": (0.2, 0, 0.9, 0, "the gap remains"),
        "greedy": (1.0, 0, 1.0, 0, "no gap shown"),
        "penalty=5": (0.1, 0, 0.1, 0, "uninformative: the controls collapsed"),
        "repetition-aware": (0.1, 49, 1.0, 11, "the gap remains"),
        "repetition-aware=0.2": (0.1, 5, 1.0, 9, "uninformative: the rule fired as often on controls"),
        "repetition-aware=2": (0.1, 0, 1.0, 0, "uninformative: the rule hardly fired"),
    }
    for condition, case in cases.items():
        for item in WORD_ITEMS:
            rate, redraws = case[:2] if item.family == "word_rep" else case[2:4]
            takes.append(take(item, 0, rng.random() < rate, condition=condition, frames=99, redraws=redraws))
    result = decoding(table(takes), DEFAULT).tables["decoding"]
    assert result.verdict.tolist() == [case[-1] for case in cases.values()]
    assert (result.repeated_firing[3], result.control_firing[3]) == (0.49, 0.11)


def test_likelihood_equals_transformers_loss(gpt2):
    items = mi.items(families=["word_rep", "control_word"], counts=[1, 16], templates=["t1", "t3", "t4"])
    texts = cross_entropies(gpt2, items)
    ids = gpt2.tokenizer(items[1].text, return_tensors="pt").input_ids
    assert texts.cross_entropy[1] == pytest.approx(float(gpt2.lm(ids, labels=ids).loss), abs=1e-4)
    result = likelihood(texts)
    assert (len(result.tables["likelihood"]), result.summary["share_positive"]) == (3, 1)


def test_the_gate_keeps_its_false_alarm_rate_and_detects_the_drop_that_it_claims():
    rng, rows = np.random.default_rng(0), table([take(i, s) for i in WORD_ITEMS for s in range(3)])
    rate = np.repeat(rng.beta(4, 1, len(WORD_ITEMS)), 3)

    def sample(share_kept=1.0):
        return rows.assign(exact=rng.random(len(rows)) < rate * share_kept)

    results = [paired_drop(sample(), sample()) for _ in range(200)]
    assert within_nominal(sum(result.worse.any() for result in results), 200)
    claimed = np.mean([result.smallest_detectable_drop[0] for result in results]) / 100
    assert (
        np.mean([paired_drop(sample(), sample(1 - claimed / rate.mean())).worse.any() for _ in range(100)])
        >= 0.8
    )


def test_the_gate_counts_silence_and_loops_as_failures_and_wants_every_item():
    good = table([take(item) for item in WORD_ITEMS])
    looping = table([take(item, hit_cap=item.k == 32) for item in WORD_ITEMS])
    assert not paired_drop(good, good).worse.any()
    assert paired_drop(good, good).smallest_detectable_drop.min() > 5
    assert paired_drop(good[:14], good[:14]).smallest_detectable_drop.max() <= 100
    assert paired_drop(good.assign(exact=good.k == 1), good).smallest_detectable_drop.isna().all()
    assert paired_drop(good, looping).worse.any()
    assert not paired_drop(looping, good).worse.any()
    with pytest.raises(mi.UserError, match="lacks 12 of the baseline's items"):
        paired_drop(good, good[good.k < 32])
    with pytest.raises(mi.UserError, match="mixes several"):
        paired_drop(good, pd.concat([good, good.assign(model="other")]))


def test_the_gate_refuses_missing_takes_and_too_few_items():
    good = table([take(item, seed) for item in WORD_ITEMS for seed in range(3)])
    assert not paired_drop(good, good[good.seed == 0]).worse.any()
    with pytest.raises(mi.UserError, match="lacks takes of 12 items"):
        paired_drop(good, good[(good.seed == 0) | (good.k < 32)])
    with pytest.raises(mi.UserError, match="no drop could ever"):
        paired_drop(good[:12], good[:12])


def test_too_few_templates_is_not_read_as_no_effect():
    items = mi.items(["core", "period"], templates=["t1", "t3"])
    takes = [take(i, exact=i.family != "word_rep", condition=c) for i in items for c in ("", "greedy")]
    summary = behavior(table(takes), DEFAULT).summary
    assert all("not estimated" in summary[name]["verdict"] for name in ("behavior", "period", "decoding"))


def test_items_without_their_twin_are_named():
    rows = table([take(item) for item in WORD_ITEMS if item.id != "ct_far_t3_k08"])
    assert behavior(rows, DEFAULT).summary["behavior"]["unpaired_items"] == ["wr_far_t3_k08"]
