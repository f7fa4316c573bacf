import io
import json
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest

import mechinterp as mi
from mechinterp.store.tables import as_csv, read_result
from tests.synthetic import WORD_ITEMS, take, with_rates

CLEAN = 'item_id,transcript,seed,duration_s\nwr_very_t1_k02,"very, very big",0,1.5\nwr_no_t2_k01,NA,1,2.25\n'


def scored(tmp_path, text, **options):
    (tmp_path / "mine.csv").write_text(text, encoding="utf-8", newline="")
    return mi.score(tmp_path / "mine.csv", **options)


def test_stimuli_out_and_scores_in(cli, tmp_path):
    items = pd.read_csv(io.StringIO(cli("stimuli")[1]))
    assert (list(items.columns), len(items)) == (
        ["item_id", "family", "template", "k", "expected", "text"],
        180,
    )
    items.assign(transcript=items.text).to_csv(tmp_path / "perfect.csv", index=False)
    status, out, _ = cli("score", tmp_path / "perfect.csv")
    takes = pd.read_csv(io.StringIO(out))
    assert (status, takes.exact.all(), set(takes.model)) == (0, True, {"perfect"})
    assert takes["count"].equals(items.expected)


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        "Item ID;Transcript;Seed;Duration S\nWR_very_t1_k02;very, very big;0;1,5\nwr_no_t2_k01;NA;1;2,25",
        "item_id\ttranscript\tseed\tduration_s\t\nwr_very_t1_k02\tvery, very big\t0.0\t1.5\t\n"
        "wr_no_t2_k01 \t NA\t1\t2.25\n",
        'My "results", 2026\n\n'
        + CLEAN.replace("\nwr_no", "\n,,,\n\nitem_id,transcript,seed,duration_s\nwr_no"),
    ],
)
def test_files_as_people_save_them(tmp_path, text):
    clean = scored(tmp_path, CLEAN)
    assert clean[["transcript", "count", "degenerate"]].to_numpy().tolist() == [
        ["very, very big", 2, False],
        ["NA", 0, False],
    ]
    pd.testing.assert_frame_equal(scored(tmp_path, text), clean)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("item_id,transcript\nwr_very_t1_k2,x", "line 2: Unknown item id 'wr_very_t1_k2'. Did you mean"),
        ("item_id,transcript\nwr_no_t2_k01,a\nwr_no_t2_k01,b", "line 3: wr_no_t2_k01 is already on line 2"),
        ("item_id,transcript\nwr_very_t1_k02,very, very", "line 2: more cells than columns"),
        ('item_id,transcript\nwr_no_t2_k01,"no\nwr_no_t2_k02,no no', "broken CSV"),
        ("item_id,transcript,seed\nwr_no_t2_k01,no,first", "seed must be"),
        ("item_id,transcript,hit_cap\nwr_no_t2_k01,no,maybe", "true or false"),
        ("item_id,transcript,Transcript\nwr_no_t2_k01,a,b", "two columns"),
        ("id,text\na,b", "item_id, transcript"),
        ("item_id,transcript\nwr_no_t2_k01", "ends before its transcript"),
        ('item_id,transcript,frames\nwr_no_t2_k01,no,"2,048"', "frames must be"),
        ("item_id,transcript\n", "no rows"),
    ],
)
def test_a_bad_table_is_named(tmp_path, text, message):
    with pytest.raises(mi.UserError, match=message):
        scored(tmp_path, text)


def test_formulas_stay_text_in_a_spreadsheet_and_come_back_unchanged(tmp_path):
    transcripts = ["=1+1", "+no", "-no", "@no", "'=x", "'tis", "null"]
    rows = "".join(
        f"wr_no_t2_k01,{'' if text != chr(39) + '=x' else chr(39)}{text},{i}\n"
        for i, text in enumerate(transcripts)
    )
    table = scored(tmp_path, "item_id,transcript,seed\n" + rows)
    assert table.transcript.tolist() == transcripts
    assert (
        not pd.read_csv(io.StringIO(as_csv(table)), keep_default_na=False)
        .transcript.str.match("[=+@-]")
        .any()
    )
    pd.testing.assert_frame_equal(scored(tmp_path, as_csv(table)), table)
    assert read_result(tmp_path / "mine.csv").transcript.tolist() == transcripts


def write(path, takes):
    pd.DataFrame(takes).drop(columns="take_id").to_csv(path, index=False)
    return path


def test_the_gate_exits_1_only_when_counting_got_worse(cli, tmp_path):
    good = write(tmp_path / "good.csv", [take(item) for item in WORD_ITEMS])
    bad = write(tmp_path / "bad.csv", [take(i, exact=i.family != "word_rep" or i.k < 24) for i in WORD_ITEMS])
    assert [cli("gate", *pair)[0] for pair in [(good, good), (good, bad), (bad, good)]] == [0, 1, 0]
    assert "smallest drop that this comparison could detect" in cli("gate", good, good)[1]
    assert json.loads(cli("gate", good, bad, "--json")[1])["worse"] is True


def test_the_panel_takes_the_same_files(cli, tmp_path):
    rng = np.random.default_rng(0)
    paths = [
        write(
            tmp_path / f"{m}.csv",
            with_rates(
                WORD_ITEMS, lambda i: 0.3 if i.family == "word_rep" else 0.9, rng, model=m, architecture=m[0]
            ),
        )
        for m in ("a1", "a2", "b1", "c1")
    ]
    status, out, _ = cli("panel", *paths, "--json", "--no-bayes", "--out", tmp_path / "tables")
    result = json.loads(out, parse_constant=pytest.fail)
    assert (status, result["panel"]["checkpoints"], len(result["tables"]["specifications"])) == (0, 4, 420)
    assert result["panel"]["pooled_gap"] == pytest.approx(60, abs=7)
    assert (tmp_path / "tables" / "intervals.csv").exists()
    assert "widest interval" in cli("panel", *paths, "--no-bayes")[1]
    status, _, error = cli("panel", paths[0], paths[0])
    assert status == 2
    assert "its own name" in error


@pytest.mark.parametrize("command", [["--help"], ["stimuli"], ["score", "mine.csv"]])
def test_light_commands_never_import_torch(tmp_path, command):
    scored(tmp_path, CLEAN)
    run = [sys.executable, "-X", "importtime", "-m", "mechinterp", *command]
    imported = {
        line.split("|")[-1].strip()
        for line in subprocess.run(
            run, cwd=tmp_path, capture_output=True, text=True, check=True
        ).stderr.splitlines()
    }
    assert "typer" in imported
    assert not imported & {"torch", "transformers", "matplotlib"}
