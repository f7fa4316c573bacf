"""Every block's states and per-head attention to text, into HDF5, against the peers.

Each peer keeps only the rows and columns that are wanted, and skips the vocabulary head.
"""

import tempfile
from pathlib import Path

import h5py
import numpy as np
import torch
from transformers import AutoModel, AutoTokenizer

import mechinterp as mi
from benchmarks.harness import SMOLLM, agree, at_least, at_most, isolated, measured, say
from mechinterp.accel.linear import fast_linear

TEXT = "The dog was " + "very " * 16 + "big and it ran across the field."
LAYERS = range(30)


def _inputs(frames):
    prompt = AutoTokenizer.from_pretrained(SMOLLM)(TEXT).input_ids
    tokens = np.random.default_rng(0).integers(100, 40_000, frames)
    return tokens, torch.tensor([[*prompt, *tokens[:-1]]]), slice(len(prompt) - 1, None), slice(len(prompt))


def _save(path, hidden, attention):
    with h5py.File(path, "w") as file:
        file["t/hidden"], file["t/attention"] = torch.stack(hidden).numpy(), torch.stack(attention).numpy()


def ours(frames, path):
    model, take = mi.load(f"text:{SMOLLM}", "cpu"), mi.Take("t", TEXT, _inputs(frames)[0])
    model.max_positions = None  # only time and memory matter at ten times the size

    def run():
        path.unlink(missing_ok=True)  # or it would add to the last timing's file
        mi.record(model, take, path, LAYERS, LAYERS)

    return run


def bare(frames, path):
    stack, ids = AutoModel.from_pretrained(SMOLLM, dtype=torch.float32), _inputs(frames)[1]
    return lambda: stack(ids, use_cache=False)


def bare_with_our_kernels(frames, path):
    stack, ids = AutoModel.from_pretrained(SMOLLM, dtype=torch.float32), _inputs(frames)[1]

    def run():
        with fast_linear(stack):
            stack(ids, use_cache=False)

    return run


def transformer_lens(frames, path):
    from transformer_lens.model_bridge import TransformerBridge

    bridge, (_, ids, rows, columns) = (
        TransformerBridge.boot_transformers(SMOLLM, device="cpu"),
        _inputs(frames),
    )

    def run():
        hidden, attention = [], []
        hooks = [(f"blocks.{i}.hook_out", lambda x, hook: hidden.append(x[0, rows])) for i in LAYERS]
        hooks += [
            (
                f"blocks.{i}.attn.hook_pattern",
                lambda x, hook: attention.append(x[0, :, rows, columns].clone()),
            )
            for i in LAYERS
        ]
        bridge.run_with_hooks(ids, fwd_hooks=hooks, logits_to_keep=1, use_cache=False)
        _save(path, hidden, attention)

    return run


def nnsight(frames, path):
    from nnsight import NNsight

    wrapped = NNsight(AutoModel.from_pretrained(SMOLLM, dtype=torch.float32, attn_implementation="eager"))
    _, ids, rows, columns = _inputs(frames)

    def run():
        hidden, attention = [], []
        with wrapped.trace(ids, use_cache=False):
            for block in wrapped.layers:
                attention.append(block.self_attn.output[1][0, :, rows, columns].clone())
                hidden.append(block.output[0, rows])
        _save(path, hidden, attention)

    return run


def _time(contender, frames, path):
    from mechinterp.checkpoints.loading import quiet

    with torch.no_grad(), quiet():
        return measured(contender(frames, path), repeats=3 if frames < 5000 else 1)._replace(result=None)


def _largest_difference(first, second):
    """As a share of each layer's largest value, or absolute where that is below one."""
    with h5py.File(first) as a, h5py.File(second) as b:
        pairs = (pair for name in ("t/hidden", "t/attention") for pair in zip(a[name], b[name], strict=True))
        return max(np.abs(x - y).max() / max(1, np.abs(y).max()) for x, y in pairs)


def main():
    for frames in (200, 1600, 16_000):
        peers = [transformer_lens, nnsight] if frames < 5000 else []  # one T x T layer would be 9 GB
        with tempfile.TemporaryDirectory() as folder:
            seconds = {}
            say(f"SmolLM2-135M, {frames} frames, 30 layers of states and attention")
            for contender in (ours, bare, bare_with_our_kernels, *peers):
                path = Path(folder) / contender.__name__
                say(f"  {contender.__name__}: {(measure := isolated(_time, contender, frames, path))}")
                seconds[contender] = measure.seconds
                if contender in peers:
                    gap = _largest_difference(Path(folder) / "ours", path)
                    agree(f"its arrays and ours, within {gap:.0e}", gap < 1e-4)
        at_most("against a bare transformers forward pass", seconds[ours] / seconds[bare], 1.1)
        if frames == 1600:
            at_least("against the faster peer", min(seconds[peer] for peer in peers) / seconds[ours], 2)
