import shutil
from itertools import pairwise

import numpy as np
import pytest
import soundfile
import torch
from scipy.signal import lfilter, resample_poly
from transformers import AutoModelForCTC, AutoProcessor

import mechinterp as mi
from mechinterp.judge import SMALL_JUDGE, ctc
from mechinterp.judge.background import Foreground
from mechinterp.judge.by_sound import Alphabet, spot_words
from mechinterp.judge.counts import count_units
from mechinterp.judge.hearing import hear, spectral_flatness
from mechinterp.judge.loading import load_judge
from mechinterp.method import DEFAULT, PAPER
from mechinterp.stimuli.item import Carrier
from mechinterp.store.audio import read_clip
from tests.synthetic import ITEMS

ALPHABET = Alphabet(("", "", *"abcdefghijklmnopqrstuvwxyz"), blank=0, delimiter=1)


def posteriors(text, doubts=()):
    """A letter on every other frame, all else 16 nats down; `doubts` are (letter's place, rival, nats)."""
    frames = np.full((2 * len(text), len(ALPHABET.symbols)), -16.0)
    frames[0::2][np.arange(len(text)), ALPHABET.spell(text)] = frames[1::2, 0] = 0
    for place, rival, nats in doubts:
        frames[2 * place, ALPHABET.spell(rival)[0] if rival else 0] = -nats
    return frames


def spotted(text, words, doubts=(), **options):
    return [spot.word for spot in spot_words(posteriors(text, doubts), ALPHABET, words.split(), **options)]


def test_a_doubtful_misspelling_is_heard_and_a_confident_other_word_is_not():
    assert spotted("blue blew blue", "blue", [(7, "u", 2), (8, "e", 2)]) == ["blue"] * 3
    assert spotted("blue glue blue", "blue") == ["blue"] * 2


def test_words_inside_longer_words_are_not_heard():
    assert spotted("every sixty nothing six", "very six no") == ["six"]


def test_copies_run_together_are_counted_and_the_items_words_compete():
    assert spotted("farfarfar far", "far") == ["far"] * 4
    assert spotted("wood woodchuck chuck", "wood chuck woodchuck") == ["wood", "woodchuck", "chuck"]
    assert spotted("light", "light right", [(0, "r", 1)]) == ["light"]
    assert spotted("light", "right", [(0, "r", 1)]) == ["right"]


def test_unspaced_scripts_need_no_delimiter():
    assert spotted("xxabyyabab", "ab", spaced=False) == ["ab"] * 3


def test_spots_carry_their_frames_and_a_double_letter_needs_two():
    spots = spot_words(posteriors("a bell bel bell"), ALPHABET, ["bell"])
    assert [tuple(spot) for spot in spots] == [("bell", 4, 10), ("bell", 22, 28)]
    assert spot_words(posteriors("")[:0], ALPHABET, ["bell"]) == []


def test_clean_text_is_found_exactly_whatever_its_order():
    rng, words = np.random.default_rng(0), ["far", "fast", "no", "know", "now", "a", "along", "long"]
    for _ in range(30):
        said = rng.choice(words, rng.integers(1, 20)).tolist()
        assert spotted(" ".join(said), "far no") == [word for word in said if word in ("far", "no")]
        assert spotted(" ".join(said), " ".join(words)) == said


def test_posteriors_and_transcript_equal_stock_transformers(judge, say):
    audio = say(["the", "dog", "ran", "across", "the", "field"])
    processor, stock = (
        AutoProcessor.from_pretrained(SMALL_JUDGE),
        AutoModelForCTC.from_pretrained(SMALL_JUDGE),
    )
    with torch.no_grad():
        logits = stock(**processor(audio, sampling_rate=16_000, return_tensors="pt")).logits[0]
    np.testing.assert_allclose(judge.posteriors(audio), logits.log_softmax(-1), atol=5e-3)
    assert judge.transcribe(judge.posteriors(audio)) == processor.decode(logits.argmax(-1))


def test_each_copy_has_its_time(judge, say):
    words = hear(judge, say(["very"] * 5, pause=2), 16_000, ITEMS["wr_very_t1_k06"]).words
    each = len(say(["very"], pause=2)) / 16_000
    assert [(w.word, w.start_s // each, w.end_s // each) for w in words] == [("very", i, i) for i in range(5)]
    assert all(a.start_s < a.end_s < b.start_s for a, b in pairwise(words))


def test_a_seam_sliding_through_repeats_never_changes_the_count(judge, say, monkeypatch):
    monkeypatch.setattr(ctc, "WINDOW_S", 6.0)
    item, audio = ITEMS["wr_really_t6_k12"], say(["they", "were", *["really"] * 12])
    for shift in range(0, 19_000, 2_700):
        padded = np.pad(audio, (shift, 0))
        frames = judge.posteriors(padded)
        assert len(frames) == (len(padded) - 80) // 320 > 6 * 50
        assert count_units(item, "", [w.word for w in judge.find_words(frames, item)]).count == 12


def test_a_clip_is_scored_the_same_alone_and_beside_a_longer_one(say, tmp_path):
    soundfile.write(tmp_path / "wr_far_t3_k02.wav", say(["he", "walked", "far", "far"]), 16_000)
    alone = mi.score(tmp_path, SMALL_JUDGE).iloc[0]
    soundfile.write(tmp_path / "wr_far_t3_k24.wav", say(["he", "walked", *["far"] * 24]), 16_000)
    beside = mi.score(tmp_path, SMALL_JUDGE)
    assert (beside.transcript[0], beside["count"].tolist()) == (alone.transcript, [2, 24])


def test_any_rate_channel_count_and_format(say, tmp_path):
    audio = say(["the", "dog", "was", "very", "very", "very", "big"])
    for name, rate, channels in [
        ("a.WAV", 44_100, 2),
        ("b.flac", 8_000, 1),
        ("c.mp3", 24_000, 1),
        ("d.ogg", 48_000, 6),
    ]:
        clip = np.tile(resample_poly(audio, rate, 16_000)[:, None], channels)
        soundfile.write(tmp_path / f"wr_very_t1_k03_{name}", clip, rate)
    scored = mi.score(tmp_path, SMALL_JUDGE)
    assert scored.exact.tolist() == [True] * 4
    assert scored.seed.tolist() == [0, 1, 2, 3]


def test_silence_and_noise_hold_no_words_and_are_flagged(tmp_path):
    soundfile.write(tmp_path / "wr_no_t2_k01_s4.wav", np.zeros(16_000), 16_000)
    soundfile.write(
        tmp_path / "wr_no_t2_k01_s7.wav", 0.1 * np.random.default_rng(0).standard_normal(48_000), 16_000
    )
    soundfile.write(tmp_path / "wr_no_t2_k01_s9.wav", np.zeros(0), 16_000)
    scored = mi.score(tmp_path, SMALL_JUDGE)
    assert scored[["seed", "outcome", "heard"]].to_numpy().tolist() == [
        [4, "empty", ""],
        [7, "degenerate", ""],
        [9, "empty", ""],
    ]


@pytest.mark.parametrize(
    ("name", "message"),
    [("wr_no_t2_k01.wav", "Cannot read the clip"), ("wr_no_t2_k99.wav", "Unknown item id")],
)
def test_a_bad_clip_is_named(tmp_path, name, message):
    (tmp_path / name).write_bytes(b"not audio")
    with pytest.raises(mi.UserError, match=message) as error:
        mi.score(tmp_path, SMALL_JUDGE)
    assert name in str(error.value)


def test_spectral_flatness_equals_a_dense_computation():
    audio = (np.sin(np.arange(200_000) / 5) + 0.1 * np.random.default_rng(0).standard_normal(200_000)).astype(
        "f"
    )
    window = torch.hann_window(2048, dtype=torch.float64)
    power = (
        torch.stft(
            torch.tensor(audio).double(), 2048, 512, window=window, pad_mode="constant", return_complex=True
        ).abs()
        ** 2
    )
    assert spectral_flatness(audio) == pytest.approx(
        float((power.log().mean(0).exp() / power.mean(0)).mean()), rel=1e-3
    )


def test_a_unit_outside_the_judges_alphabet_is_an_error(judge):
    with pytest.raises(mi.UserError, match="no letters to write 'très'"):
        judge.check(Carrier("u", "", "très", "", ()).item("u", ["très"]))


def test_the_papers_chunks_give_a_transcript_alone(judge, say):
    heard = hear(judge, say(["the", "dog", "was", "very", "big"]), 16_000, ITEMS["wr_very_t1_k01"], PAPER)
    assert "VERY BIG" in heard.transcript
    assert heard.words is None


def test_whisper_transcribes_short_and_long_clips(say):
    whisper, item = load_judge("openai/whisper-tiny"), ITEMS["wr_far_t3_k01"]
    start, end = say(["walked", "across", "the", "forest"]), say(["after", "the", "long", "journey"])
    assert "forest" in hear(whisper, start, 16_000, item).transcript.lower()
    assert (
        "journey"
        in hear(
            whisper, np.concatenate([start, np.zeros(16_000 * 29, "f"), end]), 16_000, item
        ).transcript.lower()
    )


def test_audit_on_own_clips(say, tmp_path, cli):
    (clips := tmp_path / "clips").mkdir()
    soundfile.write(clips / "really.wav", say(["really"]), 16_000)
    soundfile.write(clips / "elephant.wav", say(["dog"]), 16_000)  # not what it claims to be
    status, out, _ = cli(
        "audit", "--judge", SMALL_JUDGE, "--clips", clips, "--count", 4, "--out", tmp_path / "out"
    )
    assert status == 0
    assert "2 of 4 counted exactly" in out
    assert "never heard: elephant" in out
    from mechinterp.runs.selection import words_missed

    assert words_missed(tmp_path / "out" / "vocabulary.csv") == {"elephant"}


@pytest.mark.skipif(not shutil.which("espeak-ng"), reason="needs espeak-ng")
def test_audit_with_a_piper_voice(tmp_path):
    (tmp_path / "mine.csv").write_text(
        "template,text,target,fillers,counts\nu,It was {} good.,very,truly quite,1 2"
    )
    result = mi.audit(SMALL_JUDGE, stimuli=tmp_path / "mine.csv", counts=[4])
    assert result.tables["counting"].kind.tolist() == ["sentence", "control", "word", "back-to-back"]
    assert result.tables["counting"].exact.mean() >= 0.75
    assert result.tables["vocabulary"].measurable.all()


def test_padding_with_silence_does_not_make_speech_noise(say):
    padded = np.pad(say(["very", "big"]), (0, 64_000))
    assert spectral_flatness(padded) < 0.1 < 0.35 < spectral_flatness(padded, PAPER)


def hiss(seconds, rms):
    return rms * np.random.default_rng(0).standard_normal(round(seconds * 16_000), np.float32)


def is_degenerate(heard):
    return heard.spectral_flatness > 0.35 or not heard.transcript.strip()


@pytest.fixture(scope="module")
def clean(judge, say):
    audio = say(["the", "dog", "was", "very", "very", "very", "big"])
    heard = hear(judge, audio, 16_000, ITEMS["wr_very_t1_k03"])
    assert [word.word for word in heard.words].count("very") == 3
    return audio, heard


@pytest.mark.parametrize(
    ("gain", "offset", "before_s", "after_s", "noise"),
    [
        (0.01, 0, 0, 0, 0),
        (0.001, 0, 0, 0, 0),
        (1, 0.3, 0, 0, 0),
        (1, 0, 0, 8, 0.003),
        (1, 0, 8, 0, 0.001),
        (1, 0, 60, 60, 0.003),
        (1, 0, 8, 60, 0),
        (0.01, 0.05, 8, 8, 1e-4),
    ],
)
def test_level_offset_and_silence_change_no_word(judge, clean, gain, offset, before_s, after_s, noise):
    audio = np.concatenate([hiss(before_s, noise), gain * clean[0], hiss(after_s, noise)]) + offset
    given = audio.copy()
    heard = hear(judge, audio, 16_000, ITEMS["wr_very_t1_k03"])
    assert not is_degenerate(heard)
    assert [word.word for word in heard.words] == [word.word for word in clean[1].words]
    times = [np.array([word[1:] for word in each.words]) for each in (heard, clean[1])]
    np.testing.assert_allclose(times[0], times[1] + before_s, atol=0.07)
    assert heard.duration_s == len(audio) / 16_000
    assert heard.rms == pytest.approx(np.sqrt(np.mean(given.astype(float) ** 2)))
    assert np.array_equal(audio, given)


def test_a_loud_click_does_not_hide_quiet_speech(judge, clean):
    audio = 0.01 * clean[0]
    audio[50:70] = np.tile([0.9, -0.9], 10)
    heard = hear(judge, audio, 16_000, ITEMS["wr_very_t1_k03"])
    assert not is_degenerate(heard)
    assert [word.word for word in heard.words].count("very") == 3


def test_a_word_in_a_minute_of_faint_noise_is_no_click(clean):
    noise = hiss(60, 1e-3) * np.sin(np.arange(960_000, dtype="f") / 900)
    audio = np.concatenate([word := clean[0][4000:10_000], noise])
    kept = Foreground.of(audio, 16_000).audio[: len(word)]
    assert np.corrcoef(kept, word)[0, 1] > 0.9999


def test_soft_speech_after_a_long_pause_is_heard_in_its_place(judge, clean):
    audio = np.concatenate([clean[0], hiss(30, 1e-4), 0.1 * clean[0]])
    words = hear(judge, audio, 16_000, ITEMS["wr_very_t1_k03"]).words
    once = np.array([word.start_s for word in clean[1].words if word.word == "very"])
    expected = [*once, *(once + 30 + clean[1].duration_s)]
    assert [word.start_s for word in words if word.word == "very"] == pytest.approx(expected, abs=0.07)


@pytest.mark.parametrize("gains", [(1, -1), (0, 1)])
def test_antiphase_and_a_dead_channel_change_no_word(judge, clean, gains, tmp_path):
    soundfile.write(tmp_path / "a.wav", clean[0][:, None] * gains, 16_000)
    heard = hear(judge, *read_clip(tmp_path / "a.wav"), ITEMS["wr_very_t1_k03"])
    assert heard.transcript == clean[1].transcript


@pytest.mark.parametrize(
    "audio",
    [
        hiss(2, 0.1),
        hiss(2, 0.01) + 0.3,
        hiss(8, 1e-4),
        lfilter([1], [1, -0.99], hiss(8, 1e-5)).astype("f"),
        hiss(8, 1e-5) + 3e-4 * np.sin(np.arange(128_000, dtype="f") / 50),
        np.pad(hiss(1, 0.1), 64_000),
        np.full(16_000, 0.3, "f"),
        np.zeros(16_000, "f"),
        np.zeros(0, "f"),
    ],
    ids=["noise", "offset noise", "hiss", "rumble", "hum", "burst", "offset", "silence", "nothing"],
)
def test_a_clip_with_no_speech_is_degenerate_at_any_level(judge, audio):
    assert is_degenerate(hear(judge, audio, 16_000, ITEMS["wr_very_t1_k03"]))


def test_an_ordinary_clip_and_any_clip_under_the_papers_method_reach_the_judge_untouched(clean):
    class Recorder:
        sample_rate = 16_000

        def hear(self, audio, item, method):
            self.audio = audio
            return "", None

    altered = np.pad(0.01 * clean[0], 128_000) + 0.1
    for audio, method in (clean[0], DEFAULT), (np.pad(clean[0], 16_000), DEFAULT), (altered, PAPER):
        heard = hear(recorder := Recorder(), audio, 16_000, ITEMS["wr_very_t1_k03"], method)
        assert np.array_equal(recorder.audio, audio)
    assert heard.spectral_flatness == spectral_flatness(altered, PAPER)
