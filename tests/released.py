"""Small random checkpoints in the released layouts of families whose own code we do not install.

Upstream's classes gave the weights' names and shapes, and the outputs in tests/data/upstream. The
values follow from the names, so no weights are stored. This module must also import beside
upstream's older transformers.
"""

import json
import re
import zlib
from pathlib import Path

import numpy as np
import soundfile
import torch
from safetensors.torch import save_file
from tokenizers.pre_tokenizers import ByteLevel

RECORDED = Path(__file__).parent / "data" / "upstream"
VOICE_TEXT = "A wooden canoe."
TEXTS = ["Hi.", "The dog was very, very big and it ran across the twenty-one fields."]
_NEAR_ONE = re.compile(
    r"norm.*weight|bns?\.(\d+\.)?weight|\.2(\.1)?\.weight$|var$|usage|gamma|alpha|scale|weight_g|original0|grep_a"
)
_EMBEDDING = re.compile(r"embed(ding|_tokens)?s?(\.\d+)?\.weight")


def weights_of(shapes):
    weights = {}
    for name, shape in shapes.items():
        draw = np.random.default_rng(zlib.crc32(name.encode())).standard_normal(shape, np.float32)
        if name.endswith("inv_freq"):
            value = 10_000 ** -(np.arange(shape[0], dtype=np.float32) / shape[0])
        elif name.endswith(("num_batches_tracked", "initialized")):
            value = np.ones(shape, np.int64 if name.endswith("tracked") else np.float32)
        elif name.endswith("window"):
            value = torch.hann_window(shape[0]).numpy()
        elif re.match(r"decoder\.decoder.*(alpha|beta)$", name):  # logarithms; this keeps the vocoder calm
            value = 0.1 * draw + (1 if name.endswith("beta") else -1)
        elif _NEAR_ONE.search(name) and sum(size > 1 for size in shape) <= 1:
            value = 1 + 0.1 * draw
        elif len(shape) < 2:
            value = 0.1 * draw
        else:
            value = (
                draw
                if _EMBEDDING.search(name)
                else 0.8 * draw / np.sqrt(np.prod(shape[1:]), dtype=np.float32)
            )
        weights[name] = torch.from_numpy(np.array(value))
    return weights


def shapes_of(module):
    return {name: list(value.shape) for name, value in module.state_dict().items()}


def recorded(family):
    """Upstream's shapes for each weights file, and its outputs."""
    with np.load(RECORDED / f"{family}.npz") as file:
        outputs = dict(file)
    return json.loads(str(outputs.pop("shapes"))), outputs


def record(family, shapes, outputs):
    arrays = {
        name: np.asarray(value.detach() if torch.is_tensor(value) else value)
        for name, value in outputs.items()
    }
    np.savez_compressed(RECORDED / f"{family}.npz", shapes=json.dumps(shapes), **arrays)


def voice(rate=24_000, seconds=1.3, quiet_s=0.0):
    """A gliding tone in noise, in whole 16-bit steps so that a file holds it exactly."""
    time = np.arange(round(rate * seconds)) / rate
    sound = 0.06 * np.sin(900 * time * (1 + time)) + 0.02 * np.random.default_rng(0).standard_normal(
        len(time)
    )
    return (np.round(np.pad(sound, round(rate * quiet_s)) * 2**15) / 2**15).astype(np.float32)


def save_voice(folder, rate=24_000, **options):
    soundfile.write(folder / "voice.wav", voice(rate, **options), rate, "PCM_16")
    return folder / "voice.wav"


def _write(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(content if isinstance(content, str) else json.dumps(content))


def _qwen_tokenizer(prefix=""):
    """Bytes, and the merges that make "assistant" one token, as the prompt's layout needs."""
    merges = [("assistant"[:i], "assistant"[i]) for i in range(1, 9)] + [("e", "r"), ("Ġ", "v")]
    tokens = [*sorted(ByteLevel.alphabet()), *("".join(pair) for pair in merges)]
    special = {
        str(len(tokens) + i): {"content": f"<|{name}|>", "special": True}
        for i, name in enumerate(["endoftext", "im_start", "im_end"])
    }
    return {
        f"{prefix}vocab.json": {token: i for i, token in enumerate(tokens)},
        f"{prefix}merges.txt": "#version: 0.2\n" + "".join(f"{a} {b}\n" for a, b in merges),
        f"{prefix}tokenizer_config.json": {
            "tokenizer_class": "Qwen2Tokenizer",
            "added_tokens_decoder": special,
        },
    }


def qwen3_tts_configs(width=48, layers=3, depth_layers=2, codebooks=4):
    shared = {
        "hidden_act": "silu", "max_position_embeddings": 32_768, "rms_norm_eps": 1e-6,
        "attention_bias": False,
        "rope_theta": 1_000_000, "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": width // 3,
        "num_code_groups": codebooks,
    }  # fmt: skip
    marks = ["pad", "bos", "eos_token", "think", "nothink", "think_bos", "think_eos"]
    depth = {
        "vocab_size": 32,
        "hidden_size": 2 * width // 3,
        "intermediate_size": 2 * width,
        "num_hidden_layers": depth_layers,
    }
    talker = {
        "vocab_size": 32 + 1024, "hidden_size": width, "intermediate_size": 3 * width,
        "num_hidden_layers": layers,
        "text_vocab_size": 280, "text_hidden_size": 40, "code_predictor_config": shared | depth,
        "rope_scaling": {"rope_type": "default", "interleaved": True, "mrope_section": [width // 6 - 4,
        2, 2]},
        "codec_language_id": {"english": 60, "german": 61}, "spk_id": {}, "spk_is_dialect": {},
        **{f"codec_{mark}_id": 40 + i for i, mark in enumerate(marks)},
    }  # fmt: skip
    speaker = {
        "enc_dim": width,
        "enc_channels": [16, 16, 16, 16, 48],
        "enc_attention_channels": 8,
        "enc_se_channels": 8,
    }
    main = {
        "model_type": "qwen3_tts", "tts_model_type": "base", "tokenizer_type": "qwen3_tts_tokenizer_12hz",
        "tts_pad_token_id": 271, "tts_bos_token_id": 272, "tts_eos_token_id": 273,
        "talker_config": shared | talker, "speaker_encoder_config": speaker,
    }  # fmt: skip
    decoder = {
        "codebook_size": 32, "codebook_dim": 16, "hidden_size": 24, "latent_dim": 32, "head_dim": 16,
        "num_attention_heads": 2, "num_key_value_heads": 2, "intermediate_size": 32, "num_hidden_layers": 2,
        "num_quantizers": codebooks, "decoder_dim": 32, "sliding_window": 6, "rope_theta": 10_000,
        "upsample_rates": [8, 5, 4, 3], "upsampling_ratios": [2, 2],
    }  # fmt: skip
    codec = {
        "model_type": "qwen3_tts_tokenizer_12hz", "encoder_valid_num_quantizers": codebooks,
        "output_sample_rate": 24_000, "decoder_config": decoder,
        "encoder_config": MIMI | {"num_quantizers": codebooks + 2,
        "sliding_window": 8, "rope_theta": 10_000.0},
    }  # fmt: skip
    return main, codec


MIMI = {
    "hidden_size": 16, "num_filters": 2, "codebook_size": 32, "codebook_dim": 8, "num_hidden_layers": 1,
    "vector_quantization_hidden_dimension": 8, "upsample_groups": 16, "intermediate_size": 16,
    "num_attention_heads": 2, "num_key_value_heads": 2,
}  # fmt: skip


def save_qwen3_tts(folder, shapes, **size):
    main, codec = qwen3_tts_configs(**size)
    generation = {
        "do_sample": True,
        "temperature": 0.9,
        "top_k": 50,
        "top_p": 1.0,
        "repetition_penalty": 1.05,
    }
    extractor = {
        "feature_extractor_type": "EncodecFeatureExtractor",
        "sampling_rate": 24_000,
        "feature_size": 1,
    }
    files = {"config.json": main, "generation_config.json": generation, "speech_tokenizer/config.json": codec}
    _write(folder, files | {"speech_tokenizer/preprocessor_config.json": extractor} | _qwen_tokenizer())
    for name, part in shapes.items():
        save_file(weights_of(part), folder / name, {"format": "pt"})
    return folder


COSYVOICE_YAML = """
__set_seed: !apply:random.seed [1986]
sample_rate: 24000
width: {width}
qwen_pretrain_path: ''
token_frame_rate: 25
token_mel_ratio: 2
chunk_size: 25
llm: !new:cosyvoice.llm.llm.Qwen2LM
    llm_input_size: !ref <width>
    llm_output_size: !ref <width>
    speech_token_size: 61
    llm: !new:cosyvoice.llm.llm.Qwen2Encoder
        pretrain_path: !ref <qwen_pretrain_path>
    sampling: !name:cosyvoice.utils.common.ras_sampling
        top_p: 0.8
        top_k: 25
        win_size: 10
        tau_r: 0.1
flow: !new:cosyvoice.flow.flow.CausalMaskedDiffWithXvec
    input_size: 512
    spk_embed_dim: 12
    vocab_size: 61
    input_frame_rate: !ref <token_frame_rate>
    token_mel_ratio: !ref <token_mel_ratio>
    encoder: !new:cosyvoice.transformer.upsample_encoder.UpsampleConformerEncoder
        input_size: 512
        output_size: 512
        linear_units: 16
        num_blocks: 1
        input_layer: 'linear'
        pos_enc_layer_type: 'rel_pos_espnet'
        use_cnn_module: False
        macaron_style: False
    decoder: !new:cosyvoice.flow.flow_matching.CausalConditionalCFM
        in_channels: 240
        spk_emb_dim: 80
        cfm_params: !new:omegaconf.DictConfig
            content: {{sigma_min: 1e-06, solver: euler, t_scheduler: cosine, training_cfg_rate: 0.2,
                      inference_cfg_rate: 0.7}}
        estimator: !new:cosyvoice.flow.decoder.CausalConditionalDecoder
            in_channels: 320
            out_channels: 80
            channels: [16]
            attention_head_dim: 8
            n_blocks: 1
            num_mid_blocks: 1
            num_heads: 2
            act_fn: 'gelu'
            static_chunk_size: !ref <chunk_size> * <token_mel_ratio>
hift: !new:cosyvoice.hifigan.generator.HiFTGenerator
    base_channels: 16
    sampling_rate: !ref <sample_rate>
    upsample_rates: [8, 5, 3]
    upsample_kernel_sizes: [16, 11, 7]
    source_resblock_kernel_sizes: [7, 7, 11]
    source_resblock_dilation_sizes: [[1, 3, 5], [1, 3, 5], [1, 3, 5]]
    f0_predictor: !new:cosyvoice.hifigan.f0_predictor.ConvRNNF0Predictor
        cond_channels: 8
get_tokenizer: !name:cosyvoice.tokenizer.tokenizer.get_qwen_tokenizer
    token_path: !ref <qwen_pretrain_path>
    skip_special_tokens: True
allowed_special: 'all'
feat_extractor: !name:matcha.utils.audio.mel_spectrogram
    n_fft: 1920
    num_mels: 80
    sampling_rate: !ref <sample_rate>
    hop_size: 480
    win_size: 1920
    fmin: 0
    fmax: 8000
    center: False
"""


def _save_onnx(path, inputs, steps, weight, kind):
    import onnx
    from onnx import helper

    nodes, current = [], "features"
    for i, (operation, more, attributes) in enumerate(steps):
        nodes.append(helper.make_node(operation, [current, *more], [current := f"step{i}"], **attributes))
    slots = [helper.make_tensor_value_info(name, element, None) for name, element in inputs.items()]
    constant = onnx.numpy_helper.from_array(weights_of({path.name: weight})[path.name].numpy(), "weight")
    graph = helper.make_graph(
        nodes, path.stem, slots, [helper.make_tensor_value_info(current, kind, None)], [constant]
    )
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 13)], ir_version=8), path)


def save_cosyvoice2(folder, shapes, width=32, layers=3):
    config = {
        "model_type": "qwen2", "vocab_size": 300, "hidden_size": width, "intermediate_size": 3 * width,
        "num_hidden_layers": layers, "num_attention_heads": 4, "num_key_value_heads": 2, "rope_theta": 1e6,
        "tie_word_embeddings": False, "torch_dtype": "bfloat16",
    }  # fmt: skip
    files = {"cosyvoice2.yaml": COSYVOICE_YAML.format(width=width), "CosyVoice-BlankEN/config.json": config}
    _write(folder, files | _qwen_tokenizer("CosyVoice-BlankEN/"))
    floats, integers, longs = 1, 6, 7  # ONNX's element types
    tokens = [("Conv", ["weight"], {"strides": [4]}), ("ArgMax", [], {"axis": 1})]
    _save_onnx(
        folder / "speech_tokenizer_v2.onnx",
        {"features": floats, "length": integers},
        tokens,
        (61, 128, 2),
        longs,
    )
    speaker = [("MatMul", ["weight"], {}), ("Relu", [], {}), ("ReduceMean", [], {"axes": [1], "keepdims": 0})]
    _save_onnx(folder / "campplus.onnx", {"features": floats}, speaker, (80, 12), floats)
    for name, part in shapes.items():
        torch.save(weights_of(part), folder / name)
    return folder


F5_SYMBOLS = [chr(code) for code in range(32, 127)]


def save_f5(folder, shapes):
    """The weights as released, with the vocoder in vocos/."""
    _write(folder, {"vocab.txt": "".join(f"{symbol}\n" for symbol in F5_SYMBOLS), "vocos/config.yaml": ""})
    averaged = {f"ema_model.{name}": value for name, value in weights_of(shapes["dit"]).items()}
    save_file(
        averaged | {"initted": torch.tensor(True), "step": torch.tensor(7)}, folder / "model_7.safetensors"
    )
    torch.save(weights_of(shapes["vocos"]), folder / "vocos" / "pytorch_model.bin")
    return folder
