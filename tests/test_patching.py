import json
import shutil
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import mechinterp as mi
from mechinterp.backbones import registry
from mechinterp.experiments.patching import patching_text, procedure
from mechinterp.experiments.patching.alignment import donor_tokens, part_edges
from mechinterp.experiments.patching.design import Design
from mechinterp.experiments.patching.positive_control import carrier_effect
from mechinterp.experiments.patching.settings import Patching, Thresholds
from mechinterp.experiments.patching.verdict import patch_verdict
from mechinterp.method import DEFAULT, PAPER
from mechinterp.runs import paired
from mechinterp.runs.planning import make_plan
from mechinterp.runs.settings import Study
from mechinterp.stats.intervals import bootstrap_median
from tests import counter
from tests.synthetic import ITEMS, word_spans

SMALL = {"frames": [0, counter.FRAMES], "seeds": [0], "doses": [1, 2], "layers": [2]}
FEW = {"seeds": [0], "templates": ["t1", "t3"], "counts": [16]}  # too few for a verdict
KEYS = {"place": "attn.hook_k", "layers": (1, 2), "positions": "text"}

pytestmark = pytest.mark.usefixtures("counter_family")


def prepared(source, folder, patching=SMALL, **settings):
    return mi.prepare(
        out=folder, model=f"counter:{source}", counts=[2], seeds=[0], patching=patching, **settings
    )


@pytest.fixture(scope="module")
def used(tmp_path_factory):
    """A finished experiment on the backbone that reads its count from one coordinate."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(registry.ADAPTERS, "counter", registry.Adapter("tests.counter:Counter"))
        run = prepared("used", tmp_path_factory.mktemp("used"), SMALL | {"layers": None})
        return run, mi.patch_counts(run)


@pytest.fixture
def verdict_of(used):
    """Its rows, and the verdict on any change of them."""
    run, _ = used
    batches = run.folder.records("patching/receivers")
    runs = pd.DataFrame(row | {"batch": label} for label, batch in batches.items() for row in batch["rows"])
    design = Design(paired.PairedTakes(mi.Workspace.on(run)), run.study.table("patching"))
    free = procedure._free_counts(design)
    return (
        runs,
        lambda runs, free=free: patch_verdict(runs, free, 2, 1.0, Thresholds(), DEFAULT).summary,
        free,
    )


def test_the_coordinate_that_holds_the_count_is_a_causal_locus(used):
    run, (summary, cells) = used[0], (used[1].summary, used[1].tables["patching"])
    assert (summary["verdict"], summary["self_patch_exact"], summary["exploratory"]) == (
        "causal locus",
        True,
        False,
    )
    assert summary["share_of_transfer"]["mean"] == pytest.approx(1, abs=0.1)
    assert (summary["ceiling"]["mean"], summary["ceiling"]["steers"]) == (pytest.approx(1, abs=0.1), True)
    assert cells.set_index("kind").share_low["whole-state"] == pytest.approx(summary["ceiling"]["low"])
    design = Design(paired.PairedTakes(mi.Workspace.on(run)), run.study.table("patching"))
    assert abs(design.count_directions("t1", 2)[0, counter.COUNT]) > 0.99


def moving(runs, ceiling, direction):
    """The same rows, had the whole state and every direction gone these shares of the way to the donor."""
    share = np.select(
        [runs.kind == "whole-state", runs.kind.isin(["cross-k", "count"])], [ceiling, direction], 0
    )
    count = (1 + runs.k) * ((1 + runs.donor_k.fillna(0)) / (1 + runs.k)) ** share - 1
    return runs.assign(count=count, transcript=runs.text)


def test_a_whole_state_that_steers_is_a_control_at_its_own_block_alone(verdict_of):
    runs, judged, _ = verdict_of
    runs = moving(runs, ceiling=0.9, direction=0)
    here, is_whole = judged(runs), runs.kind == "whole-state"
    assert (here["verdict"], here["positive_control_live"]) == ("readable null", True)
    elsewhere = runs.assign(layer=runs.layer.mask(is_whole, 1))
    wrecking = runs.assign(length=runs.length.mask(is_whole, 9 * runs.length))
    for rows in (elsewhere, wrecking):
        assert judged(rows)["verdict"] == "instrument not shown to work"
    # A take as long as its donor's is not wrecked.
    as_donors = runs.length * runs.donor_text.str.len() / runs.text.str.len()
    assert judged(runs.assign(length=runs.length.mask(is_whole, as_donors)))["ceiling"]["destroyed"] == 0


def test_a_null_must_also_be_small_beside_its_ceiling(verdict_of):
    runs, judged, _ = verdict_of
    wobble = np.where(runs.template == "t3", 0.2, -0.1)  # no effect, and a bound of about 0.2
    high, low = (judged(moving(runs, ceiling, wobble)) for ceiling in (0.9, 0.2))
    assert high["bound"] == low["bound"] < 0.5
    assert (high["verdict"], low["verdict"]) == ("readable null", "underpowered")
    assert (low["positive_control_live"], low["ceiling"]["bound"] > 0.5) == (True, True)
    one_way = judged(moving(runs, np.where(runs.donor_k < runs.k, 0.9, 0), 0))
    assert (one_way["verdict"], one_way["positive_control_live"]) == ("underpowered", False)


def test_a_control_at_one_site_does_not_make_another_live(used, tmp_path, cli):
    # No attention reaches this backbone's states, so its text's keys can do nothing.
    folder = shutil.copytree(used[0].path, tmp_path / "run")
    status, out, _ = cli("patch", folder, "--site", "blocks.2.attn.hook_k@text")
    assert (status, "Instrument not shown to work at the keys of block 2, on the text." in out) == (0, True)
    summary = mi.Run(folder).summary["patching"]
    assert (used[1].summary["positive_control_live"], summary["positive_control_live"]) == (True, False)
    assert (summary["ceiling"]["mean"], summary["self_patch_exact"]) == (0, True)
    assert "site was paper and is now blocks.2.attn.hook_k@text" in summary["exploratory_because"]


def test_the_site_that_explain_found_is_used_and_is_no_forking_path(tmp_path):
    def patched(folder, found, patching, **settings):
        run = prepared("used", tmp_path / folder, FEW | {"doses": [1]} | patching, **settings)
        run.stored_results().add("circuit", mi.Result({}, {"circuit": {"site": found}}), [], True, {})
        return mi.patch_counts(run)

    found, papers = KEYS | {"place": "attn.hook_rot_k"}, "hook_resid_post"
    assert patched("run", None, {}).summary["site"]["place"] == papers
    summary = (result := patched("run", found, {})).summary
    assert (summary["site"], summary["site_from"], summary["exploratory"]) == (KEYS, "explain", False)
    assert "keys of blocks 1+2, on the text, the site that mechinterp explain found" in patching_text(result)
    chosen = patched("run", found, {"site": "paper"}).summary
    assert (chosen["site"]["place"], chosen["site_from"], chosen["exploratory"]) == (
        papers,
        "settings",
        False,
    )
    by_paper = patched("paper", found, {}, method="paper").summary
    assert (by_paper["site"]["place"], by_paper["ceiling"]) == (papers, None)


def test_a_donors_text_is_aligned_by_opening_copies_and_ending():
    def pieces(item):
        """Each word in two tokens."""
        spans = np.array([x for a, b in word_spans(item.text) for x in ((a, a + 1), (a + 1, b))])
        return np.array([item.text[a:b] for a, b in spans]), part_edges(item, spans)

    (short, of_short), (long, of_long) = (pieces(ITEMS[f"wr_very_t1_k{k:02d}"]) for k in (3, 8))
    assert long[donor_tokens(of_short, of_long)].tolist() == short.tolist()
    assert short[donor_tokens(of_long, of_short)].tolist() == long.tolist()
    assert (donor_tokens(of_short, of_long)[6:12:2] // 2 - 3).tolist() == [0, 6, 7]
    assert (donor_tokens(of_long, of_short)[6:22:2] // 2 - 3).tolist() == [0, 0, 0, 0, 1, 1, 1, 2]
    with pytest.raises(mi.UserError, match="every copy"):
        pieces(replace(ITEMS["wr_very_t1_k03"], units=("very",) * 4))


def test_the_demos_text_keys_carry_a_donors_count(tmp_path, demo):
    run = mi.Run(tmp_path, make_plan(Study.of({"model": "demo"}), demo, mi.items(counts=[2]), []), demo)
    takes = SimpleNamespace(work=run, model=demo)  # a site on the text needs none
    design = Design(takes, Patching(site="blocks.3.attn.hook_k@text"))
    item, edits = design.item("word_rep", "t1", 16), []
    for row, condition in enumerate([*design.baseline_and_self(item), *design.ceiling_conditions(item, 7)]):
        edits += [replace(edit, take=row) for edit in condition.edits]
    made = mi.generate(demo, [item.text] * 4, 7, 400, edits=edits)
    own, same, fewer, more = (mi.true_words(demo, take).count("very") for take in made)
    assert fewer + 4 < own == same < more - 8


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_decodable_but_unused_copy_is_a_null(tmp_path, dtype):
    mi.patch_counts(prepared("unused", tmp_path, dtype=dtype))
    summary = json.loads((tmp_path / "results" / "summary.json").read_text())["patching"]
    assert summary["verdict"] == "readable null"
    assert summary["positive_control_live"] is summary["self_patch_exact"] is True
    assert 0 < summary["bound"] < 0.5
    assert "nor is the whole state shown to move the count" in summary["reason"]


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
    result = mi.patch_counts(prepared("used", tmp_path, SMALL | FEW | {"protocol": "resume"}))
    assert not result.tables["patching_runs"].changed.any()


def test_it_resumes_and_changed_thresholds_make_it_exploratory(tmp_path, monkeypatch):
    three = SMALL | {"counts": [16]}
    outcomes, calls = paired.PairedTakes.compare, []

    def failing_once(*arguments):
        calls.append(1)
        if len(calls) == 5:
            raise KeyboardInterrupt
        return outcomes(*arguments)

    unbroken = mi.patch_counts(prepared("unused", tmp_path / "unbroken", three))
    monkeypatch.setattr(paired.PairedTakes, "compare", failing_once)
    with pytest.raises(KeyboardInterrupt):
        mi.patch_counts(prepared("unused", tmp_path / "run", three))
    resumed = mi.patch_counts(prepared("unused", tmp_path / "run", three))
    assert len(calls) == 9 + 1
    pd.testing.assert_frame_equal(resumed.tables["patching_runs"], unbroken.tables["patching_runs"])

    strict = mi.patch_counts(
        prepared("unused", tmp_path / "run", three | {"thresholds": {"bound": 0.01}})
    ).summary
    assert (len(calls), strict["verdict"]) == (10, "underpowered")
    assert strict["exploratory_because"] == ["bound was 0.5 and is now 0.01"]
    assert strict["runs_needed"] > 6
    with pytest.raises(mi.UserError, match="of other settings"):
        _ = prepared("unused", tmp_path / "run", three | {"layers": [0]}).summary


def test_short_donors_are_flagged_and_bad_settings_named(tmp_path):
    result = mi.patch_counts(prepared("used", tmp_path, SMALL | FEW | {"frames": [0, 9], "doses": [1]}))
    assert result.tables["patching_runs"].query("kind == 'cross-k'").donor_short.all()
    for change, message in [
        ({"layers": [7]}, "out of range"),
        ({"counts": [5]}, "k = 5"),
        ({"frames": [4, 2]}, "frames"),
        ({"dose": [1]}, "'doses'"),
        ({"site": "keys"}, "written like"),
        ({"site": "attn.hook_kk"}, "Did you mean 'attn.hook_k'"),
        ({"site": "attn.hook_pattern"}, "no direction fits"),
        ({"site": "blocks.1.attn.hook_k"}, "Remove layers"),
        ({"site": "attn.hook_k@text"}, "Remove frames"),
    ]:
        with pytest.raises(mi.UserError, match=message):
            mi.patch_counts(prepared("used", tmp_path / "other", SMALL | change))


def test_a_self_patch_that_writes_anything_stops_the_verdict(used, verdict_of):
    runs, judged, free = verdict_of
    assert judged(runs)["bound"] == used[1].summary["bound"]
    broken = judged(runs.assign(largest_write=1e-9))
    assert (broken["verdict"], broken["positive_control_live"]) == ("pipeline inconclusive", False)
    assert np.isnan(judged(runs, free.assign(count=7))["bound"])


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
    on_text = mi.sweep(run, [1], site="attn.hook_v@text", **FEW).tables["conditions"]
    assert (on_text.window[0], on_text.runs[0], on_text.changed[0]) == ("text", 4, 0)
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
