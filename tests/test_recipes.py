import re
import runpy
from pathlib import Path

import pytest
import soundfile

import mechinterp as mi
from mechinterp.backbones.registry import PRESETS, resolve
from mechinterp.runs.settings import Study

ROOT = Path(__file__).parents[1]
SMALL = {"seeds": [0], "templates": ["t3"], "counts": [16]}
RECEIVERS = {"templates": ["t1", "t3"], "counts": [4], "seeds": [0]}
BRIEF = {"budget_s": 1, "out": "brief"}  # for large sets, whose analyses have tests of their own
# Each recipe's narrowing, and something that it must print.
RECIPES = {
    "attention": ({}, "largest_share"),
    "count_probes": ({"counts": [16, 48]}, "past horizon"),
    "count_patching": ({"patching": RECEIVERS | {"doses": [1], "layers": [2]}}, "carrier"),
    "nnsight_intervention": ({"patching": RECEIVERS}, "half attention"),
    "what_moves_the_count": (
        {"patching": RECEIVERS, "layers": [3], "windows": [range(24, 32)], "sites": ["attn.hook_v@text"]},
        "attn.hook_v@text",
    ),
    "counting_gap": ({}, "never-cycled"),
    "decoding": ({"counts": [6]}, "repetition-aware: "),
    "effective_rank": ({}, "whole_take_gain"),
    "horizon": ({"counts": [6, 8, 16, 48]}, "k_star"),
    "judges": ({}, "whisper-tiny"),
    "likelihood": ({}, "difference"),
    "panel": ({"counts": [2, 3, 16]}, "demo-twin"),
    "period_ladder": (BRIEF, "deficit"),
    "punctuation": (BRIEF, "comma: "),
    "repetition_map": ({}, "heard"),
    "shuffled_order": (BRIEF | {"counts": [24]}, "period 8: placebo"),
}


def recipe(name):
    return runpy.run_path(ROOT / "analyses" / f"{name}.py")["main"]


@pytest.fixture(scope="module")
def shared_folder(tmp_path_factory):
    return tmp_path_factory.mktemp("recipes")


def test_every_recipe_is_run_here():
    assert {path.stem for path in ROOT.glob("analyses/*.py")} == {
        *RECIPES,
        "judge_audit",
        "own_controller",
        "own_behaviour",
        "stop_logit",
    }


@pytest.mark.parametrize("name", RECIPES)
def test_recipe(name, shared_folder, monkeypatch, capsys):
    monkeypatch.chdir(shared_folder)
    narrowing, expected = RECIPES[name]
    recipe(name)(**SMALL | narrowing)
    assert expected in capsys.readouterr().out


def test_the_stop_logits_parts_add_up(capsys):
    recipe("stop_logit")()
    parts, whole = re.findall(r"-?\d+\.\d+", capsys.readouterr().out)[-2:]
    assert float(parts) == pytest.approx(float(whole), abs=0.002)


def test_the_recipes_controller_prevents_an_early_stop(capsys):
    recipe("own_controller")(seeds=[0])
    alone, controlled = map(int, re.findall(r"\d+", capsys.readouterr().out))
    assert alone < 8 < 50 < controlled


def test_the_recipe_for_ones_own_behaviour_finds_it_and_moves_it(capsys):
    recipe("own_behaviour")()
    printed = capsys.readouterr().out
    assert "[(3, 0), (3, 2), (3, 3)]" in printed and printed.endswith("True\n")


def test_the_audit_recipe(say, tmp_path, capsys):
    soundfile.write(tmp_path / "really.wav", say(["really"]), 16_000)
    recipe("judge_audit")(clips=tmp_path, counts=[4])
    assert "all 1 words are heard" in capsys.readouterr().out


@pytest.mark.parametrize("path", sorted(ROOT.glob("capture/*.toml")), ids=lambda path: path.stem)
def test_the_shipped_study_files_are_valid(path):
    study = Study.read(path)
    assert study.model in PRESETS or resolve(study.model)
    assert mi.items(study.sets, study.stimuli, families=study.families)
