import os
import shutil
import subprocess
import sys

import jiwer
import numpy as np
import pandas as pd
import pytest
import soundfile
import torch
import transformers as tf
from safetensors.torch import load_file

import mechinterp as mi
from mechinterp.flow.evaluation import diagnose, scoring
from mechinterp.flow.evaluation.quality.similarity import Similarity
from mechinterp.flow.evaluation.quality.utmos import Utmos
from mechinterp.flow.evaluation.scores import flow_scores
from mechinterp.flow.evaluation.sentence_lists import read_sentence_list
from mechinterp.flow.sampler import sample
from mechinterp.flow.symbols import Symbols
from mechinterp.flow.training.corpus import read_corpus
from mechinterp.flow.training.objective import FlowLoss
from mechinterp.flow.training.optimiser import Optimiser
from mechinterp.flow.training.recipe import Recipe
from mechinterp.judge import SMALL_JUDGE
from mechinterp.judge.normalise import benchmark_error_rate
from tests import released, tiny
from tests.runs import FLOW_WORDS, write_flow_recipe

CPU = torch.device("cpu")


@pytest.fixture(scope="module")
def recipe(say, tmp_path_factory):
    return write_flow_recipe(tmp_path_factory.mktemp("speech"), say)


@pytest.fixture(scope="module")
def trained(recipe, tmp_path_factory):
    return mi.train_flow(recipe, tmp_path_factory.mktemp("flow") / "looped", "cpu")


@pytest.fixture(scope="module")
def sentences(recipe, say):
    """In Seed-TTS's format, with a recording of each."""
    (recipe.parent / "wavs").mkdir()
    texts = {"one": "very big dog", "two": "blue field", "three": "far far dog"}
    for name, text in texts.items():
        soundfile.write(recipe.parent / "wavs" / f"{name}.wav", say(text.split()), 16_000)
    (recipe.parent / "meta.lst").write_text(
        "".join(f"{name}|field|field.flac|{text}\n" for name, text in texts.items())
    )
    return recipe.parent / "meta.lst"


@pytest.fixture(scope="module")
def quality(tmp_path_factory):
    folder, (shapes, _) = tmp_path_factory.mktemp("quality"), released.recorded("quality")
    classifier = {"loss_calculator.projection.weight": torch.ones(3, 256)}
    torch.save({"model": released.weights_of(shapes["speaker"]) | classifier}, folder / "speaker.pth")
    torch.save(released.weights_of(shapes["utmos"]), folder / "utmos.pt")
    return folder


def weights_in(folder):
    return load_file(folder / "model.safetensors")


def test_training_lowers_the_loss_and_leaves_a_curve(recipe, tmp_path, cli):
    status, out, _ = cli("flow", "train", recipe, "--updates", 60, "--layout", "0,0", "--out", tmp_path)
    losses = pd.read_csv(tmp_path / "loss.csv").loss
    assert (status, out.strip(), len(losses)) == (0, str(tmp_path), 60)
    assert losses[-10:].mean() < losses[:10].mean() - 3 * losses[:10].std()
    assert (tmp_path / "loss.svg").read_text().count("<path") > 10


def test_an_interrupted_run_resumes_exactly_from_its_last_checkpoint(recipe, trained, tmp_path, monkeypatch):
    step, updates = Optimiser.step, []

    def failing(self, update):
        updates.append(update)
        if len(updates) == 6:
            raise KeyboardInterrupt
        return step(self, update)

    monkeypatch.setattr(Optimiser, "step", failing)
    with pytest.raises(KeyboardInterrupt):
        mi.train_flow(recipe, tmp_path, "cpu")
    torch.manual_seed(5)
    mi.train_flow(recipe, tmp_path, "cpu")
    assert updates == [0, 1, 2, 3, 4, 5, 4, 5, 6, 7]
    for name in ("model.safetensors", "loss.csv"):
        assert (tmp_path / name).read_bytes() == (trained / name).read_bytes()
    with pytest.raises(mi.UserError, match=r"learning_rate was 0\.01 and is now 0\.5"):
        mi.train_flow(recipe, tmp_path, "cpu", learning_rate=0.5)


def test_the_published_weights_are_a_moving_average(recipe, tmp_path, monkeypatch):
    step, history = Optimiser.step, []

    def noting(self, update):
        done = step(self, update)
        history.append(self.state()["weights"]["velocity.bias"].clone())
        return done

    monkeypatch.setattr(Optimiser, "step", noting)
    average = 0
    mi.train_flow(recipe, tmp_path, "cpu", ema=0.6)
    for update, weight in enumerate(history):
        decay = min(0.6, 1 - (1 + update) ** (-2 / 3))
        average = decay * average + (1 - decay) * weight
    torch.testing.assert_close(weights_in(tmp_path)["velocity.bias"], average)


def test_two_processes_train_as_one_does(recipe, trained, tmp_path):
    launch = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--nproc-per-node=2",
        "--master-addr=127.0.0.1",
        "--master-port=29617",
    ]
    environment = os.environ | {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
    command = [
        *launch,
        "-m",
        "mechinterp",
        "flow",
        "train",
        recipe,
        "--device",
        "cpu",
        "--out",
        tmp_path / "two",
    ]
    finished = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert finished.returncode == 0, finished.stderr[-3000:]
    assert finished.stderr.count("Training: 8 to do") == 1
    pd.testing.assert_frame_equal(
        *(pd.read_csv(x / "loss.csv") for x in (tmp_path / "two", trained)), atol=2e-3
    )


def test_mel_features_from_a_libritts_folder_with_mixed_precision(recipe, families, tmp_path, monkeypatch):
    monkeypatch.setattr("mechinterp.flow.training.batches._KEPT_IN_MEMORY", 0)
    for number, word in enumerate(FLOW_WORDS):
        (chapter := tmp_path / "LibriTTS" / "train-clean-100" / "19" / str(number % 2)).mkdir(
            parents=True, exist_ok=True
        )
        soundfile.write(chapter / f"19_{number}.wav", *soundfile.read(recipe.parent / f"{word}.flac"))
        (chapter / f"19_{number}.normalized.txt").write_text(f"{word.title()}.")
    shutil.copytree(chapter, tmp_path / "LibriTTS" / "test-clean")
    assert len(read_corpus(tmp_path / "LibriTTS")) == len(read_corpus(tmp_path)) == len(FLOW_WORDS)
    settings = {"features": "mel", "text": "padded", "join": [1, 1], "updates": 2, "precision": "bfloat16"}
    out = mi.train_flow(recipe, tmp_path / "model", "cpu", data=tmp_path / "LibriTTS", **settings)
    shutil.copytree(f"{families['f5'].partition(':')[2]}/vocos", out / "vocos")
    model = mi.load(f"flow:{out}")
    assert (model.sample_rate, len(mi.speak(model, "Very.", seconds=1, steps=2)[0])) == (24_000, 93 * 256)
    (chapter / f"19_{number}.normalized.txt").unlink()
    with pytest.raises(mi.UserError, match=r"has no 19_\d\.normalized\.txt"):
        read_corpus(tmp_path / "LibriTTS")


@pytest.mark.parametrize(
    ("manifest", "settings", "message"),
    [
        ("audio,text\n", {}, "holds no clips"),
        ("audio,text\nnowhere.wav,hello", {}, "line 2: there is no audio file"),
        ("audio,text\nbad.wav,hello", {}, r"Cannot read the clip .*bad\.wav"),
        ("audio,text\ncut.flac,hello", {}, r"cut\.flac is damaged"),
        ("audio,text\nshort.wav,hello", {}, "None of the 1 clips"),
        ("audio,text\nshort.wav,", {}, "text is empty"),
        ("", {"layout": "0,2"}, "never block 1"),
        ("", {"widht": 3}, "Did you mean 'width'"),
    ],
)
def test_bad_training_input_is_explained(recipe, tmp_path, manifest, settings, message):
    (tmp_path / "bad.wav").write_text("not audio")
    (tmp_path / "cut.flac").write_bytes((recipe.parent / "field.flac").read_bytes()[:3000])
    soundfile.write(tmp_path / "short.wav", np.zeros(100), 16_000)
    (tmp_path / "m.csv").write_text(manifest)
    with pytest.raises(mi.UserError, match=message):
        mi.train_flow(recipe, tmp_path / "out", "cpu", data=tmp_path / "m.csv", **settings)


def test_a_diverging_run_stops_and_publishes_nothing(recipe, tmp_path):
    with pytest.raises(mi.UserError, match="has diverged"):
        mi.train_flow(recipe, tmp_path, "cpu", learning_rate=1e30, checkpoint_every=8)
    assert not (tmp_path / "model.safetensors").exists()


def test_the_papers_recipe_is_the_default_of_every_setting():
    assert Recipe.read("paper") == Recipe()


def test_a_manifest_as_a_spreadsheet_saves_it(recipe):
    (messy := recipe.parent / "messy.csv").write_bytes(
        "\ufeffMy clips\r\n\r\nAudio File;Text\r\n.\\dog.flac;NA\r\n;\r\n".encode()
    )
    assert read_corpus(messy) == [(recipe.parent / "dog.flac", "NA")]
    messy.write_text('audio_file|text\ndog.flac|"Come here," he said.\nbig.flac|"Go\nfar.flac|on."')
    assert [text for _, text in read_corpus(messy)] == ['"Come here," he said.', '"Go', 'on."']
    messy.write_text('audio,text\ndog.flac,"Come here,\nhe said."')
    with pytest.raises(mi.UserError, match=r"line 2: .*keep each text on one line"):
        read_corpus(messy)


def test_the_published_list_formats(sentences, tmp_path):
    first = read_sentence_list(sentences)[0]
    assert first == (
        "one",
        "very big dog",
        sentences.parent / "wavs/one.wav",
        sentences.parent / "field.flac",
        "field",
    )
    (tmp_path / "61" / "70968").mkdir(parents=True)
    for name in ("0001", "0002"):
        (tmp_path / "61" / "70968" / f"61-70968-{name}.flac").touch()
    line = '61-70968-0001\t3.61\t"Give not," he said.\t61-70968-0002\t2.97\tA golden fortune.\r\n'
    (listed := sentences.parent / "pc.lst").write_text(f"LibriSpeech-PC\n\n{line}{line}")
    first, second = read_sentence_list(listed, tmp_path)
    assert (first.id, second.id, first.prompt_text) == (
        "61-70968-0002",
        "61-70968-0002#2",
        '"Give not," he said.',
    )
    assert (first.prompt.name, first.recording.name) == ("61-70968-0001.flac", "61-70968-0002.flac")
    with pytest.raises(mi.UserError, match="line 3: there is no prompt_audio file"):
        read_sentence_list(listed)


def test_the_quality_models_equal_upstreams(quality, tmp_path):
    audio, theirs = torch.from_numpy(released.voice(16_000)), released.recorded("quality")[1]
    np.testing.assert_allclose(
        Similarity(str(quality / "speaker.pth"), CPU).embedding(audio), theirs["speaker"], atol=2e-4
    )
    assert Utmos(quality / "utmos.pt", CPU)(audio) == pytest.approx(float(theirs["utmos"]), abs=1e-4)
    assert Utmos(quality / "utmos.pt", CPU)(audio.flip(0)) != pytest.approx(float(theirs["utmos"]), abs=1e-3)
    upstream = tf.WavLMForXVector(tf.WavLMConfig(**tiny.SMALL_WAV2VEC2, tdnn_dim=[8] * 5)).eval()
    upstream.save_pretrained(tmp_path)
    tf.Wav2Vec2FeatureExtractor(do_normalize=False).save_pretrained(tmp_path)
    pair = upstream(torch.stack([audio, audio.flip(0)])).embeddings
    assert Similarity(str(tmp_path), CPU)(audio, audio.flip(0)) == pytest.approx(
        torch.cosine_similarity(*pair, dim=0).item(), abs=1e-4
    )


def test_evaluate_scores_every_metric_and_resumes(trained, families, sentences, quality, tmp_path, cli):
    models = [trained, families["f5"]]
    arguments = [
        "flow",
        "evaluate",
        *models,
        "--list",
        sentences,
        "--out",
        tmp_path,
        "--judge",
        SMALL_JUDGE,
        "--seed",
        0,
        "--steps",
        1,
    ]
    status, out, _ = cli(*arguments)
    assert (status, "SIM-o is missing" in out, "UTMOS is missing" in out) == (0, True, True)
    made = {path: path.stat().st_mtime_ns for path in tmp_path.glob("audio/*")}
    result = mi.evaluate_flow(
        models,
        sentences,
        tmp_path,
        [1, 2],
        [0],
        judge=SMALL_JUDGE,
        speaker_model=quality / "speaker.pth",
        utmos=quality / "utmos.pt",
    )
    scores, clips = result.tables["flow_scores"], result.tables["flow_clips"]
    assert made.items() <= {path: path.stat().st_mtime_ns for path in tmp_path.glob("audio/*")}.items()
    assert (len(scores), len(clips), result.summary["flow_scores"]["missing"]) == (5, 15, [])
    assert scores[["wer", "sim", "utmos"]].notna().all(axis=None)
    assert clips.wer.tolist() == pytest.approx(
        [100 * jiwer.wer(c.text, c.transcript.lower().replace("'", "")) for c in clips.itertuples()]
    )
    with pytest.raises(mi.UserError, match="holds flow evaluate on"):
        mi.diagnose_flow(trained, sentences, tmp_path, removal=False)
    resources = result.tables["flow_resources"]
    assert (resources.peak_mb > 4 * resources.parameters_m).all()
    assert (resources.real_time_factor > 0).all()
    assert cli("figures", tmp_path, "--out", tmp_path / "figures", "--width", "column")[0] == 0
    assert (tmp_path / "figures" / "wer_by_steps-column.pdf").exists()


def test_a_default_judge_that_cannot_be_had_makes_wer_missing(families, sentences, tmp_path, monkeypatch):
    monkeypatch.setattr("mechinterp.flow.evaluation.evaluate.PAPER_JUDGE", str(tmp_path / "nowhere"))
    result = mi.evaluate_flow(families["f5"], sentences, tmp_path / "out", 1, 0, limit=1)
    assert result.summary["flow_scores"]["verdict"] == "WER is missing"
    assert result.tables["flow_scores"].wer.isna().all()
    assert scoring.PAPER_JUDGE == "openai/whisper-large-v3"


def test_intervals_between_models_are_paired_by_utterance():
    rng = np.random.default_rng(0)
    hardness, extra = rng.uniform(0, 60, 200), rng.normal(2, 3, (2, 200))
    rows = [
        (m, 4, seed, u, hardness[u] + (m == "b") * extra[seed, u])
        for m in "ab"
        for seed in (0, 1)
        for u in range(200)
    ]
    clips = pd.DataFrame(rows, columns=["model", "steps", "seed", "utterance", "wer"]).assign(
        sim=np.nan, utmos=np.nan
    )
    (difference,) = flow_scores(clips, {}).tables["flow_differences"].itertuples()
    margin = 1.96 * extra.mean(0).std() / 200**0.5
    assert (difference.model, difference.minus) == ("b", "a")
    assert [difference.wer_low, difference.wer, difference.wer_high] == pytest.approx(
        extra.mean() + margin * np.arange(-1, 2), abs=0.02
    )


def test_diagnose_equals_a_direct_computation_from_the_stored_states(
    trained, sentences, tiny_judge, tmp_path, cli
):
    status, out, _ = cli(
        "flow",
        "diagnose",
        trained,
        "--list",
        sentences,
        "--out",
        tmp_path,
        "--judge",
        tiny_judge,
        "--keep",
        3,
    )
    updates, cosines = (
        pd.read_csv(tmp_path / f"flow_{name}.csv").set_index(["time", "branch"])
        for name in ("updates", "cosines")
    )
    assert (status, "cosine between a block's visits" in out) == (0, True)
    assert (len(updates), len(cosines), len(pd.read_csv(tmp_path / "flow_removal.csv"))) == (14 * 4, 14, 4)
    setting = time, branch = updates.index[-1]
    with mi.open_states(tmp_path) as states:
        outputs = [
            torch.from_numpy(states[f"looped {name} t={time} {branch}"].hidden).flatten(1)
            for name in ("one", "two", "three")
        ]
    sizes = torch.stack([x.diff(dim=0).norm(dim=1) / x[:-1].norm(dim=1) for x in outputs]).mean(0)
    alike = np.mean([torch.cosine_similarity(x[1] - x[0], x[2] - x[1], dim=0) for x in outputs])
    np.testing.assert_allclose(
        updates.sort_index(kind="stable").loc[setting].relative_update[1:], sizes, rtol=1e-3
    )
    assert cosines.cosine[setting] == pytest.approx(alike, abs=1e-3)
    assert (tmp_path / "report.html").read_text().count("<figure>") == 3


@torch.no_grad()
def test_removing_a_call_equals_a_layout_without_it(trained):
    model = mi.load(f"flow:{trained}", "cpu")
    network, said = model.flow.network, [model.flow.utterance("very big", None, 12, 0)]
    whole = sample(network, said, diagnose.EULER)
    with diagnose.without_call(model, 2):
        removed = sample(network, said, diagnose.EULER)
    assert torch.equal(sample(network, said, diagnose.EULER)[0], whole[0])
    network.architecture, network.calls = network.architecture.updated(layout=[0, 1, 2]), network.calls[:3]
    assert torch.equal(sample(network, said, diagnose.EULER)[0], removed[0])
    assert not torch.allclose(whole[0], removed[0], atol=1e-4)


def test_a_trained_model_is_a_model_for_a_study(trained, tiny_judge, tmp_path):
    (tmp_path / "mine.csv").write_text(
        "template,text,target,fillers,counts\nu,Big {} dog.,far,blue field,2 6"
    )
    run = mi.run(
        out=tmp_path / "run", model=f"flow:{trained}", stimuli=str(tmp_path / "mine.csv"), judge=tiny_judge,
        seeds=[0], conditions=["oracle-duration", "steps=4"],
    )  # fmt: skip
    frames = run.takes.set_index("take_id").frames
    assert frames["wr_far_u_k06_s0"] < frames["wr_far_u_k06_s0@oracle-duration"] == frames["ct_far_u_k06_s0"]
    with pytest.raises(mi.UserError, match="never learnt the character 'z'"):
        mi.speak(run.model, "zebra")


def test_one_bad_update_is_skipped(recipe, tmp_path, monkeypatch):
    forward, calls = FlowLoss.forward, iter(range(99))
    monkeypatch.setattr(
        FlowLoss, "forward", lambda *given: forward(*given) * (np.nan if next(calls) == 5 else 1)
    )
    mi.train_flow(recipe, tmp_path, "cpu")
    assert pd.read_csv(tmp_path / "loss.csv").loss.isna().tolist() == [update == 2 for update in range(8)]
    assert all(weight.isfinite().all() for weight in weights_in(tmp_path).values())


def test_wer_follows_the_benchmarks_rule_and_typographic_marks_are_folded():
    assert benchmark_error_rate("i went to-day, didn\u2019t I", "I went today. Didn't I?") == 0
    assert benchmark_error_rate("in nineteen ninety-five he left", "In 1995 he left") == 0.5
    symbols = Symbols.of(["don't cafe"])
    assert symbols.encode("Don\u2019t caf\u00e9").tolist() == symbols.encode("don't cafe").tolist()
