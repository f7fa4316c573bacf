import numpy as np
import pandas as pd
import pytest
import torch
from scipy import linalg, stats

import mechinterp as mi
from mechinterp.analysis.result import Result
from mechinterp.experiments.jacobian import JACOBIAN
from mechinterp.experiments.rank import RANK, capacity, rank_layers, whole_take_gain
from mechinterp.method import DEFAULT, PAPER
from tests.synthetic import NULLS, Stored, null_states, table, take, unequal_lengths, within_nominal

ITEMS = mi.items(families=["word_rep", "control_word"], counts=[2, 4, 8, 16, 32])
TAKES = table([take(item) for item in ITEMS])


def analyse(states_of, rng, method=DEFAULT, items=ITEMS):
    """`states_of(item, frames)` gives one layer's states."""
    takes = TAKES[TAKES.item_id.isin([item.id for item in items])].assign(frames=unequal_lengths(items, rng))
    store = {
        t: Stored(states_of(i, n)[None]) for t, i, n in zip(takes.take_id, items, takes.frames, strict=True)
    }
    return capacity(takes, store, method)


@pytest.mark.parametrize("shape", [(40, 300), (300, 40), (64, 64), (2, 5)])
def test_effective_rank_equals_the_svd(shape):
    rng = np.random.default_rng(0)
    hidden = (25_000 + rng.standard_normal(shape) * np.geomspace(100, 0.1, shape[1])).astype(np.float32)
    expected = np.exp(stats.entropy(linalg.svdvals(hidden - hidden.mean(0, dtype=float))))
    assert mi.effective_rank(hidden) == pytest.approx(expected, rel=1e-5)
    assert mi.effective_rank(torch.tensor(hidden, requires_grad=True)) == mi.effective_rank(hidden)


@pytest.mark.parametrize("r", [1, 7, 31])
def test_r_equal_singular_values_give_r(r):
    right = linalg.orth(np.random.default_rng(r).standard_normal((200, r)))
    assert mi.effective_rank(linalg.hadamard(64)[:, 1 : r + 1] @ right.T) == pytest.approx(r)


def test_constant_states_have_no_rank_and_bad_ones_are_refused():
    assert np.isnan(mi.effective_rank(np.full((30, 4), 0.1)))
    for bad, message in (np.ones((2, 3, 4)), r"\[frame, width\]"), (np.full((3, 3), np.nan), "NaN"):
        with pytest.raises(mi.UserError, match=message):
            mi.effective_rank(bad)


@pytest.mark.parametrize(
    ("depth", "stride", "expected"),
    [(16, 1, [10, 15]), (28, 2, [18, 27]), (32, 4, [20, 31]), (28, 3, [18, 27]), (30, 3, [29])],
)
def test_the_published_rank_layers(depth, stride, expected):
    assert rank_layers(sorted({*range(0, depth, stride), depth - 1})) == expected


def test_a_planted_gain_is_recovered():
    rng = np.random.default_rng(0)

    def states(item, frames):
        rank = round(3 + 2 * np.log(item.k)) if item.family == "control_word" else 3
        return np.pad(rng.standard_normal((frames, rank)), ((0, 0), (0, 16 - rank)))

    summary = analyse(states, rng).summary
    assert (summary["repeated_gain"], summary["control_gain"]) == pytest.approx((0, 2), abs=0.25)
    assert 0 < summary["low"] < summary["gap"] < summary["high"]
    assert abs(summary["ratios"]["raw"]) < 0.1


@pytest.mark.parametrize("kind", NULLS)
def test_duration_alone_gives_no_gain_though_the_papers_method_finds_one(kind):
    rng, trials, alarms = np.random.default_rng(0), 60, np.zeros(3)
    for _ in range(trials):
        draw = null_states(kind, rng, 48)
        result = analyse(lambda item, frames, draw=draw: draw(frames), rng)
        limits = pd.concat([result.tables["rank_gain"], pd.DataFrame([result.summary])])
        alarms += ((limits.low > 0) | (limits.high < 0)).to_numpy()
    assert all(within_nominal(count, trials) for count in alarms)
    assert (analyse(lambda item, frames: draw(frames), rng, PAPER).tables["rank_gain"].low > 0).all()


def test_the_adjusted_gain_equals_a_multiple_regression():
    rng = np.random.default_rng(0)
    rows = pd.DataFrame({"k": rng.choice([2, 4, 8, 16], 40), "frames": rng.integers(30, 300, 40)})
    rows["whole"] = 3 * np.log(rows.k) + 0.1 * rows.frames
    assert whole_take_gain(rows, ["frames"]) == pytest.approx(3)
    assert np.isnan(whole_take_gain(rows.assign(frames=np.log(rows.k)), ["frames"]))


def test_too_little_data_gives_a_reason_and_bad_states_are_counted():
    rng = np.random.default_rng(0)

    def noise(item, frames):
        return rng.standard_normal((frames, 8)) * (np.nan if item.id == "wr_far_t3_k08" else 1)

    few_counts = analyse(noise, rng, items=[item for item in ITEMS if item.k <= 8]).summary
    assert np.isnan(few_counts["gap"])
    assert "4 distinct k" in few_counts["reason"]
    two_templates = analyse(noise, rng, items=[item for item in ITEMS if item.template < "t3"]).summary
    assert np.isnan(two_templates["low"])
    assert two_templates["verdict"] == "not estimated"
    whole = analyse(noise, rng).summary
    assert whole["constant_or_not_finite"] == 1
    assert np.isfinite(whole["low"])


def test_the_published_capacity_gaps_pool_to_the_published_mean():
    runs = {str(gap): Result(summary={"rank": {"gap": gap}}) for gap in [38.5, 46.5, 30.5, 14.0, 8.1, 10.7]}
    pooled = RANK.pool(runs, PAPER).summary | JACOBIAN.pool(runs, PAPER).summary
    assert [pooled["capacity"][key] for key in ("mean", "low", "high")] == pytest.approx(
        [24.7, 13.7, 36.5], abs=0.45
    )
    assert "needs 2 checkpoints" in pooled["q"]["reason"]
