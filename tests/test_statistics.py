import numpy as np
import pandas as pd
import pytest
from scipy import stats
from statsmodels.stats.proportion import confint_proportions_2indep

from mechinterp.analysis.gaps import gap_estimate
from mechinterp.analysis.panel import panel
from mechinterp.analysis.selection import word_arms
from mechinterp.analysis.specification import curve_summary, specification_curve
from mechinterp.method import DEFAULT, PAPER
from mechinterp.stats import intervals, regression
from mechinterp.stats.hierarchical import hierarchical_gaps
from mechinterp.stats.tests import holm, sign_flip_p_below, sign_test
from tests.synthetic import (
    ITEMS,
    PUBLISHED,
    WORD_ITEMS,
    published_panel,
    table,
    take,
    with_rates,
    within_nominal,
)


@pytest.fixture(scope="module")
def published():
    return panel(published_panel(), PAPER, bayes=False)


def test_wilson_and_newcombe():
    np.testing.assert_allclose(
        intervals.wilson([83, 90], [457, 90]), [[0.1490, 0.9591], [0.2196, 1]], atol=5e-5
    )
    ours = intervals.newcombe(np.arange(40) < 31, np.arange(25) < 4)
    assert ours[1:3] == pytest.approx(confint_proportions_2indep(31, 40, 4, 25, method="newcomb"), abs=1e-4)


def test_the_jackknife_of_a_mean_is_the_t_interval_and_its_p_value_the_t_test():
    x = np.random.default_rng(0).normal(0.5, 1, 7)
    ours = intervals.jackknife(pd.DataFrame({"g": range(7), "x": x}), "g", lambda rows: rows.x.mean())
    theirs = stats.ttest_1samp(x, 0)
    assert ours[1:3] == pytest.approx(theirs.confidence_interval())
    assert intervals.p_value_of(ours, 7) == pytest.approx(theirs.pvalue)


def test_the_cluster_bootstrap_of_a_mean_matches_scipys():
    x = np.random.default_rng(0).normal(size=6)
    ours = intervals.cluster_bootstrap(
        pd.DataFrame({"g": range(6), "x": x}), "g", lambda rows: rows.x.mean(), 20_000
    )
    theirs = stats.bootstrap([x], np.mean, method="percentile", n_resamples=20_000, rng=1).confidence_interval
    assert ours[1:3] == pytest.approx(theirs, abs=0.02)


def test_sign_tests():
    assert sign_test([1, 2, 3, -1, 0, 4, 5]) == pytest.approx(stats.binomtest(1, 6).pvalue)
    assert sign_test([0, 0]) == 1
    x = np.array([-1, -1, -2 / 3, 1 / 3, -1 / 3, 0, -1, 2 / 3])
    exact = stats.permutation_test([x], np.sum, permutation_type="samples", alternative="less").pvalue
    assert sign_flip_p_below(x) == pytest.approx(exact, abs=0.01)


def test_the_gaps_interval_raises_few_false_alarms_when_templates_differ():
    rng, rows, alarms = (
        np.random.default_rng(0),
        word_arms(table(with_rates(WORD_ITEMS, lambda _: 1, np.random.default_rng(0)))),
        0,
    )
    cell = rows.groupby(["template", "family"]).ngroup()
    for _ in range(300):
        exact = rng.random(len(rows)) < rng.beta(3, 2, 12)[cell]
        alarms += gap_estimate(rows.assign(exact=exact), DEFAULT).excludes_zero
    assert within_nominal(alarms, 300)
    unanimous = gap_estimate(rows, DEFAULT)
    assert unanimous.low < unanimous.value == 0 < unanimous.high


def test_published_checkpoint_gaps_and_their_summary(published):
    assert published.tables["checkpoints"].gap.round(1).tolist() == [78.1, 77.2, 81.4, 92.2, 60.0, 71.1]
    head = published.summary["panel"]
    assert (round(head["pooled_gap"], 1), head["sign_test_p"]) == (76.1, 0.03125)
    mean = head["checkpoint_mean"]
    assert (mean["gap"], mean["low"], mean["high"]) == pytest.approx((76.7, 68.4, 84.4), abs=0.3)
    assert head["verdict"] == "loses count on repeated text"


def test_published_intervals(published):
    six = published.tables["intervals"].set_index("construction")[["gap", "low", "high"]]
    np.testing.assert_allclose(six.loc["t on architecture means"], [75.4, 65.6, 85.2], atol=0.06)
    # The paper's point values for these two are means of the draws; ours is the pooled gap itself.
    np.testing.assert_allclose(six.loc["resampling architectures"], [76.1, 71.1, 79.0], atol=0.06)
    np.testing.assert_allclose(six.loc["resampling checkpoints"], [76.1, 67.2, 84.8], atol=0.4)
    # These depend on k, which the published cells do not give, so they can only come close.
    np.testing.assert_allclose(six.loc["OLS clustered by architecture"], [76.2, 68.7, 83.7], atol=0.5)
    np.testing.assert_allclose(six.loc["OLS clustered by checkpoint"], [76.2, 63.2, 89.2], atol=0.5)
    np.testing.assert_allclose(six.loc["mixed model"], [76.4, 66.6, 86.3], atol=3)


def test_clustered_ols_equals_the_sandwich_formula():
    rng = np.random.default_rng(0)
    rows = pd.DataFrame(
        {"g": rng.integers(4, size=80), "treated": rng.integers(2, size=80), "covariate": rng.random(80)}
    )
    rows["outcome"] = rows.treated * (1 + rows.g) + rng.normal(size=80)
    x = np.column_stack([np.ones(80), rows.treated, rows.covariate])
    bread, beta = np.linalg.inv(x.T @ x), np.linalg.lstsq(x, rows.outcome)[0]
    scores = pd.DataFrame(x * (rows.outcome - x @ beta).to_numpy()[:, None]).groupby(rows.g).sum().to_numpy()
    half = stats.t.ppf(0.975, 3) * np.sqrt((4 / 3 * 79 / 77 * bread @ scores.T @ scores @ bread)[1, 1])
    assert regression.clustered_effect(rows, "g")[:3] == pytest.approx(
        (beta[1], beta[1] - half, beta[1] + half)
    )


def test_holm_is_statsmodels():
    from statsmodels.stats.multitest import multipletests

    p = np.random.default_rng(0).choice([0.001, 0.01, 0.02, 0.3, 0.9], 9)
    np.testing.assert_allclose(holm([*p, np.nan]), multipletests([*p, 1], method="holm")[1])
    assert not len(holm([]))


def test_published_posterior():
    cells = np.array([row[1:] for row in PUBLISHED.values()])
    fit = hierarchical_gaps([row[0] for row in PUBLISHED.values()], cells[:, [0, 2]], cells[:, [1, 3]])
    assert fit.converged.all()
    fit = fit.set_index(["prior_scale", "quantity"])[["mean", "low", "high"]]
    np.testing.assert_allclose(fit.loc[1.0, "log-odds gap"], [4.63, 3.22, 5.98], atol=0.15)
    np.testing.assert_allclose(
        [fit.loc[1.0, f"gap, {a}"]["mean"] for a in ("llasa", "qwen", "xtts")], [79.3, 74.1, 73.7], atol=1.5
    )
    for scale, expected in {1.0: [65.3, 5.9, 93.3], 0.5: [71.7, 26.6, 90.9], 3.0: [52.3, -1.6, 96.1]}.items():
        assert (abs(fit.loc[scale, "gap, unseen"] - expected) <= [1.5, 4, 4]).all()


def test_one_checkpoint_says_which_estimates_it_cannot_make():
    result = panel(table(with_rates(WORD_ITEMS, lambda item: 0.9, np.random.default_rng(0))))
    assert result.tables["intervals"].gap.isna().all()
    assert result.tables["intervals"].reason.str.contains("needs 2").all()
    assert "needs 2 architectures" in result.summary["hierarchical"]["reason"]
    assert result.summary["panel"]["widest_interval"]["construction"] == "templates, pooled"


def test_ablations_never_pool_with_the_panel():
    rng = np.random.default_rng(0)
    plain = with_rates(WORD_ITEMS, lambda item: 0.4 if item.family == "word_rep" else 0.9, rng)
    both = panel(
        table(plain + with_rates(WORD_ITEMS, lambda item: 0, rng, condition="penalty=5")), bayes=False
    )
    for name in ("checkpoints", "specifications", "gaps", "k_star"):
        pd.testing.assert_frame_equal(both.tables[name], panel(table(plain), bayes=False).tables[name])
    assert both.tables["exclusions"].iloc[0].tolist()[:3] == ["ablation", 108, 108]


def test_the_curve_has_420_specifications_that_select_the_right_rows():
    items = WORD_ITEMS + [item for item in ITEMS.values() if item.set == "never-cycled"]
    takes = [
        take(
            i,
            seed,
            i.family == "control_word" or i.k < limit or seed > 0,
            model=model,
            architecture=architecture,
        )
        for model, architecture, limit in [("a1", "a", 12), ("a2", "a", 12), ("b1", "b", 32)]
        for i in items
        for seed in (0, 1)
    ]
    curve = specification_curve(table(takes), PAPER)
    assert curve_summary(curve)[["specifications", "estimated", "positive"]].iloc[0].tolist() == [210] * 3
    gap = curve.set_index(list(curve.columns[:-1])).gap.sort_index()["exact rate", "all exclusions"]
    assert gap[6, "cycled", "first", "checkpoint"] == pytest.approx(100 * (4 + 4 + 1) / 18)
    assert gap[6, "cycled", "first", "architecture"] == pytest.approx(100 * (4 + 1) / 12)
    assert gap[6, "cycled", "all", "pooled"] == pytest.approx(100 * (4 + 4 + 1) / 36)
    assert gap[1, "never-cycled", "first", "pooled"] == pytest.approx(100 * (4 + 4 + 1) / 12)
