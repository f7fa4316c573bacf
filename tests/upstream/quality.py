"""Needs f5-tts 1.1.22 and s3prl 0.4.18, and SpeechMOS 1.2.0 on PYTHONPATH."""

import tempfile

import torch
from f5_tts.eval.ecapa_tdnn import ECAPA_TDNN_SMALL
from s3prl.upstream.wavlm.expert import UpstreamExpert
from s3prl.upstream.wavlm.WavLM import WavLM, WavLMConfig
from speechmos.utmos22.strong.model import UTMOS22Strong

from tests import released

# WavLM Large's settings, at a small size.
WAVLM = {
    "extractor_mode": "layer_norm", "layer_norm_first": True, "normalize": True, "gru_rel_pos": True,
    "relative_position_embedding": True, "num_buckets": 320, "max_distance": 800, "encoder_layers": 2,
    "encoder_embed_dim": 128, "encoder_attention_heads": 2, "encoder_ffn_embed_dim": 64,
    "conv_feature_layers": "[(16,10,5)] + [(16,3,2)] * 4 + [(16,2,2)] * 2",
}  # fmt: skip


@torch.no_grad()
def main():
    with tempfile.NamedTemporaryFile() as file:
        torch.save({"cfg": WAVLM, "model": WavLM(WavLMConfig(WAVLM)).state_dict()}, file.name)
        torch.hub.load = lambda *_, **__: UpstreamExpert(file.name)
        models = {"speaker": ECAPA_TDNN_SMALL(feat_dim=128).eval(), "utmos": UTMOS22Strong().eval()}
    del models["utmos"].wav2vec2.encoder.layers[1:]
    shapes = {name: released.shapes_of(model) for name, model in models.items()}
    for name, model in models.items():
        model.load_state_dict(released.weights_of(shapes[name]))
    audio = torch.from_numpy(released.voice(16_000))[None]
    released.record(
        "quality",
        shapes,
        {"speaker": models["speaker"](audio)[0], "utmos": models["utmos"](audio, 16_000)[0]},
    )


if __name__ == "__main__":
    main()
