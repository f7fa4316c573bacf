"""Tiny random checkpoints, saved to disk as their families release them."""

import json
import string

import torch
import transformers as tf
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from tests import released

VOCABULARY = 300
_SMALL = {
    "vocab_size": VOCABULARY,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "initializer_range": 0.2,
    "bos_token_id": None,
    "eos_token_id": 256,
    "pad_token_id": 256,
}
CONFIGS = {
    "llama": lambda: tf.LlamaConfig(**_SMALL),
    "qwen3": lambda: tf.Qwen3Config(**_SMALL, head_dim=16),
    "mistral": lambda: tf.MistralConfig(**_SMALL, sliding_window=12),
    "granite": lambda: tf.GraniteConfig(**_SMALL, logits_scaling=2.0, embedding_multiplier=3.0),
    "gpt2": lambda: tf.GPT2Config(
        vocab_size=VOCABULARY, n_embd=32, n_layer=3, n_head=4, n_positions=256, initializer_range=0.2,
        bos_token_id=256, eos_token_id=256,
    ),
    "bloom": lambda: tf.BloomConfig(
        vocab_size=VOCABULARY, hidden_size=32, n_layer=3, n_head=4, initializer_range=0.2, eos_token_id=256
    ),
    "gemma2": lambda: tf.Gemma2Config(**_SMALL, head_dim=8, sliding_window=12, final_logit_softcapping=3.0),
}  # fmt: skip
_GRANITE = {"residual_multiplier": 0.22, "embedding_multiplier": 12.0, "attention_multiplier": 0.2}
_EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
# One model type for each way of wiring a block.
LAYOUTS = {
    **{
        kind: {}
        for kind in ("llama", "gpt2", "gpt_neox", "phi", "olmo", "olmo2", "bloom", "falcon", "cohere")
    },
    **{kind: {"head_dim": 8} for kind in ("gemma", "gemma2", "gemma3_text", "olmo3")},
    "olmoe": {"num_experts": 4, "num_experts_per_tok": 2},
    "granite": _GRANITE,
    "granitemoe": _GRANITE | _EXPERTS,
    "granitemoeshared": _GRANITE | _EXPERTS | {"shared_intermediate_size": 16},
    "mixtral": _EXPERTS,
    "opt": {"ffn_dim": 48, "init_std": 0.2},
}
LLASA_MARKERS = [
    f"<|{x}_{end}|>" for x in ("TEXT_UNDERSTANDING", "SPEECH_GENERATION") for end in ("START", "END")
]
LLASA_CODES = 16
# Like Llama 3.2's, it inserts today's date unless given one.
_TEMPLATE = (
    "Today Date: {{ date_string | default(strftime_now('%d %b %Y')) }}\n"
    "{% for m in messages %}{{ m.role }}: {{ m.content }}<|end|>{% endfor %}"
)


def byte_tokenizer():
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({c: i for i, c in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    return tf.PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<|end|>")


def save_text_model(kind, folder, seed=0):
    torch.manual_seed(seed)
    tf.AutoModelForCausalLM.from_config(CONFIGS[kind]()).save_pretrained(folder)
    byte_tokenizer().save_pretrained(folder)
    return folder


def save_layout(kind, folder, **changes):
    torch.manual_seed(0)
    model = tf.AutoModelForCausalLM.from_config(
        tf.AutoConfig.for_model(kind, **_SMALL | LAYOUTS[kind] | changes)
    )
    for weight in model.parameters():
        if weight.ndim == 1:  # so that no gain is 1 and no bias is 0
            weight.data += 0.3 * torch.randn_like(weight)
    model.save_pretrained(folder)
    byte_tokenizer().save_pretrained(folder)
    return folder


def save_llasa(folder):
    save_text_model("llama", folder)
    tokenizer = byte_tokenizer()
    tokenizer.add_tokens(LLASA_MARKERS + [f"<|s_{i}|>" for i in range(LLASA_CODES)])
    tokenizer.chat_template = _TEMPLATE
    tokenizer.save_pretrained(folder)
    semantic = tf.Wav2Vec2BertConfig(
        hidden_size=32,
        num_hidden_layers=1,
        num_attention_heads=2,
        intermediate_size=32,
        output_hidden_size=32,
    )
    codec = tf.Xcodec2Config(
        hidden_size=64, intermediate_size=32, num_hidden_layers=1, num_attention_heads=2,
        num_key_value_heads=2, head_dim=32, encoder_hidden_size=2, quantization_dim=96,
        quantization_levels=[4, 4], semantic_model_config=semantic,
    )  # fmt: skip
    tf.Xcodec2Model(codec).save_pretrained(folder / "codec")
    return folder


CSM_TEMPLATE = (
    "{% for m in messages %}{{ bos_token }}[{{ m.role }}]{{ m.content[0].text }}{{ eos_token }}"
    "{% if m.content | length > 1 %}<|AUDIO|><|audio_eos|>{% endif %}{% endfor %}"
)


def save_csm(folder, width=32, layers=3, depth_layers=2, codebooks=4):
    tokenizer = byte_tokenizer()
    tokenizer.add_special_tokens(
        {
            "bos_token": "<|begin|>",
            "pad_token": "<|end|>",
            "extra_special_tokens": ["<|AUDIO|>", "<|audio_eos|>"],
        }
    )
    audio, end = tokenizer.convert_tokens_to_ids(["<|AUDIO|>", "<|audio_eos|>"])
    shape = {
        "num_codebooks": codebooks, "vocab_size": 32, "num_attention_heads": 4, "num_key_value_heads": 2,
        "intermediate_size": 3 * width,
    }  # fmt: skip
    depth = shape | {
        "backbone_hidden_size": width,
        "hidden_size": width // 2,
        "num_hidden_layers": depth_layers,
    }
    config = tf.CsmConfig(
        **shape, hidden_size=width, num_hidden_layers=layers, text_vocab_size=VOCABULARY,
        depth_decoder_config=depth,
        codec_config=tf.MimiConfig(**released.MIMI, num_quantizers=codebooks), audio_token_id=audio,
        audio_eos_token_id=end, codebook_pad_token_id=31, pad_token_id=0, bos_token_id=None, codebook_size=32,
    )  # fmt: skip
    model = tf.CsmForConditionalGeneration(config)
    model.load_state_dict(released.weights_of(released.shapes_of(model)))
    model.generation_config.update(do_sample=True, temperature=0.9, top_k=50)
    model.depth_decoder.generation_config.update(do_sample=True, temperature=0.9, top_k=50)
    model.save_pretrained(folder)
    tf.CsmProcessor(tf.EncodecFeatureExtractor(), tokenizer, CSM_TEMPLATE).save_pretrained(folder)
    return folder


def save_vits(folder):
    torch.manual_seed(0)
    config = tf.VitsConfig(
        vocab_size=29, hidden_size=16, num_hidden_layers=1, ffn_dim=16, flow_size=16, spectrogram_bins=8,
        upsample_initial_channel=16, prior_encoder_num_flows=1, posterior_encoder_num_wavenet_layers=1,
        resblock_kernel_sizes=[3], resblock_dilation_sizes=[[1]], initializer_range=0.3,
    )  # fmt: skip
    tf.VitsModel(config).save_pretrained(folder)
    (folder / "vocab.json").write_text(
        json.dumps({c: i for i, c in enumerate(["_", " ", "'", *string.ascii_lowercase])})
    )
    tf.VitsTokenizer(folder / "vocab.json", pad_token="_", phonemize=False).save_pretrained(folder)
    return folder


SMALL_WAV2VEC2 = {
    "hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16,
    "conv_dim": [8] * 7, "num_conv_pos_embeddings": 4, "num_conv_pos_embedding_groups": 2,
    "initializer_range": 0.5,
}  # fmt: skip


def save_judge(folder, **config):
    torch.manual_seed(0)
    symbols = ["<pad>", "<s>", "</s>", "<unk>", "|", "'", *string.ascii_uppercase]
    tf.Wav2Vec2ForCTC(tf.Wav2Vec2Config(vocab_size=len(symbols), **SMALL_WAV2VEC2, **config)).save_pretrained(
        folder
    )
    (folder / "vocab.json").write_text(json.dumps({symbol: i for i, symbol in enumerate(symbols)}))
    tf.Wav2Vec2CTCTokenizer(folder / "vocab.json").save_pretrained(folder)
    tf.Wav2Vec2FeatureExtractor().save_pretrained(folder)
    return folder
