import json

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import mechinterp as mi
from mechinterp.experiments.patching import procedure
from mechinterp.experiments.patching.design import Design
from mechinterp.experiments.patching.positive_control import carrier_effect
from mechinterp.experiments.patching.settings import Thresholds
from mechinterp.experiments.patching.verdict import patch_verdict
from mechinterp.method import DEFAULT, PAPER
from mechinterp.runs import paired
from mechinterp.stats.intervals import bootstrap_median
from tests import counter

SMALL = {"frames": [0, counter.FRAMES], "seeds": [0], "doses": [1, 2]}


pytestmark = pytest.mark.usefixtures("counter_family")


def prepared(source, folder, patching=SMALL, **settings):
    return mi.prepare(
        out=folder, model=f"counter:{source}", counts=[2], seeds=[0], patching=patching, **settings
    )


def test_the_coordinate_that_holds_the_count_is_a_causal_locus(tmp_path):
    run = prepared("used", tmp_path)
    summary = mi.patch_counts(run).summary
    assert (summary["verdict"], summary["self_patch_exact"], summary["exploratory"]) == (
        "causal locus",
        True,
        False,
    )
    assert summary["share_of_transfer"]["mean"] == pytest.approx(1, abs=0.1)
    design = Design(paired.PairedTakes(mi.Workspace.on(run)), run.study.table("patching"))
    assert abs(design.count_directions("t1", 2)[0, counter.COUNT]) > 0.99


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_decodable_but_unused_copy_is_a_null(tmp_path, dtype):
    mi.patch_counts(prepared("unused", tmp_path, dtype=dtype))
    summary = json.loads((tmp_path / "results" / "summary.json").read_text())["patching"]
    assert summary["verdict"] == "readable null"
    assert summary["positive_control_live"] is summary["self_patch_exact"] is True
    assert 0 < summary["bound"] < 0.5


def test_without_a_live_control_there_is_no_null_though_the_paper_gives_one(tmp_path):
    ours, papers = (
        mi.patch_counts(prepared("deaf", tmp_path / m, method=m)).summary for m in ("default", "paper")
    )
    assert (ours["verdict"], ours["positive_control"]["verdict"]) == ("instrument not shown to work", "inert")
    assert (papers["verdict"], papers["bound"], papers["positive_control_live"]) == (
        "readable null",
        0,
        False,
    )


def test_a_patch_that_scrambles_the_count_is_too_disruptive(tmp_path):
    assert mi.patch_counts(prepared("noisy", tmp_path)).summary["verdict"] == "too disruptive"


def test_a_coordinate_that_only_raises_the_count_is_not_a_null(tmp_path):
    summary = mi.patch_counts(prepared("upward", tmp_path)).summary
    assert (summary["verdict"], summary["bound"] > 0.9) == ("moves the count one way", True)


def test_patches_that_were_never_written_are_not_evidence(tmp_path):
    run = prepared("used", tmp_path)
    late = mi.intervene(run, {"late": mi.steer(1, range(50, 60), np.ones(32))}, ["wr_far_t3_k08"], 0).tables[
        "conditions"
    ]
    assert (late.runs[0], late.unpatched[0]) == (0, 1)
    assert late[["shift", "p_value"]].isna().all(axis=None)


def test_every_batch_has_its_own_baseline(tmp_path, monkeypatch):
    monkeypatch.setattr(paired, "_ROWS_AT_ONCE", 2)
    conditions = {str(i): mi.steer(1, range(6), np.zeros(32)) for i in range(5)}
    runs = mi.intervene(prepared("used", tmp_path), conditions, ["wr_far_t3_k08"], 0).tables["runs"]
    assert (runs.batch.nunique(), runs.changed.tolist()) == (3, [False] * 5)


def test_the_resume_protocol_keeps_the_opening_frames(tmp_path):
    # This model decides its count inside the window, so forcing those frames leaves nothing to move.
    result = mi.patch_counts(prepared("used", tmp_path, SMALL | {"protocol": "resume"}))
    assert not result.tables["patching_runs"].changed.any()


def test_it_resumes_and_changed_thresholds_make_it_exploratory(tmp_path, monkeypatch):
    outcomes, calls = paired.PairedTakes.compare, []

    def failing_once(*arguments):
        calls.append(1)
        if len(calls) == 12:
            raise KeyboardInterrupt
        return outcomes(*arguments)

    unbroken = mi.patch_counts(prepared("unused", tmp_path / "unbroken"))
    monkeypatch.setattr(paired.PairedTakes, "compare", failing_once)
    with pytest.raises(KeyboardInterrupt):
        mi.patch_counts(prepared("unused", tmp_path / "run"))
    resumed = mi.patch_counts(prepared("unused", tmp_path / "run"))
    assert len(calls) == 18 + 1
    pd.testing.assert_frame_equal(resumed.tables["patching_runs"], unbroken.tables["patching_runs"])

    strict = mi.patch_counts(
        prepared("unused", tmp_path / "run", SMALL | {"thresholds": {"bound": 0.01}})
    ).summary
    assert (len(calls), strict["verdict"]) == (19, "underpowered")
    assert strict["exploratory_because"] == ["bound was 0.5 and is now 0.01"]
    assert strict["runs_needed"] > 18
    with pytest.raises(mi.UserError, match="of other settings"):
        _ = prepared("unused", tmp_path / "run", SMALL | {"layers": [0]}).summary


def test_short_donors_are_flagged_and_bad_settings_named(tmp_path):
    result = mi.patch_counts(prepared("used", tmp_path, SMALL | {"frames": [0, 9], "doses": [1]}))
    assert result.tables["patching_runs"].query("kind == 'cross-k'").donor_short.all()
    for change, message in [
        ({"layers": [7]}, "out of range"),
        ({"counts": [5]}, "k = 5"),
        ({"frames": [4, 2]}, "frames"),
        ({"dose": [1]}, "'doses'"),
    ]:
        with pytest.raises(mi.UserError, match=message):
            mi.patch_counts(prepared("used", tmp_path / "other", SMALL | change))


def test_a_self_patch_that_writes_anything_stops_the_verdict(tmp_path):
    result = mi.patch_counts(run := prepared("used", tmp_path, SMALL | {"doses": [1]}))
    batches = run.folder.records("patching/receivers")
    runs = pd.DataFrame(row | {"batch": label} for label, batch in batches.items() for row in batch["rows"])
    free = procedure._free_counts(
        Design(paired.PairedTakes(mi.Workspace.on(run)), run.study.table("patching"))
    )
    assert (
        patch_verdict(runs, free, 2, 1.0, Thresholds(), DEFAULT).summary["bound"] == result.summary["bound"]
    )
    broken = patch_verdict(runs.assign(largest_write=1e-9), free, 2, 1.0, Thresholds(), DEFAULT).summary
    assert (broken["verdict"], broken["positive_control_live"]) == ("pipeline inconclusive", False)
    flat = patch_verdict(runs, free.assign(count=7), 2, 1.0, Thresholds(), DEFAULT).summary
    assert np.isnan(flat["bound"])


def test_damage_alone_is_not_steering_by_our_measure():
    receiver, donor = (
        counter.CARRIERS[t].item("", [counter.CARRIERS[t].target] * 8).text for t in ("t1", "t3")
    )
    row = pd.Series(
        {
            "text": receiver,
            "donor_text": donor,
            "baseline_transcript": receiver,
            "transcript": "the dog was x y z",
        }
    )
    assert carrier_effect(row, PAPER) > 0.5
    assert carrier_effect(row, DEFAULT) == 0
    assert carrier_effect(row.replace("the dog was x y z", donor), DEFAULT) == 1


def test_sweeps_and_other_edits_use_the_same_path(tmp_path):
    run = prepared("used", tmp_path)
    windows = [range(0, 6), range(0, 1)]
    for rank in (None, 2):
        cells = mi.sweep(run, [0, 3], windows, rank).tables["conditions"].set_index("window")
        assert (cells.low["0 to 6"] > 0.4).all()
        assert (cells["shift"]["0 to 1"].abs() < 0.05).all()
    doubling = mi.steer(1, range(6), np.eye(counter.WIDTH)[counter.COUNT])
    table = mi.intervene(
        run, {"double": doubling, "nothing": lambda item, seed: mi.steer(1, range(6), np.zeros(32))}
    ).tables["conditions"]
    assert table["shift"].tolist() == pytest.approx([np.log(2), 0], abs=0.05)
    assert table.changed.tolist() == [1, 0]


def test_the_command_on_the_demo_model_keeps_other_results(tmp_path, cli):
    small = {"counts": [4], "seeds": [0], "doses": [1], "layers": [2], "templates": ["t1", "t3"]}
    run = mi.run(
        out=tmp_path,
        model="demo",
        seeds=[0],
        templates=["t1"],
        counts=[2],
        analyses=["behavior"],
        patching=small,
    )
    status, out, _ = cli("patch", tmp_path)
    assert (status, "Patching: Underpowered" in out) == (0, True)
    assert cli("analyze", tmp_path)[0] == 0
    assert run.summary["patching"]["self_patch_exact"]
    assert {"behavior", "patching"} <= run.results.keys()
    # Identical outputs were judged once.
    assert len(list(tmp_path.glob("patching/audio/*"))) < len(run.results["patching_runs"])


def test_the_default_bound_is_the_t_interval_and_covers():
    rng = np.random.default_rng(0)
    x = rng.normal(-0.05, 0.2, 36)
    assert mi.equivalence_bound(x, 0.7) == pytest.approx(
        max(np.abs(stats.ttest_1samp(x, 0).confidence_interval(0.9))) / 0.7
    )
    for share in (0.03, 0.1, 0.33):
        bounds = [mi.equivalence_bound(rng.random(36) < share, 1.0) for _ in range(300)]
        assert np.mean(np.array(bounds) >= share) >= 0.88
    repeated = np.repeat(x[:9], 4)
    assert mi.equivalence_bound(repeated, 1, groups=np.repeat(range(9), 4)) == pytest.approx(
        mi.equivalence_bound(x[:9], 1)
    )


def test_the_median_certifies_a_false_null_and_the_mean_does_not():
    shifts = np.r_[np.full(12, 0.7), np.zeros(24)]
    assert mi.equivalence_bound(shifts, 0.7, method="paper") == 0
    assert mi.equivalence_bound(shifts, 0.7) > 1 / 3
    x = np.random.default_rng(0).normal(size=30)
    theirs = stats.bootstrap(
        [x], np.median, confidence_level=0.9, method="percentile", n_resamples=20_000, rng=1
    )
    assert bootstrap_median(x, 20_000, 0.9)[1:3] == pytest.approx(theirs.confidence_interval, abs=0.03)
    with pytest.raises(mi.UserError, match="positive"):
        mi.equivalence_bound(shifts, 0)
