from collections import Counter
from itertools import combinations, groupby, pairwise

import numpy as np
import pytest

import mechinterp as mi
from mechinterp.judge.counts import count_units
from mechinterp.judge.normalise import words_of
from mechinterp.method import PAPER
from mechinterp.stimuli import VERSION, items_of, set_names
from mechinterp.stimuli.core import CARRIERS
from mechinterp.stimuli.pool import POOL, never_cycled
from mechinterp.store.run_folder import digest
from tests.synthetic import table, take

SETS = ["core", "never-cycled", "extension", "period", "shuffled", "punctuation"]
EVERY = {item.id: item for name in SETS for item in items_of(name)}
FIXED = items_of("fixed-length")


def test_sizes_are_the_published_ones():
    assert [len(items_of(name)) for name in SETS] == [180, 24, 24, 195, 140, 60]
    assert {*SETS, "fixed-length"} == set(set_names())
    assert len(EVERY) == 623
    families = Counter(item.family for item in items_of("core"))
    assert families == {"word_rep": 60, "control_word": 54, "sentence_rep": 32, "twisters": 24, "numbers": 10}


@pytest.mark.parametrize(
    ("item_id", "expected", "text"),
    [
        ("wr_far_t3_k03", 3, "He walked far far far into the forest before turning back."),
        ("ct_blue_t4_k02", 2, "The light was green bright before the storm arrived."),
        ("sr_s1_k02", 2, "The bell rang twice. The bell rang twice."),
        ("tw_w8_k2", 6, "Truly rural truly rural truly rural. Truly rural truly rural truly rural."),
        ("nm_n01", 4, "Six hundred sixty six thousand six hundred sixty six."),
        ("pd_blue_t4_k16_p02_r1", 16, "The light was " + "bright cold " * 8 + "before the storm arrived."),
        (
            "pd_blue_t4_k24_p03_r7",
            24,
            "The light was " + "soft green bright " * 8 + "before the storm arrived.",
        ),
        ("pd_blue_t4_k16_dstop", 16, "The light was " + "Blue. " * 16 + "before the storm arrived."),
        ("pd_blue_t4_k16_dand", 16, "The light was " + "blue and " * 15 + "blue before the storm arrived."),
    ],
)
def test_examples(item_id, expected, text):
    assert (EVERY[item_id].expected, EVERY[item_id].text) == (expected, text)


def test_texts_change_only_with_the_stimuli_version():
    assert (VERSION, digest(f"{i.id} {i.text}" for i in EVERY.values())) == (1, "8ac36016e8a8e545")
    assert digest(f"{i.id} {i.text}" for i in FIXED) == "0e3d6c221f3da4ea"


def test_normalising_any_stimulus_keeps_its_expected_count():
    for item in (*EVERY.values(), *FIXED):
        assert set(count_units(item, item.text)) == {item.expected}, item.id


def test_the_pool_never_wraps_and_holds_no_carrier_word():
    around = {word for c in CARRIERS.values() for word in words_of(f"{c.prefix} {c.suffix}")}
    assert len(set(POOL)) == len(POOL) >= 129
    assert not around & set(POOL)
    assert "really" not in never_cycled("really", 128)
    with pytest.raises(ValueError, match="at most"):
        never_cycled("really", len(POOL))


@pytest.mark.parametrize("period", [2, 3, 4, 6, 8])
def test_rotations_use_the_pool_evenly(period):
    chosen = [i for i in mi.items("period", templates=["t3"], counts=[24]) if i.period == period]
    uses = Counter(unit for item in chosen for unit in item.units)
    assert set(uses) == set(CARRIERS["t3"].pool)
    assert len(set(uses.values())) == 1


def test_shuffles_meet_every_rule():
    for stem, group in groupby(items_of("shuffled"), lambda item: item.id.rpartition("_")[0]):
        same, *shuffles = group
        assert same.text == EVERY[stem].text
        p, orders = same.period, [np.array(item.units) for item in shuffles]
        for x in orders:
            assert sorted(x) == sorted(same.units)
            assert all(abs((x[:-lag] == x[lag:]).mean() - (24 / p - 1) / 23) <= 0.1 for lag in range(2, 13))
            assert all(len(list(run)) <= p for match, run in groupby(x[:-p] == x[p:]) if match)
            assert sum(a == b for a, b in pairwise(x)) == (9 if p == 2 else 0)
        assert all((a != b).sum() >= 6 for a, b in combinations(orders, 2))


def test_no_acceptable_order_of_two_words_has_fewer_equal_neighbours():
    x = np.arange(1 << 23, dtype=np.uint32)
    x = x[np.bitwise_count(x) == 12]

    def matches(lag):
        return ~(x ^ (x >> lag)) & np.uint32((1 << (24 - lag)) - 1)

    for lag in range(2, 13):
        x = x[abs(np.bitwise_count(matches(lag)) / (24 - lag) - 11 / 23) <= 0.1]
    x = x[(matches(2) & (matches(2) >> 1) & (matches(2) >> 2)) == 0]
    assert np.bitwise_count(matches(1)).min() == 9


def write(tmp_path, *rows):
    path = tmp_path / "mine.csv"
    path.write_text("\n".join(["template,text,target,fillers,counts", *rows]), encoding="utf-8")
    return path


def test_users_carriers_and_sentences_in_any_script(tmp_path):
    rows = ["de,Das war {}.,Schön,groß Müde,1 3", "ru,Колокол звонил.,колокол,,2", "zh,狗{}大。,很,,2"]
    items = {item.id: item for item in mi.items(stimuli=write(tmp_path, *rows))}
    assert list(items) == [
        "wr_schön_de_k01",
        "wr_schön_de_k03",
        "ct_schön_de_k03",
        "sr_ru_k02",
        "wr_很_zh_k02",
    ]
    assert items["ct_schön_de_k03"].text == "Das war groß Müde groß."
    for item in items.values():
        assert set(count_units(item, item.text.upper().replace("SS", "ß"))) == {item.expected}
    assert count_units(items["wr_很_zh_k02"], "狗很很很大").count == 3


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ("../x,A {} b,very,,", "letters, digits"),
        ("t1,A {} b,very,,", "already in use"),
        ("u,A very {} b,very,,", "around the slot"),
        ("u,A {} b,very much,,", "one word"),
        ("u,A {} b,very,very big,", "distinct"),
        ("u,A {} b,very,,99999", "from 1 to 1024"),
        ("u,No slot here.,very,,", "mark the slot"),
    ],
)
def test_a_bad_stimulus_row_is_named(tmp_path, row, message):
    with pytest.raises(mi.UserError, match=f"line 2: .*{message}"):
        mi.items(stimuli=write(tmp_path, row))


def test_only_k_varies_at_a_fixed_length():
    centres = {}
    for item in FIXED:
        carrier = CARRIERS[item.template]
        slot = item.text.removeprefix(carrier.prefix).removesuffix(carrier.suffix).split()
        start = slot.index(item.target)
        assert (len(slot), len(set(slot)), set(slot) <= set(POOL)) == (32, 33 - item.k, True)
        assert (slot[start : start + item.k], 0 < start < 32 - item.k) == ([item.target] * item.k, True)
        centres.setdefault(item.k, Counter())[start + item.k / 2] += 1
    assert all(each == centres[2] for each in centres.values())
    assert len({item.target for item in FIXED}) == len(FIXED) == 72


def test_at_a_fixed_length_duration_gives_no_count_and_leaves_the_cores_alone():
    core = [
        take(item, duration_s=2 + item.k / 2) for item in mi.items(families=["word_rep"], templates=["t1"])
    ]
    both = table(core + [take(item, duration_s=20.0) for item in FIXED[:12]], PAPER)
    assert both.count_b[:10].tolist() == both.k[:10].tolist()
    assert (both.count_b[10:].isna().all(), set(both.outcome)) == (True, {"correct"})


def test_at_a_fixed_length_a_filler_that_is_heard_as_the_target_is_no_copy():
    item = FIXED[2]
    words = words_of(item.text)
    words[2] = words[-1] = item.target
    counts = count_units(item, " ".join(words), words)
    assert (counts.count, counts.count_a) == (item.k, item.k + 2)
    assert count_units(item, "the dog").count == 0
