import shutil

import numpy as np
import pytest
import torch
import transformers as tf
from safetensors.torch import load_file, save_file

import mechinterp as mi
from mechinterp.backbones import registry
from mechinterp.backbones.demo.adapter import LETTERS_WEIGHTS, WEIGHTS
from mechinterp.stimuli import set_names
from tests import tiny


def folder_of(checkpoints, family):
    return checkpoints[family].partition(":")[2]


def test_llasas_prompt_is_upstreams_with_a_fixed_date(checkpoints):
    model, text = mi.load(checkpoints["llasa"]), "Very, very big."
    chat = [
        {
            "role": "user",
            "content": "Convert the text to speech:"
            f"<|TEXT_UNDERSTANDING_START|>{text}<|TEXT_UNDERSTANDING_END|>",
        },
        {"role": "assistant", "content": "<|SPEECH_GENERATION_START|>"},
    ]
    theirs = model.tokenizer.apply_chat_template(chat, continue_final_message=True, date_string="26 Jul 2024")
    prompt = model.prompt(text)
    assert prompt.penalised == theirs["input_ids"]
    assert model.tokenizer.decode([prompt.penalised[p] for p in prompt.text_positions]) == text
    assert "".join(text[start:end] for start, end in prompt.text_spans) == text


def test_llasa_voices_speech_tokens_through_xcodec2_and_drops_the_rest(checkpoints):
    model, codes = mi.load(checkpoints["llasa"], device="cpu"), [3, 15, 0, 7, 7]
    ids = model.tokenizer.convert_tokens_to_ids([f"<|s_{code}|>" for code in codes])
    audio = mi.render(model, mi.Take("t", "x", [*ids[:2], 65, *ids[2:]]))
    codec = tf.Xcodec2Model.from_pretrained(f"{folder_of(checkpoints, 'llasa')}/codec")
    theirs = codec.decode(audio_codes=torch.tensor([[codes]])).audio_values.detach().ravel()
    assert (len(audio), model.frame_rate, model.sample_rate) == (5 * 320, 50, 16_000)
    np.testing.assert_allclose(audio, theirs, atol=1e-5)
    assert len(mi.render(model, mi.Take("t", "x", [65]))) == 0


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda weights: weights.pop("model.norm.weight"), "lacks weights .*model.norm.weight"),
        (lambda weights: weights.update(stray=torch.ones(1)), "unexpected weights .*stray"),
        (lambda weights: weights.update({"model.norm.weight": torch.ones(3)}), "wrongly shaped"),
    ],
)
def test_a_checkpoint_that_does_not_load_whole_is_fatal(checkpoints, tmp_path, change, message):
    folder = shutil.copytree(folder_of(checkpoints, "llama"), tmp_path / "broken")
    weights = load_file(folder / "model.safetensors")
    change(weights)
    save_file(weights, folder / "changed", {"format": "pt"})
    (folder / "changed").replace(folder / "model.safetensors")
    with pytest.raises(mi.UserError, match=message):
        mi.load(f"text:{folder}")


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("family", ["llasa", "demo"])
def test_rotary_buffers_equal_their_formula_after_loading(checkpoints, family, dtype):
    stack = mi.load(checkpoints[family], device="cpu", dtype=dtype).stack
    width, theta = stack.config.head_dim, stack.config.rope_parameters["rope_theta"]
    torch.testing.assert_close(stack.rotary_emb.inv_freq, theta ** -(torch.arange(0, width, 2) / width))


def test_text_models_sample_as_their_generation_config_says(checkpoints, tmp_path):
    folder = shutil.copytree(folder_of(checkpoints, "llama"), tmp_path / "m")
    tf.GenerationConfig(do_sample=True, temperature=0.6, top_p=0.9, repetition_penalty=1.1).save_pretrained(
        folder
    )
    expected = mi.Sampling(temperature=0.6, top_k=50, top_p=0.9, repetition_penalty=1.1)
    assert mi.load(f"text:{folder}").sampling == expected
    tf.GenerationConfig(no_repeat_ngram_size=3).save_pretrained(folder)
    with pytest.raises(mi.UserError, match="no_repeat_ngram_size"):
        mi.generate(mi.load(f"text:{folder}"), "abc")


@pytest.mark.parametrize("name", ["smollm", "gpt2"])
def test_text_models_read_a_sentence_back_and_stop(request, name):
    reader, text = request.getfixturevalue(name).reader(), "He walked far into the forest."
    (take,) = mi.generate(reader, text, max_frames=40)
    assert (mi.render(reader, take).strip(), take.hit_cap) == (text, False)


def test_the_demo_model_knows_every_stimulus_and_refuses_other_words(demo):
    for item in mi.items(set_names()):
        assert len(demo.prompt(item.text).text_positions) <= demo.max_text_tokens
    with pytest.raises(mi.UserError, match="cannot say 'zebra', '!'"):
        mi.generate(demo, "The zebra ran!")
    assert sum(path.stat().st_size for path in WEIGHTS.rglob("*")) < 20e6


def test_demo_letters_cuts_the_same_words_into_pieces(demo):
    model, text = mi.load("demo-letters"), "The  sheikh\u2019s WOODCHUCK, a dog."
    pieces = [text[start:end] for start, end in model.prompt(text).text_spans]
    assert pieces == ["The", "she", "ikh", "\u2019s", "WOO", "DCH", "UCK", ",", "a", "dog", "."]
    assert len(model.prompt(text).text_positions) == len(pieces)
    assert (list(model.lexicon.renditions), model.frame_rate) == (list(demo.lexicon.renditions), 25)
    mi.generate(model, "otherwise " * 143 + "carefully.", max_frames=1)
    for refused, message in ("no " * 146, "146 words"), ("the woo", "cannot say 'woo'"):
        with pytest.raises(mi.UserError, match=message):
            mi.generate(model, refused)
    assert sum(path.stat().st_size for path in LETTERS_WEIGHTS.rglob("*")) < 5e6


@pytest.mark.parametrize("name", ["demo", "demo-twin", "demo-letters"])
def test_the_bundled_models_say_their_text(name, judge):
    model, words = mi.load(name), "she walked slowly across the narrow green field".split()  # noqa: SIM905
    (take,) = mi.generate(model, " ".join(words))
    assert mi.true_words(model, take) == words
    transcript = judge.transcribe(judge.posteriors(mi.render(model, take))).lower().split()
    assert len(set(transcript) & set(words)) >= 6


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("lasa-1b", {}, "Did you mean 'llasa-1b'"),
        ("gpt2", {}, "family:hub-id-or-folder"),
        ("txet:gpt2", {}, "Did you mean 'text'"),
        ("llasa:./nowhere", {}, "no folder"),
        ("demo", {"dtype": "float16"}, "float32 or bfloat16"),
        ("demo", {"device": "cuda:99"}, "not available"),
    ],
)
def test_a_bad_name_is_explained(name, options, message):
    with pytest.raises(mi.UserError, match=message):
        mi.load(name, **options)


def test_the_wrong_kind_of_checkpoint_is_explained(checkpoints):
    with pytest.raises(mi.UserError, match="not a Llasa checkpoint"):
        mi.load(f"llasa:{folder_of(checkpoints, 'llama')}")


class Streaming(mi.Backbone):
    """An outside family with everything that Llasa lacks: two codebooks and a depth head, text that
    streams in beside the frames, its own positions, and a vocoder that reads hidden states."""

    architecture, revision, codebook_sizes, vocodes_hidden = "streaming", "0", (20, 7), True
    sampling = mi.Sampling()

    def __init__(self, source, device, dtype):
        torch.manual_seed(0)
        self.stack = tf.Qwen3Model(tiny.CONFIGS["qwen3"]()).eval().requires_grad_(False)
        self.blocks, self.stop_ids = self.stack.layers, torch.tensor([-1])
        self.head, self.depth_head = torch.nn.Linear(32, 20), torch.nn.Linear(32, 7)
        self.codes, self.letters, self.places = (
            torch.randn(2, 20, 32),
            torch.randn(256, 32),
            torch.randn(99, 32),
        )

    def prompt(self, text):
        track = torch.nn.functional.pad(self.letters[list(text.encode())], (0, 0, 0, 99))
        return mi.Prompt(track[:2], range(len(text)), [(i, i + 1) for i in range(len(text))], state=track[2:])

    def embed(self, frames, offset, prompts):
        steps = slice(offset, offset + frames.shape[1])
        text = torch.stack([prompt.state[steps] for prompt in prompts])
        return self.codes[0, frames[..., 0]] + self.codes[1, frames[..., 1]] + text + self.places[steps]

    def next_frame(self, hidden, draw, prompts):
        first, stop = super().next_frame(hidden, draw, prompts)
        second = draw.further(self.depth_head(hidden + self.codes[0, first[:, 0]]), 1, self.sampling)
        return torch.cat([first, second[:, None]], 1), stop

    def decode(self, frames, prompt, hidden=None):
        return hidden[:, 0].numpy()


def test_an_outside_family_with_codebooks_streamed_text_and_a_state_vocoder(monkeypatch, tmp_path):
    monkeypatch.setitem(registry.ADAPTERS, "streaming", registry.Adapter(f"{__name__}:Streaming"))
    model = mi.load("streaming:anything")
    short, long = mi.generate(model, ["a long streamed text", "short"], max_frames=[6, 12], temperature=0)
    assert long.frames.shape == (12, 2)
    assert np.array_equal(long.frames, mi.generate(model, "short", max_frames=12, temperature=0)[0].frames)
    assert mi.logits(model, long).argmax(1).tolist() == long.frames[:, 0].tolist()

    with mi.open_states(mi.record(model, short, tmp_path / "s.h5", attention_layers=[0])) as states:
        attention = states[short.id].attention[0]
    np.testing.assert_allclose(attention.sum(-1), 1, atol=1e-5)
    assert np.array_equal(attention[0] > 0, np.tri(6, 20, 1, dtype=bool))

    edits = [mi.Edit(2, range(3, 12), lambda states, sites: -states)]
    np.testing.assert_allclose(mi.render(model, long, edits)[3:], -mi.render(model, long)[3:], atol=1e-6)
