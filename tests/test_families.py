"""Each family, loaded from a tiny checkpoint in its released layout, against upstream's own classes."""

import json
import shutil
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import numpy as np
import pytest
import soundfile
import torch
import transformers as tf
from huggingface_hub import constants

import mechinterp as mi
from mechinterp.backbones import needs
from mechinterp.backbones.cosyvoice.adapter import CosyVoice2Backbone
from mechinterp.backbones.cosyvoice.recipe import Recipe
from mechinterp.backbones.llasa import LlasaBackbone
from mechinterp.backbones.registry import PRESETS
from mechinterp.backbones.voice import DEFAULT_TEXT
from mechinterp.engine.sampler import Sampler
from mechinterp.flow import f5
from mechinterp.judge.counts import units_among
from mechinterp.judge.normalise import words_of
from mechinterp.stimuli import set_names
from tests import every_family, released
from tests.conftest import DEVICES
from tests.released import TEXTS

needs_espeak = pytest.mark.skipif(not needs.ESPEAK.is_met(), reason="no espeak-ng")


def folder_of(name):
    return name.partition(":")[2]


def close(ours, theirs, tolerance=1e-4):
    assert np.shape(ours) == np.shape(theirs)
    assert np.std(np.asarray(theirs)) > 10 * tolerance
    np.testing.assert_allclose(ours, theirs, atol=tolerance)


@pytest.fixture
def silent_cosyvoice(monkeypatch):
    """Its vocoder needs the user's checkout. tests/extras has that part."""
    monkeypatch.setattr(
        CosyVoice2Backbone, "_vocoder", lambda self, tokens, _: tokens.sin().repeat_interleave(960)
    )


@pytest.mark.parametrize(("language", "streaming"), [("english", True), ("auto", True), ("german", False)])
def test_qwen3_tts_equals_upstream(families, voice, language, streaming):
    model = mi.load(families["qwen3-tts"], "cpu", **voice, language=language, streaming=streaming)
    theirs = released.recorded("qwen3-tts")[1]
    takes = mi.generate(model, TEXTS, max_frames=12, temperature=0, repetition_penalty=1.5)
    for number, take in enumerate(takes):
        key = f"{language} {number}"
        close(model.prompt(take.text).embeds, theirs[f"{key} prompt"])
        assert take.frames.tolist() == theirs[f"{key} codes"].tolist()
        close(mi.logits(model, take)[:, :48], theirs[f"{key} logits"][: len(take.frames)])
        close(mi.render(model, take)[::16], theirs[f"{key} audio"], 1e-3)


def test_qwen3_tts_voices_long_takes_in_upstreams_chunks_and_attends_to_streamed_text(
    families, voice, tmp_path
):
    model = mi.load(families["qwen3-tts"], "cpu", **voice)
    take = mi.Take("long", TEXTS[1], np.random.default_rng(0).integers(32, size=(310, 4)))
    close(mi.render(model, take)[::211], released.recorded("qwen3-tts")[1]["long audio"], 1e-3)
    with mi.open_states(mi.record(model, take, tmp_path / "s.h5", [0], [1])) as states:
        seen = (states["long"].attention[0, 0] > 0).sum(1)
    columns = len(model.prompt(take.text).text_spans)
    assert seen[0] < columns
    assert seen.tolist() == np.minimum(seen[0] + np.arange(310), columns).tolist()
    assert model.sampling == mi.Sampling(temperature=0.9, top_k=50, repetition_penalty=1.05)


def test_cosyvoice2_equals_upstream(families, voice):
    model, theirs = mi.load(families["cosyvoice2"], "cpu", **voice), released.recorded("cosyvoice2")[1]
    takes = mi.generate(model, ["Hi.", "No [breath] no."], temperature=0, repetition_aware=None)
    for number, take in enumerate(takes):
        close(model.prompt(take.text).embeds, theirs[f"{number} prompt"])
        assert take.frames.tolist() == theirs[f"{number} codes"].tolist()
        close(mi.logits(model, take), theirs[f"{number} logits"][: len(take.frames)])
    close(model._reference.mels, theirs["mels"], 1e-3)
    close(model._reference.speaker, theirs["speaker"], 1e-3)
    assert model.dtype == torch.float32


def test_cosyvoice2_samples_by_upstreams_rule(families):
    sampling, rows = mi.load(families["cosyvoice2"], "cpu").sampling, 20_000
    logits = torch.linspace(0, -1.5, 40)
    logits[0] = 2.5
    shares = logits.softmax(0)
    # Top-p counts shares of the whole vocabulary; a token among the last ten is banned and redrawn from all.
    nucleus = shares * ((shares.cumsum(0) - shares < 0.8) & (torch.arange(40) < 25))
    nucleus /= nucleus.sum()
    expected = torch.cat([torch.zeros(1), nucleus[1:] + nucleus[0] * shares[1:] / shares[1:].sum()])
    sampler = Sampler(sampling, torch.device("cpu"))
    sampler.add(range(0, rows << 40, 1 << 40), [mi.Prompt(torch.zeros(1, 1), [], [])] * rows)
    sampler.remember(torch.zeros(rows, dtype=torch.long))
    drawn = torch.bincount(sampler.first(logits.expand(rows, -1)), minlength=40) / rows
    assert drawn[0] == 0
    np.testing.assert_allclose(drawn, expected, atol=0.006)


@pytest.mark.parametrize("family", ["qwen3-tts", "cosyvoice2"])
def test_a_stop_is_barred_for_as_long_as_upstream_bars_it(families, family):
    model = mi.load(families[family], "cpu")
    eager = torch.zeros(model.codebook_sizes[0]).index_fill(0, model.stop_ids[:1], 100)
    eager[model.stop_ids[1:]] = -100
    with model.head.register_forward_hook(lambda _, __, logits: logits + eager):
        (take,) = mi.generate(model, "abc")
    assert (len(take.frames), take.hit_cap) == ({"qwen3-tts": 2, "cosyvoice2": 6}[family], False)


def test_a_cosyvoice_recipe_cannot_run_code(tmp_path):
    (tmp_path / "r.yaml").write_text(
        f"a: !apply:os.mkdir [{tmp_path / 'ran'}]\nflow: !new:subprocess.Popen\n  args: ls"
    )
    for key in ("a", "flow"):
        with pytest.raises(mi.UserError, match="was not run"):
            Recipe(tmp_path / "r.yaml").get(key)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("cloned", [False, True])
def test_csm_equals_upstream(families, voice, cloned):
    folder, model = folder_of(families["csm"]), mi.load(families["csm"], "cpu", **voice if cloned else {})
    upstream, processor = (
        tf.CsmForConditionalGeneration.from_pretrained(folder),
        tf.AutoProcessor.from_pretrained(folder),
    )
    assert model.sampling == model._depth_sampling == mi.Sampling(temperature=0.9, top_k=50)
    said = [{"type": "text", "text": released.VOICE_TEXT}, {"type": "audio", "path": released.voice()}]
    for take in mi.generate(model, TEXTS, max_frames=9, temperature=0):
        chat = [{"role": "0", "content": said}] * cloned + [
            {"role": "0", "content": [{"type": "text", "text": take.text}]}
        ]
        inputs = processor.apply_chat_template(chat, tokenize=True, return_dict=True)
        theirs = upstream.generate(
            **inputs, max_new_tokens=9, do_sample=False, depth_decoder_do_sample=False, output_audio=True,
            output_logits=True, return_dict_in_generate=True,
        )  # fmt: skip
        assert len(model.prompt(take.text)) == inputs["input_ids"].shape[1]
        assert take.frames.tolist() == theirs.sequences[0].tolist()
        close(mi.logits(model, take), torch.cat(theirs.logits))
        close(mi.render(model, take), theirs.audio[0])


def test_csm_stops_on_a_frame_of_zeros(families):
    model = mi.load(families["csm"], "cpu")
    model._net.depth_decoder.codebooks_head.weight.zero_()
    with model.head.register_forward_hook(lambda _, __, logits: logits * 0):
        (take,) = mi.generate(model, "abc", temperature=0)
    assert (take.frames.shape, take.hit_cap, len(mi.render(model, take))) == ((0, 4), False, 0)


def test_a_llasa_voice_goes_before_the_text_and_the_speech_and_is_cut_from_the_audio(families, voice):
    model = mi.load(families["llasa"], "cpu", **voice)
    codes, prompt = model._reference.tolist(), model.prompt("Very big.")
    spoken = "".join(f"<|s_{code}|>" for code in codes)
    assert model.tokenizer.decode(prompt.penalised).endswith(
        "START|>A wooden canoe. Very big.<|TEXT_UNDERSTANDING_END|><|end|>assistant: "
        f"<|SPEECH_GENERATION_START|>{spoken}"
    )
    assert model.tokenizer.decode([prompt.penalised[at] for at in prompt.text_positions]) == "Very big."
    audio = mi.render(
        model, mi.Take("t", "Very big.", model.tokenizer.convert_tokens_to_ids(["<|s_3|>"] * 5))
    )
    whole = model.codec.decode(audio_codes=torch.tensor([[codes + [3] * 5]])).audio_values.ravel()
    assert len(codes) == 66
    np.testing.assert_allclose(audio, whole[-5 * 320 :], atol=1e-5)


@pytest.mark.parametrize("variant", ["F5TTS_v1_Base", "F5TTS_Base"])
def test_f5_equals_upstream_from_the_reference_clip_to_the_waveform(families, variant, tmp_path):
    clip = released.save_voice(tmp_path, quiet_s=0.2)
    model = mi.load(families["f5"], "cpu", voice=clip, voice_text=released.VOICE_TEXT, variant=variant)
    theirs = released.recorded("f5")[1]
    for number, audio in enumerate(mi.speak(model, TEXTS, steps=4)):
        close(audio[::32], theirs[f"{variant} {number}"], 2e-5)
    assert [f5.spelt(str(text)) for text in theirs["texts"]] == theirs["spelt"].tolist()
    assert len(mi.speak(model, "Hi.", seconds=2, steps=1)[0]) == pytest.approx(48_000, abs=256)


def test_vits_equals_upstream_under_each_arm(families):
    model, folder = mi.load(families["vits"], "cpu"), folder_of(families["vits"])
    upstream, inputs = (
        tf.VitsModel.from_pretrained(folder),
        tf.AutoTokenizer.from_pretrained(folder)(TEXTS[1], return_tensors="pt"),
    )
    for changes, attributes in [
        ({}, {}),
        ({"duration_noise": 1.6}, {"noise_scale_duration": 1.6}),
        ({"duration_noise": 1.6, "rate": 1.35}, {"speaking_rate": 1.35}),
    ]:
        vars(upstream).update(attributes)
        torch.manual_seed(mi.Line(TEXTS[1], 3).noise_seed)
        theirs = upstream(**inputs).waveform[0].detach()
        close(mi.speak(model, TEXTS, seeds=3, **changes)[1], theirs, 1e-5)


@needs_espeak
def test_piper_is_intelligible_and_its_noise_belongs_to_the_text_and_seed(judge):
    model, text = mi.load("piper"), "The dog ran, and it was big."
    first, other, again, _ = mi.speak(model, [text, text], seeds=[0, 1])
    assert np.array_equal(first, again)
    assert not np.array_equal(first[:9000], other[:9000])
    assert len(mi.speak(model, text, rate=1.35)[0]) < 0.9 * len(first)
    assert [c for c in model.phonemes("No, no. No? 3.5") if c in ",.?"] == list(",.?")
    assert mi.doctor(model, judge.name).passed.all()


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("family", ["llasa", "qwen3-tts", "cosyvoice2", "csm"])
def test_each_family_conforms_and_its_takes_do_not_depend_on_the_batch(
    families, family, device, silent_cosyvoice
):
    model = every_family.assert_conforms(families[family], device=device, voice="default")
    width, theta = model.blocks[0].self_attn.head_dim, model.stack.config.rope_parameters["rope_theta"]
    torch.testing.assert_close(
        model.stack.rotary_emb.inv_freq.cpu(), theta ** -(torch.arange(0, width, 2) / width)
    )
    if family == "csm":
        with pytest.raises(mi.UserError, match="TransformerLens has no"):
            mi.to_transformer_lens(model)
    else:
        every_family.assert_wraps_in_transformer_lens(model)


@pytest.mark.parametrize(("family", "budget_s"), [("qwen3-tts", 0.6), ("cosyvoice2", 0.3), ("csm", 0.6)])
def test_each_family_runs_a_whole_study_with_patching(
    families, family, budget_s, tiny_judge, voice, tmp_path, silent_cosyvoice
):
    every_family.assert_runs_a_whole_study(families[family], tmp_path, tiny_judge, budget_s, **voice)


@pytest.mark.parametrize("method", ["default", "paper"])
def test_the_oracle_duration_is_the_controls(families, tiny_judge, tmp_path, method):
    run = mi.run(
        out=tmp_path, model=families["f5"], judge=tiny_judge, seeds=[0], templates=["t2"], counts=[1, 6],
        conditions=["oracle-duration"], sampling={"steps": 1}, method=method,
    )  # fmt: skip
    seconds = run.takes.set_index("take_id").duration_s
    controls = [run.model.free_seconds(item.text) for item in mi.items(families=["control_word"], counts=[6])]
    wanted = np.median(controls) if method == "paper" else seconds["ct_no_t2_k06_s0"]
    assert seconds["wr_no_t2_k06_s0@oracle-duration"] == pytest.approx(wanted, abs=0.02)
    assert seconds["wr_no_t2_k06_s0"] < wanted - 0.3
    assert (len(seconds), run.study.analyses, "decoding" in run.summary) == (5, ["behavior"], True)


def test_a_synthesis_only_study_resumes_and_remakes_lost_audio(families, tiny_judge, tmp_path, cli):
    settings = {
        "model": families["vits"],
        "judge": tiny_judge,
        "seeds": [0],
        "templates": ["t1"],
        "counts": [6],
    }
    clip = mi.run(out=tmp_path, **settings).folder.clip("wr_very_t1_k06_s0")
    before = clip.read_bytes()
    clip.unlink()
    run = mi.run(tmp_path, conditions=["rate=1.35", "duration-noise=1.6"])
    assert (clip.read_bytes(), len(run.takes)) == (before, 6)
    assert run.takes.groupby("condition").frames.sum().pipe(lambda frames: frames["rate=1.35"] < frames[""])
    for command in ("capture", "patch"):
        assert "whole utterance at once" in cli(command, tmp_path)[2]


@pytest.mark.parametrize(
    ("family", "settings", "message"),
    [
        ("vits", {"analyses": ["rank"]}, "no states for rank"),
        ("vits", {"conditions": ["greedy"]}, "no setting temperature"),
        ("vits", {"conditions": ["oracle-duration"]}, "cannot be given a duration"),
        ("vits", {"voice": "default"}, "cannot clone"),
        ("csm", {"sampling": {"rate": 2}}, "no setting rate"),
        ("csm", {"options": {"language": "english"}}, "has no options"),
        ("qwen3-tts", {"options": {"language": "englsh"}}, "Did you mean 'english'"),
        ("qwen3-tts", {"options": {"streaming": "no"}}, "must be like True"),
        ("qwen3-tts", {"voice_text": "Hello."}, "Give that clip"),
        ("qwen3-tts", {"voice": "nowhere.wav", "voice_text": "Hello."}, "no reference clip"),
        ("cosyvoice2", {}, "git clone --recursive"),
    ],
)
def test_what_a_family_cannot_do_is_refused_before_any_work(
    families, family, settings, message, tmp_path, monkeypatch
):
    monkeypatch.delenv(needs.CHECKOUT_VARIABLE, raising=False)
    with pytest.raises(mi.UserError, match=message):
        mi.run(out=tmp_path / "run", model=families[family], counts=[2], **settings)
    assert not (tmp_path / "run").exists()


def test_a_reference_that_says_a_counted_word_is_refused_and_the_default_says_none(families, voice, tmp_path):
    with pytest.raises(mi.UserError, match="says 'very', which item wr_very_t1_k02 counts"):
        mi.run(out=tmp_path, model=families["csm"], counts=[2], **voice | {"voice_text": "A VERY old canoe."})
    assert not any(units_among(words_of(DEFAULT_TEXT), item) for item in mi.items(set_names()))


def test_resuming_in_another_voice_is_refused(families, voice, tiny_judge, tmp_path):
    mi.run(
        out=tmp_path,
        model=families["csm"],
        judge=tiny_judge,
        templates=["t1"],
        counts=[1],
        budget_s=0.3,
        analyses=[],
    )
    with pytest.raises(mi.UserError, match=r"Cannot resume.*, voice "):
        mi.run(tmp_path, **voice)


def test_bad_reference_clips_are_named(families, tmp_path):
    for name, audio in {
        "is silent": np.zeros(32_000),
        "must last": np.ones(800),
        "up to 12 s": released.voice(16_000, 13),
    }.items():
        soundfile.write(tmp_path / "v.wav", audio, 16_000)
        with pytest.raises(mi.UserError, match=name):
            mi.load(families["f5"], voice=tmp_path / "v.wav", voice_text="Hello.")


def test_text_past_cosyvoices_own_limit_is_left_out(families):
    model = mi.load(families["cosyvoice2"], "cpu")
    with model.head.register_forward_hook(lambda _, __, logits: logits.index_fill(-1, model.stop_ids, -100)):
        (take,) = mi.generate(model, "ab")
    assert (len(take.frames), take.hit_cap) == (40, True)
    with pytest.raises(mi.UserError, match="41 frames, and the limit is 40"):
        mi.logits(model, mi.Take("t", "ab", [0] * 41))
    with pytest.raises(mi.UserError, match=r"too long.*limit is 8192"):
        mi.speak(mi.load(families["f5"]), "very " * 900)


@pytest.mark.parametrize("family", ["llasa", "qwen3-tts", "cosyvoice2", "csm", "f5", "vits", "flow", "piper"])
def test_another_familys_checkpoint_is_refused(families, checkpoints, family):
    for other in (checkpoints["llama"], families["qwen3-tts" if family == "vits" else "vits"]):
        with pytest.raises(mi.UserError, match=r"is not a|has no|Cannot read|is an \.onnx|needs espeak"):
            mi.load(f"{family}:{folder_of(other)}")


def test_a_missing_weight_or_a_pickle_with_code_is_fatal(families, tmp_path):
    shapes = released.recorded("qwen3-tts")[0]
    del shapes["model.safetensors"]["talker.model.norm.weight"]
    with pytest.raises(mi.UserError, match=r"lacks weights .*stack.norm.weight"):
        mi.load(f"qwen3-tts:{released.save_qwen3_tts(tmp_path / 'q', shapes)}")
    folder = shutil.copytree(folder_of(families["cosyvoice2"]), tmp_path / "c")
    torch.save({"weight": shutil.rmtree}, folder / "llm.pt")
    with pytest.raises(mi.UserError, match="It was not run"):
        mi.load(f"cosyvoice2:{folder}")


@pytest.mark.parametrize("name", ["csm:someone/gated", "qwen3-tts:someone/gated", "text:someone/gated"])
def test_a_gated_repository_says_how_to_get_in(name, monkeypatch):
    class Gated(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(401)
            self.send_header("X-Error-Code", "GatedRepo")
            self.send_header("Content-Length", "0")
            self.end_headers()

        do_HEAD = do_GET

        def log_message(self, *_):
            pass

    with HTTPServer(("127.0.0.1", 0), Gated) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        address = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        monkeypatch.setattr(constants, "ENDPOINT", address)
        monkeypatch.setattr(
            constants, "HUGGINGFACE_CO_URL_TEMPLATE", address + "/{repo_id}/resolve/{revision}/{filename}"
        )
        try:
            with pytest.raises(mi.UserError, match=r"is gated.*hf auth login"):
                mi.load(name)
        finally:
            server.shutdown()


def test_models_lists_every_preset_and_what_to_install(cli, monkeypatch):
    monkeypatch.setattr(needs, "find_spec", lambda module: module != "TTS")
    status, out, _ = cli("models")
    assert status == 0
    assert {line.split()[0] for line in out.splitlines() if line} >= {*PRESETS, "text:SOURCE", "flow:SOURCE"}
    assert out.count('pip install ".[xtts]"') == 1
    status, _, error = cli("run", "--model", "xtts-v2")
    assert (status, 'pip install ".[xtts]"' in error) == (2, True)


def test_doctor_passes_real_models_and_fails_a_random_one(cli, checkpoints):
    status, out, _ = cli("doctor", "demo")
    assert (status, out.count("ok  ")) == (0, 8)
    status, out, _ = cli("doctor", checkpoints["bloom"])
    assert (status, "skipped attention" in out, "FAILED  a plain sentence" in out) == (1, True, True)


BREAKAGES = {
    "weights are whole": lambda model: model.blocks[1].mlp.up_proj.weight[0, 0].fill_(torch.nan),
    "stepwise equals teacher-forced": lambda model: vars(model).update(
        embed=lambda frames, offset, prompts: LlasaBackbone.embed(model, frames, 0, prompts) * (1 + offset)
    ),
    "hooks fire": lambda model: vars(model).update(blocks=[torch.nn.Identity(), *model.blocks]),
    "frames decode": lambda model: vars(model).update(decode=lambda *_: np.full(9, np.nan)),
}


@pytest.mark.parametrize("check", BREAKAGES)
def test_a_broken_adapter_fails_its_check_and_no_study_runs(families, check, monkeypatch, tmp_path):
    model = mi.load(families["llasa"], "cpu")
    BREAKAGES[check](model)
    assert mi.doctor(model).iloc[-1][["check", "passed"]].tolist() == [check, False]
    monkeypatch.setattr("mechinterp.runs.pipeline.load_model", lambda study: model)
    with pytest.raises(mi.UserError, match=check):
        mi.run(out=tmp_path / "run", model=families["llasa"], counts=[2])
    assert not (tmp_path / "run").exists()


def test_a_qwen3_tts_checkpoint_that_cannot_clone_is_named(families, tmp_path):
    folder = shutil.copytree(folder_of(families["qwen3-tts"]), tmp_path / "q")
    config = json.loads((folder / "config.json").read_text()) | {"tts_model_type": "custom_voice"}
    (folder / "config.json").write_text(json.dumps(config))
    with pytest.raises(mi.UserError, match="custom_voice checkpoint"):
        mi.load(f"qwen3-tts:{folder}")
