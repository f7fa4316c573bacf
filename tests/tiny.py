"""Tiny random checkpoints, saved to disk as their families release them."""

import torch
import transformers as tf
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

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
