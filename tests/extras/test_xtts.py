"""XTTS against coqui-tts's own inference, on a tiny checkpoint in the released layout."""

import numpy as np
import pytest
import torch

import mechinterp as mi
from tests import every_family, released
from tests.extras.tiny_xtts import save_xtts, upstream_xtts
from tests.released import TEXTS


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_xtts(tmp_path_factory.mktemp("xtts"))


@pytest.mark.parametrize("stop_bias", [-100, 1.5])
def test_xtts_equals_upstream(folder, tmp_path, stop_bias):
    clip, upstream = released.save_voice(tmp_path, 22_050), upstream_xtts(folder)
    model = mi.load(f"xtts:{folder}", "cpu", voice=clip, voice_text=released.VOICE_TEXT)
    for head in (model.head, upstream.gpt.mel_head):
        head.bias.data[-1] = stop_bias
    audio, config, calls, logits = torch.from_numpy(released.voice(22_050))[None], upstream.config, [], []
    latents = upstream.get_gpt_cond_latents(audio, 22_050, config.gpt_cond_len, config.gpt_cond_chunk_len)
    upstream.gpt.register_forward_pre_hook(lambda _, inputs: calls.append(inputs[2][0].tolist()))
    upstream.gpt.mel_head.register_forward_hook(lambda _, __, scores: logits.append(scores[0, -1]))
    for take in mi.generate(model, [*TEXTS, "Dr. No has 12 dogs."], temperature=0):
        logits.clear()
        theirs = upstream.inference(
            take.text,
            "en",
            latents,
            upstream.get_speaker_embedding(audio, 22_050),
            do_sample=False,
            repetition_penalty=5.0,
        )
        assert take.hit_cap == (stop_bias < 0)
        assert take.frames.tolist() + [65] * (not take.hit_cap) == calls[-1]
        torch.testing.assert_close(
            mi.logits(model, take), torch.stack(logits)[: len(take.frames)], atol=1e-4, rtol=1e-4
        )
        assert theirs["wav"].std() > 0.01
        np.testing.assert_allclose(mi.render(model, take), theirs["wav"], atol=1e-3)
    assert model.sampling == mi.Sampling(temperature=0.75, top_k=50, top_p=0.85, repetition_penalty=5)


def test_words_map_to_tokens_after_cleaning(folder):
    model, text = mi.load(f"xtts:{folder}", "cpu"), "  Dr. No said 12  Very very big."
    spans = np.array(model.prompt(text).text_spans)
    columns = mi.unit_columns(text, ["very", "very"], spans)
    assert [text[spans[column, 0]] for column in columns] == ["V", "v"]
    assert model._tokens(text)[0] == model._net.tokenizer.encode(text.strip().lower(), "en")


def test_xtts_conforms_and_runs_a_whole_study(folder, tiny_judge, tmp_path):
    every_family.assert_wraps_in_transformer_lens(
        every_family.assert_conforms(f"xtts:{folder}", device="cpu")
    )
    every_family.assert_runs_a_whole_study(f"xtts:{folder}", tmp_path, tiny_judge, 0.3)


def test_an_edit_reaches_the_vocoder(folder):
    model, edits = mi.load(f"xtts:{folder}", "cpu"), [mi.steer(1, range(4), np.arange(32.0))]
    (take,) = mi.generate(model, "Hi.", max_frames=8, edits=edits)
    audio = mi.render(model, take)
    assert not np.allclose(audio, mi.render(model, take, []), atol=1e-3)
    for same in (mi.render(model, take, edits), *mi.speak(model, "Hi.", max_frames=8, edits=edits)):
        np.testing.assert_array_equal(audio, same)


def test_limits_and_the_licence_are_errors(folder, checkpoints, monkeypatch):
    with pytest.raises(mi.UserError, match="text tokens, and the limit is 400"):
        mi.generate(mi.load(f"xtts:{folder}"), "very " * 200)
    with pytest.raises(mi.UserError, match=r"has no vocab\.json"):
        mi.load(checkpoints["llama"].replace("text:", "xtts:"))
    monkeypatch.delenv("COQUI_TOS_AGREED", raising=False)
    with pytest.raises(mi.UserError, match="if you accept it, set COQUI_TOS_AGREED=1"):
        mi.load("xtts-v2")
