"""`explain`, on planted truths and on the demo model."""

import json

import numpy as np
import pandas as pd
import pytest

import mechinterp as mi
from mechinterp.backbones.demo.adapter import DemoBackbone
from mechinterp.experiments.circuit import procedure, verdict
from mechinterp.judge.records import Hearing, Word
from mechinterp.runs import making
from mechinterp.runs.stages import judge, synthesize
from tests.conftest import DEVICES

pytestmark = pytest.mark.usefixtures("counter_family")
TINY = {"seeds": [0], "templates": ["t1"], "counts": [2], "analyses": ["behavior"]}


def judged(model, folder, **settings):
    synthesize.synthesize(work := mi.Workspace.on(mi.prepare(out=folder, model=model, **TINY | settings)))
    judge.judge(work)
    return work.reader()


@pytest.mark.parametrize(("clock", "expected"), [(1, "keeps time"), (0, "keeps a counter"), (0.5, "mixed")])
def test_planted_clocks_and_counters_are_told_apart(clock, expected, tmp_path):
    summary = mi.explain(judged(f"tally:{clock}", tmp_path)).summary
    assert (summary["verdict"], summary["searched_by"]) == (expected, "the exit decision")
    assert summary["clock"]["share"] == pytest.approx(clock, abs=0.15)
    assert summary["counter"]["share"] == pytest.approx(1 - clock, abs=0.15)
    assert not {*summary["searched"]} & {*summary["confirmed_on"]}


@pytest.mark.parametrize(("source", "expected"), [("used", "keeps a counter"), ("unused", "not found")])
def test_a_count_coordinate_is_found_without_word_times_only_if_it_is_used(source, expected, tmp_path):
    summary = mi.explain(judged(f"counter:{source}", tmp_path)).summary
    assert (summary["verdict"], summary["searched_by"]) == (expected, "free generation")
    assert (summary["site"] is None) == (source == "unused")


def test_without_word_times_a_clock_is_still_a_clock(tmp_path, monkeypatch):
    monkeypatch.setattr(making, "timed_words", lambda *_: [])
    summary = mi.explain(judged("tally:1", tmp_path)).summary
    assert (summary["verdict"], summary["counter"]) == ("keeps time", None)
    assert set(summary["frames_a_copy"].values()) == {2} and "word times" in summary["reason"]


def test_a_greedy_models_seeds_count_once(tmp_path, monkeypatch):
    monkeypatch.setattr("tests.tally.Tally.sampling", mi.Sampling(temperature=0))
    result = mi.explain(judged("tally:1", tmp_path))
    assert result.summary["verdict"] == "keeps time" and set(result.tables["circuit"].takes) == {3}


def test_random_weights_have_no_mechanism(checkpoints, tmp_path, cli):
    judged(checkpoints["llama"], tmp_path)
    status, printed, _ = cli("explain", tmp_path)
    assert status == 0 and "Not found" in printed
    assert mi.Run(tmp_path).summary["circuit"]["reading_heads"] == []


def test_noise_and_damage_are_seldom_called_a_mechanism():
    rng, asked = np.random.default_rng(0), np.tile([-3, -1, 1, 3], 9)
    takes = pd.DataFrame({"asked": asked, "batch": np.arange(36) // 4, "mechanism": "clock"})
    assert sum(verdict.is_shown(takes.assign(got=rng.normal(0, 3, 36))) for _ in range(20)) <= 1
    assert not verdict.is_shown(takes.assign(got=asked.clip(0)))
    assert verdict.is_shown(takes.assign(got=0.5 * asked + rng.normal(0, 0.5, 36)))


@pytest.fixture
def codes_for_audio(monkeypatch, demo):
    """Clips hold the codes themselves, and words are heard to end a frame early, as by a judge."""

    def hear(judge, audio, rate, item, method):
        codes, words = np.round(audio * 2**15).astype(int).tolist(), []
        for at in range(len(codes)):
            fits = (len(x) for x in demo.lexicon.renditions[item.target] if codes[at : at + len(x)] == x)
            words += [Word(item.target, at / 12.5, (at + length - 1) / 12.5) for length in fits]
        transcript = " ".join(mi.true_words(demo, mi.Take("heard", item.text, codes)))
        return Hearing(transcript, words if item.period == 1 else None, len(codes) / 12.5, 0.1, 0.01)

    monkeypatch.setattr(DemoBackbone, "voiced", lambda self, codes: codes.float().cpu().numpy() / 2**15)
    monkeypatch.setattr(making, "hear", hear)


@pytest.mark.parametrize("device", DEVICES)
def test_the_demo_model_keeps_time_and_a_killed_search_resumes(
    device, codes_for_audio, tiny_judge, tmp_path, cli, monkeypatch
):
    monkeypatch.setattr("mechinterp.engine.conformance.require_conformance", lambda *_: None)
    judged("demo", tmp_path, judge=tiny_judge, device=device, dtype="float32")
    calls, turned = [], procedure._turned

    def dying(*arguments):
        calls.append(arguments)
        if len(calls) == 4:
            raise KeyboardInterrupt
        return turned(*arguments)

    monkeypatch.setattr(procedure, "_turned", dying)
    with pytest.raises(KeyboardInterrupt):
        mi.explain(tmp_path)
    monkeypatch.setattr(procedure, "_search", lambda *_: pytest.fail("searched again"))
    status, printed, _ = cli("explain", tmp_path)
    assert status == 0 and "Keeps time" in printed and len(calls) == 1 + 9
    circuit = json.loads((tmp_path / "results" / "summary.json").read_text())["circuit"]
    assert circuit["reading_heads"] == [[3, 0], [3, 2], [3, 3]]
    assert circuit["site"] == {"place": "attn.hook_rot_k", "layers": [3], "positions": "text"}
    assert 0.6 < circuit["clock"]["share"] < 1.3
    assert {"head_map.svg", "asked_against_got.svg"} <= {x.name for x in (tmp_path / "figures").iterdir()}


def test_a_run_that_is_not_judged_is_named(tmp_path, cli):
    mi.prepare(out=tmp_path, model="counter:used", **TINY)
    status, _, said = cli("explain", tmp_path)
    assert status == 2 and "mechinterp synthesize" in said
