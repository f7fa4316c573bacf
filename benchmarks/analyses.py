"""Effective rank, ridge probes and the specification curve."""

import numpy as np
from scipy.stats import entropy
from sklearn.linear_model import Ridge
from sklearn.model_selection import LeaveOneGroupOut

import mechinterp as mi
from benchmarks.harness import against, agree, at_most, measured, say
from mechinterp.analysis.ridge_probe import ALPHAS
from mechinterp.analysis.specification import specification_curve
from mechinterp.method import DEFAULT
from tests.synthetic import table, with_rates


def svd_rank(hidden):
    return np.exp(entropy(np.linalg.svd(hidden - hidden.mean(0, dtype=float), compute_uv=False)))


def refitted(x, y, groups, alpha):
    predictions = np.empty(len(y))
    for train, test in LeaveOneGroupOut().split(x, y, groups):
        predictions[test] = Ridge(alpha).fit(x[train], y[train]).predict(x[test])
    return predictions


def refitted_nested(x, y, groups):
    models = [(layer, alpha * x[:, layer].var(0).sum()) for layer in range(x.shape[1]) for alpha in ALPHAS]
    predictions = np.empty(len(y))
    for train, test in LeaveOneGroupOut().split(x, y, groups):
        errors = [
            ((refitted(x[train, i], y[train], groups[train], a) - y[train]) ** 2).sum() for i, a in models
        ]
        layer, alpha = models[np.argmin(errors)]
        predictions[test] = Ridge(alpha).fit(x[train, layer], y[train]).predict(x[test, layer])
    return predictions


def rank(shape, rng):
    hidden = rng.standard_normal(shape, np.float32)
    ours, theirs = (measured(lambda rank=rank: rank(hidden), 3) for rank in (mi.effective_rank, svd_rank))
    say(f"rank of {shape}: {ours}")
    against("NumPy's SVD", theirs, ours, 2)
    agree("ranks, within 1e-6", abs(ours.result / theirs.result - 1) < 1e-6)


def probes(items, layers, width, rng):
    y, groups = np.resize(np.log2([2, 3, 4, 6, 8, 12, 16, 24, 32]), items), np.arange(items) * 6 // items
    x = rng.standard_normal((items, layers, width), np.float32)
    x[:, layers // 2, :20] += y[:, None]
    say(f"probe sweep, {items} items x {layers} layers x {width}")
    ours = measured(lambda: mi.probe(x, y, groups, method="paper"), 3)
    theirs = measured(lambda: [refitted(x[:, i], y, groups, 1.0) for i in range(layers)])
    wide = np.ascontiguousarray(x.swapaxes(0, 1), float)
    products = measured(lambda: [layer @ layer.T for layer in wide], 3).seconds
    say(f"  the paper's sweep: {ours}; its float64 Gram products alone take {products:.2g} s")
    against("scikit-learn", theirs, ours, 20)
    agree(
        "predictions, within 1e-3",
        np.allclose(ours.result.predictions, theirs.result[ours.result.layer], atol=1e-3),
    )
    say(f"  the nested sweep: {(ours := measured(lambda: mi.probe(x, y, groups, permutations=0)))}")
    if items < 100:  # scikit-learn needs many minutes beyond this
        against("scikit-learn", theirs := measured(lambda: refitted_nested(x, y, groups)), ours, 20)
        agree("predictions, within 1e-3", np.allclose(ours.result.predictions, theirs.result, atol=1e-3))
    say(f"  nested, with 1,000 permutations: {measured(lambda: mi.probe(x, y, groups))}")


def main():
    rng = np.random.default_rng(0)
    for shape in (100, 576), (512, 2048), (5120, 2048):
        rank(shape, rng)
    probes(54, 32, 2048, rng)
    probes(540, 32, 2048, rng)
    items = mi.items(["core", "never-cycled"])
    for checkpoints in (6, 60):
        each = (
            with_rates(items, lambda _: 0.7, rng, model=f"m{i}", architecture=f"a{i % 3}")
            for i in range(checkpoints)
        )
        takes = table([take for takes in each for take in takes])
        seconds = measured(lambda takes=takes: specification_curve(takes, DEFAULT)).seconds
        at_most(f"420 specifications over {len(takes)} takes", seconds, 10, " s")
