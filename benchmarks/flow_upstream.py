"""F5-TTS's side of `flow`: python -m benchmarks.flow_upstream TASK FOLDER, in a Python that has f5-tts."""

import csv
import json
import sys
from pathlib import Path

import numpy as np
import soundfile
import torch
from ema_pytorch import EMA
from f5_tts.model import CFM, DiT
from f5_tts.model.modules import MelSpec
from f5_tts.model.utils import convert_char_to_pinyin
from torch.nn.utils.rnn import pad_sequence
from transformers import pipeline

from benchmarks.harness import measured
from mechinterp.backbones.protocol import Line
from tests.upstream.f5 import loaded, saved


def _audio(name):
    return torch.from_numpy(soundfile.read(FOLDER / name, dtype="float32")[0])[None]


def _rows():
    with (FOLDER / "list.csv").open() as file:
        return list(csv.DictReader(file))


def _sampled(model, row, steps):
    """One sentence at a time, as F5-TTS's inference does. The features of the new speech."""
    prompt, frames = _audio(row["prompt_audio"]), round(soundfile.info(FOLDER / row["audio"]).frames / 256)
    text, lead = convert_char_to_pinyin([f"{row['prompt_text']} {row['text']}"]), prompt.shape[1] // 256
    options = {"cfg_strength": 2, "sway_sampling_coef": -1, "use_epss": False}
    seed = Line(row["text"], 0).noise_seed
    return model.sample(prompt.to(model.device), text, lead + frames, steps=steps, seed=seed, **options)[0][
        0, lead:
    ]


def sampling():
    model = loaded(FOLDER, JOB["shape"])
    _sampled(model, _rows()[0], 1)
    seconds, gb, made = measured(lambda: [_sampled(model, row, JOB["steps"]) for row in _rows()])
    return seconds, gb, [features[-1].tolist() for features in made]


def evaluation():
    def work():
        model, listener = loaded(FOLDER, JOB["shape"]), pipeline("automatic-speech-recognition", JOB["judge"])
        mel, transcripts = MelSpec(), []
        for number, row in enumerate(_rows()):
            # The recording through the vocoder too, which is the best that the model could do.
            for features in mel(_audio(row["audio"])), _sampled(model, row, JOB["steps"]).T[None]:
                audio = VOCOS.decode(features)[0].numpy()
                soundfile.write(FOLDER / f"upstream-{number}.flac", audio.clip(-1, 1), 24_000)
                transcripts.append(listener({"raw": audio, "sampling_rate": 24_000})["text"])
        return transcripts

    return measured(work)


def diagnosis():
    def work():
        model, sizes = loaded(FOLDER, JOB["shape"]), []

        def keep(_, inputs, output):
            sizes.append((output - inputs[0]).norm(dim=(1, 2)) / inputs[0].norm(dim=(1, 2)))

        for block in model.transformer.transformer_blocks:
            block.register_forward_hook(keep)
        for row in _rows():
            _sampled(model, row, 16)
        by_step = torch.stack(sizes).view(-1, 16, JOB["shape"]["depth"], 2)
        return by_step[:, JOB["steps"]].mean((0, 1, 3)).tolist()

    return measured(work)


def training():
    """Its trainer's update, in a plain loop over features that are made once."""

    def work():
        torch.manual_seed(0)
        rows, mel = _rows(), MelSpec()
        symbols = {symbol: i for i, symbol in enumerate(sorted({c for row in rows for c in row["text"]}))}
        model = CFM(DiT(**JOB["shape"], text_num_embeds=len(symbols)), vocab_char_map=symbols)
        optimiser, average = torch.optim.AdamW(model.parameters(), JOB["rate"], fused=True), EMA(model)
        schedule = torch.optim.lr_scheduler.LinearLR(optimiser, 1, 1e-8, JOB["updates"])
        clips = sorted(
            ((mel(_audio(row["audio"]))[0].T, row["text"]) for row in rows), key=lambda x: len(x[0])
        )
        batches, losses = [clips[at : at + JOB["clips"]] for at in range(0, len(clips), JOB["clips"])], []
        for update in range(JOB["updates"]):
            features, texts = zip(*batches[update % len(batches)], strict=True)
            lengths = torch.tensor(list(map(len, features)))
            loss = model(pad_sequence(features, batch_first=True), list(map(list, texts)), lens=lengths)[0]
            loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimiser.step(), schedule.step(), optimiser.zero_grad(), average.update()
            losses.append(loss.item())
        torch.save([model.state_dict(), optimiser.state_dict(), average.state_dict()], FOLDER / "upstream.pt")
        return float(np.mean(losses))

    with torch.enable_grad():
        return measured(work)


if __name__ == "__main__":
    torch.set_grad_enabled(False)
    FOLDER = Path(sys.argv[2])
    JOB = json.loads((FOLDER / "job.json").read_text())
    VOCOS = saved(FOLDER, JOB["shape"])[1]
    print(json.dumps(globals()[sys.argv[1]]()))
