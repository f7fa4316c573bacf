"""What each CPU fast path gains alone: its own work with it and without it, while the others stay on.

Times are CPU seconds on one thread. The two ways alternate, and each figure is a median.
"""

import math
import statistics
import time
from functools import lru_cache, partial
from unittest.mock import patch

import numpy as np
import torch

import mechinterp as mi
from benchmarks.harness import SMOLLM, say
from mechinterp.accel import cache, fused_blocks, linear, packing, wav2vec2
from mechinterp.backbones.causal_lm import CausalLmBackbone
from mechinterp.engine import contexts, jacobian, scheduling, teacher
from mechinterp.engine.decode import Job
from mechinterp.flow import dit
from mechinterp.flow.settings import Architecture
from mechinterp.judge import SMALL_JUDGE, ctc

RUNS = 3
SMOL, GPT2 = f"text:{SMOLLM}", "text:openai-community/gpt2"


@lru_cache
def loaded(name):
    model = mi.load(name, "cpu")
    model.stop_ids = model.stop_ids[:0]  # the budgets set the lengths
    return model


def texts(count, words, shared=0):
    rng, vocabulary = np.random.default_rng(0), "the dog was very big".split()  # noqa: SIM905
    return [
        " ".join(["very"] * shared + list(rng.choice(vocabulary, words * (2 + i % 3) // 3)))
        for i in range(count)
    ]


def generation(name, rows, words, frames, shared=0, **options):
    budgets = np.random.default_rng(0).integers(*frames, rows, endpoint=True).tolist()
    jobs = [Job("", *x) for x in zip(texts(rows, words, shared), range(rows), budgets, strict=True)]
    return lambda: list(scheduling.generate_batches(loaded(name), jobs, mi.Sampling(top_k=50), **options))


def capture(name, rows, words, frames, shared=0):
    takes = [mi.Take(text, text, np.arange(frames) % 50) for text in texts(rows, words, shared)]
    return lambda: list(teacher.teacher_force(loaded(name), takes, [-1]))


def q(name, lag):
    """A study prepares the weights once for all its takes, so that is not timed."""
    model, take = loaded(name), mi.Take("", "very very big", np.arange(100) % 50)

    def work():
        with jacobian.differentiable(model):
            start = time.process_time()
            jacobian.Jacobian(model, take).linearise([20], lag).spectra(0, [1])
            return time.process_time() - start

    return work


def hearing(seconds):
    audio = np.random.default_rng(0).standard_normal(16_000 * seconds, np.float32)
    return lambda: judge().window(audio)


@lru_cache
def judge():
    return ctc.CtcRecogniser(SMALL_JUDGE, "cpu")


def flow(width, blocks, clips, frames, train=False):
    """One pass of a random network, or one update of it."""
    shape = Architecture(layout=tuple(range(blocks)), width=width, heads=width // 64, text_blocks=2)
    network, x = dit.DiT(shape, 100, 100).train(train), torch.randn(clips, frames, 100)
    valid, optimiser = torch.ones(clips, frames, dtype=torch.bool), torch.optim.AdamW(network.parameters())
    conditions = partial(network.conditions, valid.long(), x, valid, ~valid[:, 0])
    with torch.no_grad():
        given = conditions()

    def update():
        with linear.trained_linear(network):
            network(x, x[:, 0, 0], conditions()).square().mean().backward()
        optimiser.step()

    def sample():
        with linear.fast_linear(network):
            network(x, x[:1, 0, 0], given)

    return update if train else sample


STEPS = {
    "SmolLM2, 2 x 32 frames": partial(generation, SMOL, 2, 8, (32, 32)),
    "demo, 32 x 200": partial(generation, "demo", 32, 8, (200, 200)),
}
SLOTS = STEPS | {"SmolLM2, 8 x 24 after 400 words": partial(generation, SMOL, 8, 0, (24, 24), 400)}
LONG = {
    "demo, 8 x 400 frames": partial(generation, "demo", 8, 8, (400, 400), plain=True),
    "gpt2, 8 x 24 after 400 words": partial(generation, GPT2, 8, 0, (24, 24), 400, plain=True),
}
CLIPS = {"3 s of audio": partial(hearing, 3), "16 s": partial(hearing, 16)}
REFILLED = {
    "SmolLM2, 16 takes in 4 rows": partial(generation, SMOL, 16, 8, (2, 32), batch_size=4),
    "demo, 64 in 16": partial(generation, "demo", 64, 8, (10, 150), batch_size=16),
}
SHARED = {
    "generating 8 x 16 frames after 80 words": partial(generation, SMOL, 8, 8, (16, 16), 80),
    "capturing 8 x 32": partial(capture, SMOL, 8, 8, 32, 80),
}
INFERENCE = {
    "generating 8 x 24 frames": partial(generation, SMOL, 8, 8, (24, 24)),
    "capturing 4 x 100": partial(capture, SMOL, 4, 8, 100),
}
MAPS = {"gpt2, lag 4": partial(q, GPT2, 4), "SmolLM2, lag 16": partial(q, SMOL, 16)}
UPDATES = {"4 x 384": partial(flow, 384, 4, 4, 330, True), "4 x 768": partial(flow, 768, 4, 2, 600, True)}
PASSES = {"4 x 384": partial(flow, 384, 4, 2, 400), "18 x 768": partial(flow, 768, 18, 1, 900)}
# Each path's work, and the attribute and value that turn the path off.
PATHS = {
    "slots": (SLOTS, contexts, "attends_plainly", lambda *_: False),
    "in-place cache": (LONG, cache, "_InPlaceLayer", cache.DynamicLayer),
    "refills": (REFILLED, CausalLmBackbone, "refills", False),
    "shared openings": (SHARED, packing, "shared_with_previous", lambda rows: [0] * len(rows)),
    "fused blocks": (STEPS, fused_blocks, "_can_fuse", lambda _: False),
    "joined weights": (STEPS, fused_blocks, "_ROOM_FOR_COPIES", {"cpu": math.inf}),
    "oneDNN in inference": (INFERENCE, linear, "MIN_WEIGHTS", math.inf),
    "tiled encoder": (CLIPS, wav2vec2, "is_altered", lambda _: True),
    "oneDNN for q": (MAPS, linear, "MIN_WEIGHTS", math.inf),
    "oneDNN in training": (UPDATES, linear, "MIN_WEIGHTS", math.inf),
    "attention by head, flow": (PASSES, dit, "_FRAMES_BY_HEAD", ()),
    "attention by head, judge": (CLIPS, wav2vec2, "attention_by_head", lambda *x: stock_attention(*x)),
}


def stock_attention(query, key, value, scale):
    mixed = torch.nn.functional.scaled_dot_product_attention(query[None], key[None], value[None], scale=scale)
    return mixed[0].transpose(0, 1).contiguous()


def cpu_seconds(work):
    start = time.process_time()
    own = work()
    return own if isinstance(own, float) else time.process_time() - start


def compare(path):
    works, *switch = PATHS[path]
    for label, build in works.items():
        work, fast, plain = build(), [], []
        work()  # loads the model, and runs its self-checks
        for _ in range(RUNS):
            fast.append(cpu_seconds(work))
            with patch.object(*switch):
                plain.append(cpu_seconds(work))
        on, off = statistics.median(fast), statistics.median(plain)
        say(f"{path}; {label}: {on:.3g} s with it, {off:.3g} s without ({off / on - 1:+.0%})")


def main():
    torch.set_num_threads(1)
    linear._HAS_AVX512 = True  # so that the paths that need it are timed on any processor
    for path in PATHS:
        compare(path)
