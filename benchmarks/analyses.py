"""Effective rank, ridge probes and the specification curve."""

import numpy as np
from scipy.stats import entropy
from sklearn.linear_model import Ridge
from sklearn.model_selection import LeaveOneGroupOut

import mechinterp as mi
from benchmarks.harness import at_least, at_most, say, timed
from mechinterp.analysis.ridge_probe import ALPHAS
from mechinterp.analysis.specification import specification_curve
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
    (ours, value), (theirs, expected) = (
        timed(lambda: mi.effective_rank(hidden), 3),
        timed(lambda: svd_rank(hidden), 3),
    )
    say(f"rank of {shape}: ours {ours:.4f} s, SVD {theirs:.4f} s; differ by {abs(value / expected - 1):.0e}")
    at_least("against NumPy's SVD", theirs / ours, 2)


def probes(items, layers, width, rng):
    y, groups = np.resize(np.log2([2, 3, 4, 6, 8, 12, 16, 24, 32]), items), np.arange(items) * 6 // items
    x = rng.standard_normal((items, layers, width), np.float32)
    x[:, layers // 2, :20] += y[:, None]
    say(f"probe sweep, {items} items x {layers} layers x {width}")
    ours, result = timed(lambda: mi.probe(x, y, groups, method="paper"), 3)
    theirs, expected = timed(lambda: [refitted(x[:, i], y, groups, 1.0) for i in range(layers)])
    gap = np.abs(result.predictions - expected[result.layer]).max()
    at_least(
        f"the paper's sweep ({ours:.3f} s against {theirs:.2f} s; differ by {gap:.0e})", theirs / ours, 20
    )
    if items < 100:  # scikit-learn needs many minutes beyond this
        ours, result = timed(lambda: mi.probe(x, y, groups, permutations=0), 3)
        theirs, expected = timed(lambda: refitted_nested(x, y, groups))
        gap = np.abs(result.predictions - expected).max()
        at_least(
            f"the nested sweep ({ours:.3f} s against {theirs:.1f} s; differ by {gap:.0e})", theirs / ours, 20
        )
    say(f"  nested, with 1,000 permutations: {timed(lambda: mi.probe(x, y, groups))[0]:.2f} s")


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
        seconds = timed(lambda takes=takes: specification_curve(takes, "default"))[0]
        at_most(f"420 specifications over {len(takes)} takes", seconds, 10, " s")
