"""What needs torchaudio, or a CosyVoice checkout."""

import random

import numpy as np
import pytest
import torch
import transformers as tf

import mechinterp as mi
from mechinterp.backbones import needs
from tests import released


def test_llasa_hears_a_voice_as_xcodec2s_feature_extractor_does(families, tmp_path):
    model, seen = mi.load(families["llasa"], "cpu"), []
    theirs = tf.Xcodec2FeatureExtractor()(
        released.voice(16_000, 1.234), sampling_rate=16_000, return_tensors="pt"
    )
    cloned = mi.load(
        families["llasa"], "cpu", voice=released.save_voice(tmp_path, 16_000, seconds=1.234), voice_text="Hi."
    )
    assert cloned._reference.tolist() == model.codec.encode(**theirs).audio_codes.ravel().tolist()
    for part in (model.codec.semantic_encoder, model.codec.acoustic_encoder):
        part.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
    model.clone(cloned.voice)
    torch.testing.assert_close(seen, [theirs["input_features"], theirs["input_values"]], atol=2e-3, rtol=0)


@pytest.mark.skipif(not needs.COSYVOICE_CHECKOUT.is_met(), reason="no CosyVoice checkout")
def test_cosyvoice2s_audio_equals_upstreams(families, voice):
    model, theirs = mi.load(families["cosyvoice2"], "cpu", **voice), released.recorded("cosyvoice2")[1]
    before = torch.get_rng_state(), random.getstate()
    for number, text in enumerate(["Hi.", "No [breath] no."]):
        audio = mi.render(model, mi.Take("t", text, theirs[f"{number} codes"]))
        assert len(audio) == 960 * len(theirs[f"{number} codes"])
        assert theirs[f"{number} audio"].std() > 0.01
        np.testing.assert_allclose(audio[::16], theirs[f"{number} audio"], atol=1e-3)
    assert (torch.equal(torch.get_rng_state(), before[0]), random.getstate()) == (True, before[1])
