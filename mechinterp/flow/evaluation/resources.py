"""Speed and memory as the paper measures them: one utterance at a time."""

import os
import time
from itertools import accumulate
from typing import Any

import torch

from mechinterp.accel.linear import fast_linear
from mechinterp.device import steady_attention
from mechinterp.flow.evaluation.trials import Trials
from mechinterp.flow.features import Mel
from mechinterp.flow.sampler import sample
from mechinterp.sampling import Euler

_TIMED = 16


def _peak_bytes(trials: Trials) -> int:
    """The weights and the most working memory, the vocoder's included. One step needs as much as many."""
    flow, device = trials.flow, trials.model.device
    longest = max(
        (trials.utterance(place, 0) for place in range(len(trials.cases))), key=lambda each: each.frames
    )
    vocoder: Any = flow.features.vocoder.to(device) if isinstance(flow.features, Mel) else flow.features
    weights = sum(weight.nbytes for part in (flow.network, vocoder) for weight in part.parameters())

    def work() -> None:
        with torch.inference_mode():
            flow.voiced(sample(flow.network, [longest], Euler(steps=1))[0], None)

    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        work()
        return weights + torch.cuda.max_memory_allocated(device) - before
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or the profiler announces itself on stderr
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        work()
    events = sorted(profile.function_events, key=lambda event: event.time_range.start)
    return weights + max(accumulate(event.self_cpu_memory_usage for event in events))


def resources(trials: Trials, eulers: list[Euler], seed: int) -> list[dict[str, object]]:
    """The real-time factor leaves out the vocoder. What is timed is kept, as that seed's clips."""
    flow, rows, peak = trials.flow, [], _peak_bytes(trials)
    places = range(0, len(trials.cases), -(-len(trials.cases) // _TIMED))
    utterances = [trials.utterance(place, seed) for place in places]
    about = {
        "model": trials.label,
        "layout": trials.layout,
        "parameters_m": sum(w.numel() for w in flow.network.parameters()) / 1e6,
    }
    for euler in eulers:
        with torch.inference_mode(), steady_attention(), fast_linear(flow.network, pack=True):
            for utterance in utterances:  # each shape costs more the first time
                sample(flow.network, [utterance], Euler(steps=1))[0].cpu()
            start = time.perf_counter()
            made = [sample(flow.network, [utterance], euler)[0].cpu() for utterance in utterances]
            factor = (time.perf_counter() - start) * flow.frame_rate / sum(map(len, made))
        for place, features in zip(places, made, strict=True):
            trials.keep(features.to(trials.model.device), place, seed, euler)
        rows.append(
            about
            | {
                "steps": euler.steps,
                "real_time_factor": factor,
                "sentences_timed": len(utterances),
                "peak_mb": peak / 2**20,
            }
        )
    return rows
