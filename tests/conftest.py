import pytest
import torch

import mechinterp as mi
from mechinterp.judge import SMALL_JUDGE
from mechinterp.judge.hearing import load_judge
from tests import tiny

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
DEVICES = [
    "cpu",
    pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")),
]


@pytest.fixture(scope="session")
def checkpoints(tmp_path_factory):
    """Tiny random checkpoints on disk, by model name."""
    folder = tmp_path_factory.mktemp("checkpoints")
    names = {kind: f"text:{tiny.save_text_model(kind, folder / kind)}" for kind in tiny.CONFIGS}
    return names | {"llasa": f"llasa:{tiny.save_llasa(folder / 'llasa')}", "demo": "demo"}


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
