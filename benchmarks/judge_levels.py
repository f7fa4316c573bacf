"""Whether level, offset and silence change a count. It needs espeak-ng, and an ffmpeg built with flite.

The constants of judge/background.py were checked on en-us, kal16 and awb saying "go", "cold",
"happy", "never" and "small". The voices and words here are held out.
"""

import io
import subprocess

import numpy as np
import soundfile

from benchmarks.harness import say
from mechinterp.arrays import resampled
from mechinterp.judge import SMALL_JUDGE
from mechinterp.judge.hearing import hear
from mechinterp.judge.labels import MAX_FLATNESS
from mechinterp.judge.loading import load_judge
from mechinterp.stimuli.item import Carrier

RATE = 16_000
VOICES = ("en-gb-x-rp", "en-us+f3", "rms", "slt")
WORDS = ("very", "no", "far", "blue", "quick", "bell")
RNG = np.random.default_rng(0)


def spoken(voice, text):
    command = ["ffmpeg", "-f", "lavfi", "-i", f"flite=text={text}:voice={voice}", "-f", "wav", "-"]
    if voice.startswith("en"):
        command = ["espeak-ng", "-v", voice, "-s", "150", "--stdout", text]
    wav = subprocess.run(command, capture_output=True, check=True).stdout
    return resampled(*soundfile.read(io.BytesIO(wav)), RATE)


def in_16_bits(audio):
    soundfile.write(file := io.BytesIO(), audio, RATE, "PCM_16", format="WAV")
    return soundfile.read(io.BytesIO(file.getvalue()))[0]


def hiss(seconds, rms, pink=False):
    noise = RNG.standard_normal(seconds * RATE)
    if pink:
        hertz = np.fft.rfftfreq(len(noise), 1 / RATE).clip(20)
        noise = np.fft.irfft(np.fft.rfft(noise) / np.sqrt(hertz))
        noise /= noise.std()
    return rms * noise


CHANGES = {
    "none": lambda a: a,
    "-40 dB, 16 bits": lambda a: in_16_bits(a * 0.01),
    "-60 dB, floats": lambda a: a * 0.001,
    "-60 dB, 16 bits": lambda a: in_16_bits(a * 0.001),
    "offset of 0.2": lambda a: a + 0.2,
    "8 s of hiss after": lambda a: np.r_[a, hiss(8, 0.003)],
    "8 s of hiss before": lambda a: np.r_[hiss(8, 0.001), a],
    "60 s of pink noise each side": lambda a: np.r_[hiss(60, 0.002, True), a, hiss(60, 0.002, True)],
    "60 s of hiss each side": lambda a: np.r_[hiss(60, 0.003), a, hiss(60, 0.003)],
    "8 s of zeros after": lambda a: np.pad(a, (0, 8 * RATE)),
    "60 s of zeros each side": lambda a: np.pad(a, 60 * RATE),
    "-40 dB, hiss and offset": lambda a: in_16_bits(np.r_[hiss(8, 1e-4), a * 0.01, hiss(8, 1e-4)] + 0.05),
}


def main():
    judge, clips = load_judge(SMALL_JUDGE), []
    for voice in VOICES:
        for number, word in enumerate(WORDS):
            copies = [word] * (2 + number % 3)
            item = Carrier("known", "the answer was", word, "today", ()).item("known", copies)
            clips.append((item, spoken(voice, " ".join(["the answer was", *copies, "today"]))))
    for name, change in CHANGES.items():
        right = degenerate = 0
        for item, audio in clips:
            heard = hear(judge, change(audio).astype(np.float32), RATE, item)
            if heard.spectral_flatness > MAX_FLATNESS or not heard.transcript.strip():
                degenerate += 1
            else:
                right += sum(word.word == item.target for word in heard.words) == item.expected
        say(f"{name}: {right} of {len(clips)} counted exactly, {degenerate} degenerate")


if __name__ == "__main__":
    main()
