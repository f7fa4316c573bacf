import io
import json
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
import soundfile

import mechinterp as mi
from mechinterp.store.tables import as_csv, read_result
from tests.synthetic import WORD_ITEMS, table, take, with_rates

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


def own_items(tmp_path, name, text):
    rows = "".join(f"u{i},{text},very,big far,2 6 8\n" for i in range(3))
    (path := tmp_path / f"{name}.stimuli.csv").write_text("template,text,target,fillers,counts\n" + rows)
    said = [(item.id, item.text) for item in mi.items(stimuli=path)]
    table = scored(tmp_path, pd.DataFrame(said, columns=["item_id", "transcript"]).to_csv(), stimuli=path)
    (tmp_path / f"{name}.csv").write_text(as_csv(table))
    return path, table


def test_a_tables_own_text_must_match_its_item(tmp_path, cli):
    (_, before), (edited, after) = (
        own_items(tmp_path, "old", "It was {}."),
        own_items(tmp_path, "new", "A {} day."),
    )
    status, _, error = cli("gate", tmp_path / "old.csv", tmp_path / "new.csv", "--stimuli", edited)
    assert (status, "the text of wr_very_u0_k02 is 'It was very very.' here" in error) == (2, True)
    for compare in (lambda: mi.gate(before, after), lambda: mi.panel([before, after.assign(model="new")])):
        with pytest.raises(mi.UserError, match=r"The item wr_very_u0_k02 is 'It was very very.'"):
            compare()
    assert scored(
        tmp_path, "item_id,text,transcript\nwr_no_t2_k01,SHE  said no to the offer and then left the room.,no"
    ).exact.all()


def test_files_of_one_name_are_two_checkpoints(tmp_path):
    for seed, name in enumerate("ab"):
        (tmp_path / name).mkdir()
        takes = pd.DataFrame([take(i, seed, name == "a" or i.family != "word_rep") for i in WORD_ITEMS])
        takes[["item_id", "transcript", "seed"]].to_csv(tmp_path / name / "out.csv")
    checkpoints = mi.panel(sorted(tmp_path.glob("*/out.csv")), bayes=False).tables["checkpoints"]
    assert checkpoints.set_index("model").gap.to_dict() == {"a/out": 0, "b/out": 100}


def by_sound(**columns):
    return table([take(i, words=[(unit,) for unit in i.units], **columns) for i in WORD_ITEMS])


def test_counts_by_sound_and_by_transcript_or_by_two_judges_never_pool():
    heard, written = by_sound(judge="one"), table([take(item, model="other") for item in WORD_ITEMS])
    mixed = pd.concat([heard[:50], written[50:].assign(model="m")])
    for compare in (
        lambda: mi.panel([heard, written]),
        lambda: mi.gate(heard, written),
        lambda: mi.gate(mixed, mixed),
    ):
        with pytest.raises(mi.UserError, match=r"counted by sound, and takes of .* from transcripts"):
            compare()
    assert mi.panel([heard, written], "paper", bayes=False).summary["panel"]["checkpoints"] == 2
    with pytest.raises(mi.UserError, match="judged by one, and takes of m by two"):
        mi.panel([heard, by_sound(judge="two").assign(seed=1)])


def test_a_correction_to_a_scored_table_is_honoured_or_refused(tmp_path):
    def corrected(rows, **cells):
        return scored(tmp_path, as_csv(rows.query("item_id == 'wr_far_t3_k02'").assign(**cells)))["count"][0]

    heard, written = by_sound(), table([take(item) for item in WORD_ITEMS])
    assert (
        corrected(written, transcript="far far far")
        == corrected(heard, transcript="far far far", heard="far far far")
        == 3
    )
    assert corrected(heard, heard="far") == 1
    with pytest.raises(mi.UserError, match="line 2: the transcript of wr_far_t3_k02 has been changed"):
        corrected(heard, transcript="far far far")
    for cells in ({"count": 3}, {"exact": False}):
        with pytest.raises(mi.UserError, match="count and exact do not follow"):
            corrected(heard, **cells)


def test_any_ending_after_an_at_sign_is_a_condition(say, tiny_judge, tmp_path):
    for name in ("wr_very_t1_k02", "wr_very_t1_k02@gredy"):
        soundfile.write(tmp_path / f"{name}.wav", say(["very"]), 16_000)
    takes = mi.score(tmp_path, tiny_judge)
    assert takes[["condition", "seed"]].to_numpy().tolist() == [["", 0], ["gredy", 0]]
    assert tiny_judge not in as_csv(takes)


def test_a_line_end_inside_a_transcript_stays_in_its_cell(tmp_path):
    takes = table([take("wr_no_t2_k02", seed, transcript=f"no{end}no") for seed, end in enumerate("\r\n")])
    assert scored(tmp_path, as_csv(takes))["count"].tolist() == [2, 2]
