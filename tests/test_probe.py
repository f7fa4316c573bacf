from collections import defaultdict

import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import LinearRegression, Ridge
from sklearn.model_selection import GroupKFold, KFold, LeaveOneGroupOut, ShuffleSplit, cross_val_predict

import mechinterp as mi
from mechinterp.analysis import ridge_probe
from mechinterp.experiments.probe.fixed_length import PROBES, fixed_length_probes
from mechinterp.experiments.probe.scores import recovery_verdict
from mechinterp.experiments.probe.word_arms import count_probes, running_count, window_means
from mechinterp.method import DEFAULT, PAPER
from tests.synthetic import (
    NULLS,
    Stored,
    null_states,
    table,
    take,
    unequal_lengths,
    within_nominal,
    word_spans,
)

LADDER = mi.items(families=["word_rep"], counts=[2, 3, 4, 6, 8, 12, 16, 24, 32])
EXTENSION = mi.items("extension", families=["word_rep"])


def labels(items):
    return np.log2([item.k for item in items]), np.array([item.template for item in items])


def planted(items, rng, layer=2, strength=1.0):
    features = rng.standard_normal((len(items), 4, 30)) + 100
    features[:, layer] += strength * np.outer(labels(items)[0], rng.standard_normal(30))
    return features


def test_the_papers_probe_equals_scikit_learn():
    rng, (y, groups) = np.random.default_rng(0), labels(LADDER)
    x, lengths = planted(LADDER, rng, strength=0.3), np.array(unequal_lengths(LADDER, rng))
    ours = mi.probe(x, y, groups, lengths, method="paper")
    folds = {"groups": groups, "cv": LeaveOneGroupOut()}
    theirs = np.array([cross_val_predict(Ridge(1.0), x[:, layer], y, **folds) for layer in range(4)])
    np.testing.assert_allclose(ours.r2_by_layer, 1 - ((theirs - y) ** 2).mean(1) / y.var(), atol=1e-8)
    np.testing.assert_allclose(ours.predictions, theirs[2], atol=1e-8)
    by_length = cross_val_predict(LinearRegression(), np.log(lengths)[:, None], y, **folds)
    assert ours.length_mae == pytest.approx(abs(by_length - y).mean(), abs=1e-5)
    assert ours.constant_mae == pytest.approx(1.1153, abs=5e-5)


def test_nested_selection_equals_refitting_with_scikit_learn():
    rng, (y, groups) = np.random.default_rng(1), labels(EXTENSION)
    x, expected = planted(EXTENSION, rng, strength=0.5), np.empty(len(y))
    models = [
        (layer, Ridge(alpha * x[:, layer].var(0).sum())) for layer in range(4) for alpha in ridge_probe.ALPHAS
    ]
    for train, test in LeaveOneGroupOut().split(x, y, groups):
        inner = [
            cross_val_predict(m, x[train, i], y[train], groups=groups[train], cv=LeaveOneGroupOut())
            for i, m in models
        ]
        layer, model = models[((np.array(inner) - y[train]) ** 2).sum(1).argmin()]
        expected[test] = model.fit(x[train, layer], y[train]).predict(x[test, layer])
    ours = mi.probe(x, y, groups)
    np.testing.assert_allclose(ours.predictions, expected, atol=1e-7)
    assert ours.constant_mae == pytest.approx(0.5)


def test_a_planted_count_is_found_in_its_layer_and_beats_length():
    rng, (y, groups) = np.random.default_rng(0), labels(LADDER)
    result = mi.probe(planted(LADDER, rng, strength=3), y, groups, unequal_lengths(LADDER, rng))
    assert (result.layer, recovery_verdict(result, DEFAULT)) == (2, "recovers the count")
    assert result.r2 > 0.95
    assert mi.probe(planted(LADDER, rng), y, groups).p_value == 1 / 1001


@pytest.mark.parametrize("items", [LADDER, EXTENSION], ids=["ladder", "past horizon"])
@pytest.mark.parametrize("kind", NULLS)
def test_states_without_a_count_do_not_pass(kind, items):
    rng, (y, groups), trials, alarms = np.random.default_rng(0), labels(items), 100, 0
    for _ in range(trials):
        lengths, layers = unequal_lengths(items, rng), [null_states(kind, rng, 24) for _ in range(2)]
        x = np.array([[window_means(draw(n))[2] for draw in layers] for n in lengths])
        alarms += mi.probe(x, y, groups, lengths, permutations=99).p_value <= 0.05
    assert within_nominal(alarms, trials)


def test_noise_fools_the_papers_probe_and_not_ours():
    rng, (y, groups), trials, papers, ours = np.random.default_rng(0), labels(EXTENSION), 200, 0, 0
    for _ in range(trials):
        x = rng.standard_normal((12, 10, 256))
        x /= np.linalg.norm(x, axis=-1, keepdims=True)
        papers += recovery_verdict(mi.probe(x, y, groups, method="paper"), PAPER) == "recovers the count"
        ours += mi.probe(x, y, groups, permutations=99).p_value <= 0.05
    assert papers > 0.9 * trials
    assert within_nominal(ours, trials)


def test_splitters_work_as_groups():
    x, (y, groups) = planted(LADDER, np.random.default_rng(0)), labels(LADDER)
    by_label = mi.probe(x, y, groups)
    assert mi.probe(x, y, KFold(6)).r2 == pytest.approx(by_label.r2)
    assert mi.probe(x, y, GroupKFold(6).split(x, y, groups)).r2 == pytest.approx(by_label.r2)
    for bad, message in (
        (ShuffleSplit(3), "each item once"),
        (GroupKFold(3), "splitter.split"),
        (groups[:5], "one label"),
    ):
        with pytest.raises(mi.UserError, match=message):
            mi.probe(x, y, bad)


def test_too_little_data_gives_a_reason_not_a_number():
    x, (y, groups) = planted(LADDER, np.random.default_rng(0)), labels(LADDER)
    for result, reason in (
        (mi.probe(x[:18], y[:18], groups[:18]), "3 groups"),
        (mi.probe(x, 0 * y, groups), "never varies"),
    ):
        assert np.isnan([result.r2, result.mae, result.p_value]).all()
        assert reason in result.reason


def spoken_takes(rng, states_of):
    """Takes whose copies come at an uneven pace. `states_of(count)` maps a running count to states."""
    items, store, copies, lengths = [item for item in LADDER if item.k in (8, 16)], {}, [], []
    for item in items:
        ends = 20 + np.cumsum(rng.integers(2, 7, item.k) + rng.integers(4))
        lengths.append(ends[-1] + 15)
        store[f"{item.id}_s0"] = Stored(
            states_of(np.searchsorted(ends, np.arange(lengths[-1]), "right"))[None]
        )
        copies += [(f"{item.id}_s0", copy, end) for copy, end in enumerate(ends, 1)]
    takes = table([take(item) for item in items]).assign(frames=lengths)
    return takes, store, pd.DataFrame(copies, columns=["take_id", "copy", "last_frame"])


def test_a_planted_running_count_beats_time():
    rng = np.random.default_rng(0)
    base, direction = 50 * rng.standard_normal(24), rng.standard_normal(24)
    parts = spoken_takes(
        rng, lambda count: base + np.outer(count, direction) + rng.standard_normal((len(count), 24))
    )
    row = count_probes(*parts).tables["probe"].set_index(["arm", "probe"]).loc["repeated", "running"]
    assert row.verdict == "recovers the count"
    assert row.mae < row.baseline_mae / 2


@pytest.mark.parametrize("kind", NULLS)
def test_time_alone_is_not_a_running_count(kind):
    rng, trials, alarms = np.random.default_rng(0), 20, 0
    for _ in range(trials):
        draw = null_states(kind, rng, 24)
        alarms += running_count(*spoken_takes(rng, lambda count, draw=draw: draw(len(count)))).p_value <= 0.05
    assert within_nominal(alarms, trials)


def test_retention_falls_when_the_count_fades():
    rng, store = np.random.default_rng(0), {}
    takes = table([take(item) for item in LADDER]).assign(frames=60)
    for item, take_id in zip(LADDER, takes.take_id, strict=True):
        hidden = 5 + rng.standard_normal((1, 60, 16))
        hidden[0, :20, 0] += 3 * np.log2(item.k)
        store[take_id] = Stored(hidden)
    no_copies = pd.DataFrame(columns=["take_id", "copy", "last_frame"])
    summary = count_probes(takes, store, no_copies).summary["repeated"]
    assert summary["retention"] < 0.1
    assert summary["late_minus_early"] < -0.9


def test_time_and_k_together_are_not_a_running_count():
    rng = np.random.default_rng(0)
    for _ in range(5):
        items, code, store, copies = [i for i in LADDER if i.k >= 8], null_states("position", rng, 24), {}, []
        for item in items:
            ends = 20 + np.cumsum(12 * item.k**-0.2 * rng.uniform(0.9, 1.1, item.k)).astype(int)
            store[f"{item.id}_s0"] = Stored(
                np.pad(code(300), ((0, 0), (0, 1)), constant_values=np.log2(item.k))[None]
            )
            copies += [(f"{item.id}_s0", copy, end) for copy, end in enumerate(ends, 1)]
        spoken = pd.DataFrame(copies, columns=["take_id", "copy", "last_frame"])
        assert running_count(table([take(i) for i in items]).assign(frames=300), store, spoken).p_value > 0.05


def test_a_target_that_is_constant_in_each_group_is_shuffled_between_groups():
    rng, groups = np.random.default_rng(0), np.arange(60) // 5
    y = rng.standard_normal(12)[groups]
    assert (
        mi.probe(y[:, None, None] + 0.1 * rng.standard_normal((60, 2, 8)), y, groups, permutations=99).p_value
        == 0.01
    )


def at_a_fixed_length(rng, in_text=0.0, in_speech=0.0):
    """States that know their word, their position and the take's length; with some log k in layer 1."""
    items, code, direction = (
        mi.items("fixed-length"),
        null_states("position", rng, 24),
        rng.standard_normal(24),
    )
    vectors, store, texts, copies = defaultdict(lambda: rng.standard_normal(24)), {}, {}, []
    for item in items:
        words, take_id = item.text.split(), f"{item.id}_s0"
        own = np.array([vectors[word] for word in words])
        lasting = [3 + len(word) // 3 + (word == item.target) for word in words]  # so length leaks a little
        frames = np.repeat(own, lasting, 0)
        planted = np.log2(item.k) * np.array([0, 1])[:, None, None] * direction
        texts[take_id] = 5 + 0.3 * own + code(len(own)) + in_text * planted
        speech = 5 + 0.3 * frames + code(len(frames)) + len(frames) / 50 * direction + in_speech * planted
        store[take_id] = Stored(speech, text_spans=word_spans(item.text))
        copies.append((take_id, item.k, sum(lasting[: words.index(item.target) + item.k]) - 1))
    copies = pd.DataFrame(copies, columns=["take_id", "copy", "last_frame"])
    return fixed_length_probes(table([take(item) for item in items]), store, copies, texts.get)


@pytest.mark.parametrize("part", ["text", "speech"])
def test_at_a_fixed_length_k_is_found_where_it_was_planted_alone(part):
    result = at_a_fixed_length(np.random.default_rng(0), **{f"in_{part}": 1})
    assert result.summary["recovered_at"] == [name for name in PROBES if name.startswith(part)]
    assert set(result.tables["fixed_length"].query("p_value < 0.05").layer) == {1}
    assert result.summary["verdict"].startswith("the states hold k")


def test_words_positions_and_length_are_not_k_at_a_fixed_length():
    result = at_a_fixed_length(np.random.default_rng(1))
    assert result.summary["verdict"] == "no probe reads k better than length and position do"
    assert result.tables["fixed_length"].r2.max() > 0.2  # which a probe with no baseline would call a count


def test_a_study_captures_and_probes_the_fixed_length_set_apart(checkpoints, tmp_path):
    settings = {"model": checkpoints["llama"], "seeds": [0], "families": ["word_rep"], "counts": [2]}
    run = mi.run(
        out=tmp_path, sets=["core", "fixed-length"], templates=["t1"], analyses=["probe"], **settings
    )
    with mi.open_states(tmp_path) as states:
        assert sorted(take_id[:2] for take_id in states) == ["fl", "fl", "wr"]
    assert run.summary["fixed_length"]["verdict"] == "not estimated"
    assert "Probes at a fixed length" in run.folder.report_path.read_text()
