"""Both repairs, against the words in the bundled model's tokens."""

import re
from dataclasses import replace
from itertools import combinations

import numpy as np
import pytest
import soundfile

import mechinterp as mi
from mechinterp import registered
from mechinterp.repair import calibration, treadmill
from mechinterp.repair.repeats import reading_of
from tests.conftest import DEVICES

LONG = "The light was " + "blue " * 16 + "before the storm arrived."
TEXTS = [LONG, "No " * 5 + "they were " + "truly quite, " * 5 + "tired."]
PLAIN = "They were really really really tired."


def words(text):
    return re.findall(r"\w+", text.lower())


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("repair", ["treadmill", "split"])
def test_a_repair_says_every_word_alone_and_in_a_batch_and_spares_other_text(repair, device):
    model = mi.load("demo", device, "float32")
    *takes, spared = mi.generate(model, [*TEXTS, PLAIN], repair=repair)
    for take, text in zip(takes, TEXTS, strict=True):
        assert (take.text, take.seed, take.repair, take.gave_up, take.hit_cap) == (text, 0, repair, "", False)
        assert mi.true_words(model, take) == words(text)
    assert np.array_equal(mi.generate(model, TEXTS[1], repair=repair)[0].frames, takes[1].frames)
    assert np.array_equal(mi.generate(model, PLAIN)[0].frames, spared.frames)
    assert (spared.repair, spared.pieces) == ("", ())


@pytest.mark.parametrize("repair", ["treadmill", "split"])
def test_a_text_too_long_for_the_model_is_said_until_the_budget_ends(demo, repair):
    text = "no " * 150
    with pytest.raises(mi.UserError, match="too long"):
        mi.generate(demo, text)
    with pytest.warns(UserWarning, match="cut off after 40 frames"):
        (audio,) = mi.speak(demo, text, max_frames=40, repair=repair)
    assert len(audio) / demo.sample_rate == pytest.approx(40 / demo.frame_rate, abs=0.1)


def test_calibration_finds_the_heads_without_which_the_model_cannot_read(demo, monkeypatch):
    heads = mi.following_heads(demo)
    cut = [mi.knock_out(block, mi.ALL_FRAMES, head) for block, head in heads]
    (take,) = mi.generate(demo, PLAIN, max_frames=40, edits=cut)
    assert len(set(mi.true_words(demo, take)) & set(words(PLAIN))) <= 1
    monkeypatch.setattr(calibration, "_measured", None)  # another load of the checkpoint reads the cache
    assert mi.following_heads(mi.load("demo", "cpu")) == heads


def test_heads_that_look_ahead_are_allowed_for():
    model, text = mi.load("demo-letters", "cpu"), "The dog was " + "rather " * 6 + "big and it ran."
    (take,) = mi.generate(model, text, repair="treadmill")
    assert (take.repair, mi.true_words(model, take)) == ("treadmill", words(text))


def test_the_best_path_is_the_best_of_all():
    attention = np.random.default_rng(0).random((20, 7, 4))
    paths = [np.searchsorted(moves, np.arange(7), "right") for moves in combinations(range(1, 7), 3)]
    for own, found in zip(attention, calibration.best_paths(attention), strict=True):
        assert found.tolist() == max(paths, key=lambda path: own[np.arange(7), path].sum()).tolist()


def test_with_wrong_heads_the_take_is_split_and_says_so(demo):
    right, shown = calibration.calibration_of(demo), treadmill.shortened(reading_of(TEXTS[1], True))
    wrong = [right._replace(heads=[(block, head)]) for block, head in ((0, 0), (1, 2), (2, 1), (2, 3))]
    texts = {TEXTS[1] + " " * i: treadmill.Treadmill(shown, x) for i, x in enumerate(wrong)}
    repair = replace(treadmill.TREADMILL, parts=lambda model, text: [mi.Part(shown.text, texts[text])])
    for take in mi.generate(demo, list(texts), repair=repair):
        assert mi.true_words(demo, take) == words(TEXTS[1])
        assert (take.repair, bool(take.gave_up)) == ("split", True)


@pytest.mark.parametrize(
    ("said", "reason"),
    [
        ("0 1 2 2 2 3", None),
        ("0 1 2", "still owed"),
        ("0 1 2 3", "skipped a copy"),
        ("0 1 2 2 2* 3", "left the run early"),
        ("0 1 2 1 1 1 2 2 3", "differed too much"),
        ("0 1 2 2 2 2 2 3", "differed too much"),
        ("0 1 2 2 2 2 3", "left the run late"),
        ("0 1" + " 1" * 9, "stopped moving"),
    ],
)
def test_each_way_of_losing_the_pointer_is_noticed(said, reason):
    """Eight frames for each word that the heads are on, or one if it is starred."""
    shown = treadmill.shortened(reading_of("a b b b b c", True))
    controller = treadmill.Treadmill(shown, calibration.Calibration([(0, 0)], 1, 8))
    controller.start(shown.text, mi.Prompt(None, range(4), [(x.start, x.end) for x in shown.words]))
    ahead, remembered = [int(x[0]) for x in said.split() for _ in range(2 if "*" in x else 8)], []

    def play():
        for at, word in enumerate(ahead):
            controller.attend(len(remembered), np.eye(4)[None, word])
            remembered.append(word)
            if isinstance(choice := controller.choose([], [0]), mi.Rewind):
                del remembered[choice.forget.start : choice.forget.stop]
                end = at + 1 + max(0, 8 - len(remembered) + choice.forget.start)
                if ahead[at + 1 : end].count(2) == end - at - 1:  # the rest of this copy is now the first
                    ahead[at + 1 : end] = [1] * (end - at - 1)
                for frame in range(choice.forget.start + 1, len(remembered)):
                    controller.attend(frame, np.eye(4)[None, 1])
        controller.choose([], None)

    if reason:
        with pytest.raises(mi.GiveUpError, match=reason):
            play()
    else:
        play()


def test_a_text_models_copies_are_counted_whatever_its_pointer_says(llama, monkeypatch):
    monkeypatch.setattr(treadmill, "calibration_of", lambda model: calibration.Calibration([(0, 0)], 1, 1))
    monkeypatch.setattr(treadmill.Treadmill, "choose", lambda *_: None)
    (part,) = treadmill.TREADMILL.parts(llama, "So no no no no no.")
    part.controller.start(part.text, llama.prompt(part.text))
    right, wrong = ([[x] for x in llama.prompt("So " + "No, " * count).ids] for count in (5, 4))
    assert part.controller.choose(right, None) is None
    with pytest.raises(mi.GiveUpError, match="not those of the text"):
        part.controller.choose(wrong, None)


def test_runs_within_a_run_and_a_model_that_does_not_read_are_split(demo, llama):
    (nested,) = mi.generate(demo, "no no no no yes " * 4, repair="treadmill")
    assert (nested.repair, mi.true_words(demo, nested)) == ("split", words(nested.text))
    (take,) = mi.generate(llama, "no " * 4, max_frames=4, repair="treadmill")
    assert (take.repair, take.gave_up) == ("split", "no heads of the model follow the text")


def test_a_text_models_pieces_are_joined_as_the_text_was(llama):
    class Echo(mi.Controller):
        def start(self, text, prompt):
            self.ids = prompt.ids

        def choose(self, made, drawn):
            return [self.ids[len(made)]] if len(made) < len(self.ids) else None

    split = mi.repair.repair_of("split").parts
    echoed = mi.Repair("echo", lambda *given: [x._replace(controller=Echo()) for x in split(*given)])
    texts = ["So no, no, no.\nNo! no no-no 0777777", "哈哈哈哈哈"]
    assert mi.speak(llama, texts, repair=echoed) == texts


@pytest.mark.parametrize("family", ["vits", "f5"])
def test_a_one_shot_model_is_split_and_refuses_the_treadmill(families, family):
    model, text = mi.load(families[family], "cpu"), "very very very very big"
    how = {"steps": 1} if family == "f5" else {}
    seed = mi.sampling.noise_key(text, 0)
    apart = [mi.speak(model, x, seed + i, **how)[0] for i, x in enumerate(["very very", "very very big"])]
    whole, spared = mi.speak(model, [text, "big"], repair="split", **how)
    np.testing.assert_allclose(whole[:200], apart[0][:200], atol=1e-4)
    np.testing.assert_allclose(whole[-200:], apart[1][-200:], atol=1e-4)
    np.testing.assert_allclose(spared, mi.speak(model, "big", **how)[0], atol=1e-4)
    assert len(whole) == sum(map(len, apart))
    with pytest.raises(mi.UserError, match=r"whole utterance.*Use the repair split"):
        mi.speak(model, "big", repair="treadmill")


def test_mistakes_are_named(demo, checkpoints):
    for how, message in [
        ({"repair": "tredmill"}, "Did you mean 'treadmill'"),
        ({"repair": True}, "treadmill, split"),
        ({"repair": "split", "edits": [mi.knock_out(0, range(2), 0)]}, "no edits"),
    ]:
        with pytest.raises(mi.UserError, match=message):
            mi.generate(demo, LONG, **how)
    with pytest.raises(mi.UserError, match=r"sliding window.*Use the repair split"):
        mi.generate(mi.load(checkpoints["mistral"]), LONG, repair="treadmill")


BY_WORD = mi.Repair("by-word", lambda model, text: [mi.Part(word) for word in text.split()])


def test_speak_writes_the_clip_and_keeps_the_old_one_on_any_failure(cli, tmp_path, demo, monkeypatch):
    repairs = {"by-word": f"{__name__}:BY_WORD"}
    monkeypatch.setattr(registered, "_outside", lambda group: repairs if group == "repairs" else {})
    out, text = tmp_path / "clip.wav", "No no no no."
    assert cli("speak", "demo", text, "--out", out, "--repair", "by-word")[:2] == (0, f"{out}\n")
    (expected,) = mi.speak(demo, text, repair=BY_WORD)
    assert soundfile.info(out).format == "WAV"
    np.testing.assert_allclose(soundfile.read(out)[0], expected.clip(-1, 1), atol=1e-3)
    written = out.read_bytes()
    for arguments, message in [
        (["zebra"], "cannot say 'zebra'"),
        ([" "], "empty"),
        ([text, "--repair", "mend"], "Unknown repair"),
        ([text, "--max-seconds", "0.2"], "Raise --max-seconds"),
        ([text, "--out", tmp_path / "clip.txt"], ".wav or .flac"),
        ([text, "--out", tmp_path / "none" / "clip.wav"], "not a folder"),
    ]:
        status, printed, error = cli("speak", "demo", "--out", out, *arguments)
        assert (status, printed, error.count("\n"), message in error) == (2, "", 1, True), error
    assert ([*tmp_path.iterdir()], out.read_bytes()) == ([out], written)
