"""Speed and memory as the paper measures them: one utterance at a time."""

import time
from itertools import accumulate

import torch

from mechinterp.compute.linear import fast_linear
from mechinterp.flow.features import Mel
from mechinterp.flow.sampler import sample
from mechinterp.sampling import Euler
from mechinterp.study.flow.trials import Trials

_TIMED = 3


def _peak_bytes(trials: Trials) -> int:
    """The weights and the most working memory, the vocoder's included. One step needs as much as many."""
    flow, device = trials.flow, trials.model.device
    longest = max(
        (trials.utterance(place, 0) for place in range(len(trials.cases))), key=lambda each: each.frames
    )
    vocoder = flow.features.vocoder.to(device) if isinstance(flow.features, Mel) else flow.features
    weights = sum(weight.nbytes for part in (flow.network, vocoder) for weight in part.parameters())  # type: ignore[attr-defined]

    def work() -> None:
        with torch.inference_mode():
            flow.voiced(sample(flow.network, [longest], Euler(steps=1))[0], None)

    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        work()
        return weights + torch.cuda.max_memory_allocated(device) - before
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        work()
    events = sorted(profile.function_events, key=lambda event: event.time_range.start)
    return weights + max(accumulate(event.self_cpu_memory_usage for event in events))


def resources(trials: Trials, eulers: list[Euler]) -> list[dict[str, object]]:
    """The real-time factor leaves out the vocoder."""
    flow, rows, peak = trials.flow, [], _peak_bytes(trials)
    utterances = [trials.utterance(place, 0) for place in range(min(_TIMED, len(trials.cases)))]
    about = {
        "model": trials.label,
        "layout": trials.layout,
        "parameters_m": sum(w.numel() for w in flow.network.parameters()) / 1e6,
    }
    for euler in eulers:
        with torch.inference_mode(), fast_linear(flow.network, pack=True):
            start = time.perf_counter()
            frames = sum(len(sample(flow.network, [utterance], euler)[0].cpu()) for utterance in utterances)
            factor = (time.perf_counter() - start) * flow.frame_rate / frames
        rows.append(about | {"steps": euler.steps, "real_time_factor": factor, "peak_mb": peak / 2**20})
    return rows
