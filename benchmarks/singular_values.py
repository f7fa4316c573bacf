"""q for one item, against power iteration through the whole sequence."""

import numpy as np
import torch

import mechinterp as mi
from benchmarks.harness import SMOLLM, against, agree, measured, say
from mechinterp.engine.jacobian import Jacobian, differentiable
from mechinterp.engine.spectrum import power_iteration, solve
from mechinterp.engine.teacher import sequence_of
from mechinterp.experiments.jacobian.verdict import CUTS


def whole_sequence_q(model, embeds, first, anchor, lag, cut):
    """The paper's way: forward- and reverse-mode products through every position and block."""
    a, b = (slice(first + start, first + start + lag) for start in (anchor, anchor + lag))

    def inputs(additions):
        seen = []

        def hook(_, arguments):
            seen.append(hidden := arguments[0])
            if (layer := len(seen) - 1) >= cut:
                hidden = hidden + torch.nn.functional.pad(
                    additions[layer - cut], (0, 0, a.start, len(embeds) - a.stop)
                )
            return (hidden, *arguments[1:])

        handles = [block.register_forward_pre_hook(hook) for block in model.blocks]
        model.stack(inputs_embeds=embeds[None], use_cache=False)
        for handle in handles:
            handle.remove()
        return torch.cat(seen[cut:])

    zero = torch.zeros(len(model.blocks) - cut, lag, embeds.shape[1])
    scales = inputs(zero)[:, first:].square().mean((1, 2), keepdim=True).sqrt()

    def function(x):
        return (inputs(scales * x.view_as(zero))[:, b] / scales).ravel()

    pull_back = torch.func.vjp(function, zero.ravel())[1]
    start = torch.randn(zero.numel(), generator=torch.Generator().manual_seed(0))
    products = (
        lambda v: torch.func.jvp(function, (zero.ravel(),), (v[0],))[1][None],
        lambda u: pull_back(u[0])[0][None],
    )
    return solve([power_iteration(start)], *products)[0].values[0]


def compare(name, frames, k, heard):
    model = mi.load(name, "cpu")
    take = mi.Take(
        "t", "The dog was " + "very " * k + "big.", np.random.default_rng(0).integers(1000, size=frames)
    )
    period, cuts = round(frames / k), [round(cut * len(model.blocks)) for cut in CUTS]
    windows = [
        ((frames - 2 * lag) // 2, lag) for lag in (period // 2, period, 2 * period, round(frames / heard))
    ]

    def sixteen_cells():
        with differentiable(model):
            maps = Jacobian(model, take)
            return [
                x.spectra(cut, [1])[0].values[0]
                for anchor, lag in windows
                for x in [maps.linearise([anchor], lag)]
                for cut in cuts
            ]

    ours = measured(sixteen_cells)
    model.lm.set_attn_implementation("eager")
    prompt, embeds = sequence_of(model, take)
    theirs = measured(
        lambda: [
            whole_sequence_q(model, embeds, len(prompt) - 1, *window, cut)
            for window in windows
            for cut in cuts
        ]
    )
    ratios = [theirs_q / q for theirs_q, q in zip(theirs.result, ours.result, strict=True) if q]
    say(f"{name}, {frames} frames, 16 cells at one anchor: {ours}")
    against("whole-sequence power iteration", theirs, ours, 20)
    # Both are lower bounds, and power iteration stops early: a cell of its may be low, but none high.
    spread = (
        f"its q, {min(ratios):.3f} to {max(ratios):.3f} of ours, and {np.median(ratios):.3f} at the median"
    )
    agree(spread, np.median(ratios) > 0.98 and max(ratios) < 1.02)


def main():
    compare("demo", 120, 12, 11)
    compare("demo", 1200, 128, 110)
    compare(f"text:{SMOLLM}", 300, 24, 21)
