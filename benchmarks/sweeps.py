"""Patching every head, exactly and by attribution, beside TransformerLens."""

from functools import partial

import numpy as np
import torch
from transformer_lens import patching
from transformer_lens.tools.analysis.attribution_patching import attribution_patch

import mechinterp as mi
from benchmarks.harness import SMOLLM, against, agree, measured, say

_REPEATED = "The runner moved " + "quick " * 12 + "along the narrow path."
# A model, a text, and the donor's. They differ from the middle on, as is usual.
CASES = {
    "SmolLM2, one short sentence": (
        f"text:{SMOLLM}",
        "When Mary and John went to the store, John gave a drink to",
        "When Mary and John went to the store, Mary gave a drink to",
    ),
    "SmolLM2, reading back 12 copies": (
        f"text:{SMOLLM}",
        _REPEATED,
        _REPEATED.replace("quick along", "swift along"),
    ),
    "demo, 12 copies": ("demo", _REPEATED, _REPEATED.replace("quick along", "swift along")),
}


def score(tokens, logits):
    """The log-probability of the take's frames."""
    return logits[-len(tokens) :].log_softmax(1).gather(1, tokens[:, None]).sum()


def their_exact(bridge, own, donor, metric):
    with torch.no_grad():
        cache = bridge.run_with_cache(donor, names_filter=lambda name: name.endswith("hook_z"))[1]
        return patching.get_act_patch_attn_head_out_all_pos(bridge, own, cache, metric) - metric(bridge(own))


def their_attribution(bridge, own, donor, metric):
    """By hand, with the weights frozen, which is faster than its own `attribution_patch`."""
    names, kept = [f"blocks.{layer}.attn.hook_z" for layer in range(bridge.cfg.n_layers)], []

    def keep(z, hook):
        kept.append(z if z.requires_grad else z.clone().requires_grad_())
        return kept[-1]

    with torch.no_grad():
        cache = bridge.run_with_cache(donor, names_filter=names, return_type=None)[1]
    value = metric(bridge.run_with_hooks(own, fwd_hooks=[(name, keep) for name in names]))
    each = zip(names, kept, torch.autograd.grad(value, kept), strict=True)
    return torch.stack([((cache[name] - z) * gradient).sum((0, 1, 3)) for name, z, gradient in each]).detach()


def compare(name, text, other):
    model = mi.load(name)
    model = model.reader() if text == _REPEATED else model
    (take,) = mi.generate(model, text, max_frames=200 if model.frame_rate else 24 if text == _REPEATED else 1)
    tokens, bridge = torch.tensor(take.frames, device=model.device), mi.to_transformer_lens(model)
    own, donor = (tokens.new_tensor([[*model.prompt(x).ids, *take.frames[:-1]]]) for x in (text, other))
    bridge.requires_grad_(False)
    say(f"  {own.shape[1]} positions, of which the first {int((own == donor).cumprod(1).sum())} are alike")
    for method, peer, target, repeats in (
        ("attribution", their_attribution, 2, 5),
        ("exact", their_exact, 10, 1),
    ):
        ours = measured(
            lambda m=method: mi.patch_sweep(mi.Measure(model, take, partial(score, tokens)), other, method=m),
            repeats,
        )
        theirs = measured(partial(peer, bridge, own, donor, lambda logits: score(tokens, logits[0])), repeats)
        say(f"  {method}: {ours}")
        if method == "attribution":
            bridge.requires_grad_(True)  # which it needs
            its_own = partial(attribution_patch, bridge, donor, own, lambda logits: score(tokens, logits[0]))
            against("TransformerLens's attribution_patch", measured(its_own, repeats), ours, target)
            bridge.requires_grad_(False)
        against("TransformerLens" + " by hand" * (method == "attribution"), theirs, ours, target)
        agree("effects", np.allclose(ours.result.effect, theirs.result.ravel().cpu(), atol=1e-3, rtol=1e-3))


def main():
    for title, case in CASES.items():
        say(title)
        compare(*case)
