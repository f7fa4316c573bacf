import gc
import hashlib
import json

import pytest
import torch
from huggingface_hub import constants

import mechinterp as mi
from mechinterp.backbones import registry
from mechinterp.judge import SMALL_JUDGE
from mechinterp.judge.loading import load_judge
from mechinterp.judge.records import Hearing, Word
from mechinterp.process import collect_garbage_less
from mechinterp.runs import making
from mechinterp.store import atomic
from mechinterp.switch import fast_paths_are_on
from tests import released, tiny
from tests.runs import SMALL, write_study

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
SLOWEST = ("recipes", "docs", "study", "workers", "faults", "patching", "statistics", "attention")
DEVICES = [
    "cpu",
    pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")),
]


@pytest.fixture(scope="session", autouse=True)
def own_cache(tmp_path_factory):
    """Runs note where their checkpoints are in the user's cache. The Hub's cache stays where it is."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HF_HOME", constants.HF_HOME)
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        yield


def pytest_collection_modifyitems(items):
    """The slowest files first, so that the workers finish together."""
    collect_garbage_less()
    gc.freeze()  # all that collection has imported
    items.sort(key=lambda item: item.path.stem.removeprefix("test_") not in SLOWEST)


@pytest.fixture(scope="session", autouse=True)
def each_clip_heard_once(tmp_path_factory, worker_id):
    """Many studies make the same clips, and the real recogniser is most of their time.

    Its own tests, and those of `score`, do not come this way.
    """
    base, hear = tmp_path_factory.getbasetemp(), making.hear
    (folder := (base if worker_id == "master" else base.parent) / "hearings").mkdir(exist_ok=True)

    def remembered(judge, audio, rate, item, method):
        if judge.name != SMALL_JUDGE:
            return hear(judge, audio, rate, item, method)
        key = hashlib.sha256(audio.tobytes() + repr((rate, item, method, fast_paths_are_on())).encode())
        if not (path := folder / key.hexdigest()).exists():
            atomic.write_text(path, json.dumps(hear(judge, audio, rate, item, method)))
        heard = Hearing(*json.loads(path.read_text()))
        return heard._replace(words=heard.words and [Word(*word) for word in heard.words])

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(making, "hear", remembered)
        yield


@pytest.fixture(scope="session")
def checkpoints(tmp_path_factory):
    """Tiny random checkpoints on disk, by model name."""
    folder = tmp_path_factory.mktemp("checkpoints")
    names = {kind: f"text:{tiny.save_text_model(kind, folder / kind)}" for kind in tiny.CONFIGS}
    return names | {"llasa": f"llasa:{tiny.save_llasa(folder / 'llasa')}", "demo": "demo"}


@pytest.fixture(scope="session")
def families(checkpoints, tmp_path_factory):
    """The same for the other speech families."""
    folder = tmp_path_factory.mktemp("families")
    folders = {
        "qwen3-tts": released.save_qwen3_tts(folder / "qwen", released.recorded("qwen3-tts")[0]),
        "cosyvoice2": released.save_cosyvoice2(folder / "cosy", released.recorded("cosyvoice2")[0]),
        "f5": released.save_f5(folder / "f5", released.recorded("f5")[0]),
        "csm": tiny.save_csm(folder / "csm"),
        "vits": tiny.save_vits(folder / "vits"),
    }
    return {family: f"{family}:{path}" for family, path in folders.items()} | {"llasa": checkpoints["llasa"]}


@pytest.fixture(scope="session")
def voice(tmp_path_factory):
    return {
        "voice": str(released.save_voice(tmp_path_factory.mktemp("voice"))),
        "voice_text": released.VOICE_TEXT,
    }


@pytest.fixture(scope="session")
def tiny_judge(tmp_path_factory):
    """A random recogniser, for studies of random models."""
    return str(tiny.save_judge(tmp_path_factory.mktemp("judge")))


@pytest.fixture(scope="session")
def finished(tmp_path_factory):
    return mi.run(out=tmp_path_factory.mktemp("run"), **SMALL)


@pytest.fixture(scope="session")
def many_batches(checkpoints, tmp_path_factory):
    """A study file with work enough to interrupt, and its unbroken run."""
    folder = tmp_path_factory.mktemp("batches")
    settings = {"model": checkpoints["llama"], "counts": [2], "families": ["word_rep", "control_word"]}
    settings |= {
        "seeds": list(range(8)),
        "sampling": {"temperature": 1.0},
        "analyses": ["rank"],
        "batch_size": 8,
    }
    study = write_study(folder / "s.toml", settings)
    return study, mi.run(study, folder / "unbroken").path


@pytest.fixture(scope="session")
def llama(checkpoints):
    return mi.load(checkpoints["llama"], device="cpu")


@pytest.fixture(scope="session")
def demo():
    return mi.load("demo", device="cpu")


@pytest.fixture(scope="session")
def smollm():
    return mi.load(f"text:{SMOLLM}", device="cpu")


@pytest.fixture(scope="session")
def gpt2():
    return mi.load("text:openai-community/gpt2", device="cpu")


@pytest.fixture(scope="session")
def judge():
    return load_judge(SMALL_JUDGE, "cpu")


@pytest.fixture(scope="session")
def say(demo):
    """Audio known to hold exactly these words: the demo codec voicing their training codes."""

    def speak(words, pause=0):
        codes = [c for word in words for c in demo.lexicon.renditions[word][0] + [0] * pause]
        return mi.render(demo, mi.Take("known", "very", codes))

    return speak


@pytest.fixture
def counter_family(monkeypatch):
    monkeypatch.setitem(registry.ADAPTERS, "counter", registry.Adapter("tests.counter:Counter"))
    monkeypatch.setitem(registry.ADAPTERS, "tally", registry.Adapter("tests.tally:Tally"))


@pytest.fixture
def cli(capsys, monkeypatch):
    """Run the command line in this process, giving (exit status, stdout, stderr)."""
    from mechinterp.cli.app import main

    def run(*arguments):
        monkeypatch.setattr("sys.argv", ["mechinterp", *map(str, arguments)])
        capsys.readouterr()
        with pytest.raises(SystemExit) as stopped:
            main()
        return stopped.value.code or 0, *capsys.readouterr()

    return run
