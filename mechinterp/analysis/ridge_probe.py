"""Can a number be read linearly from some features, in groups that the probe never saw?

A good score shows that the number is present. It does not show that the model uses it.
"""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Float
from numpy.typing import ArrayLike
from scipy.special import stdtr

from mechinterp.arrays import as_array
from mechinterp.errors import UserError
from mechinterp.method import Method, method_of
from mechinterp.stats import ridge

MIN_ITEMS, MIN_GROUPS, MIN_TRAINING_ITEMS = 8, 3, 6
MAX_ITEMS = 4000
TIE_BAND = 0.02
ALPHAS = np.array([1e-3, 1e-2, 1e-1, 1.0, 1e1, 1e3])  # times the features' total variance
_BANDWIDTHS = np.array([0.06, 0.12, 0.25, 0.5, 1.0, 2.0, 4.0])  # in standard deviations of length


@dataclass(frozen=True)
class ProbeResult:
    """Held-out scores. With too little data the numbers are NaN, and `reason` says why."""

    r2: float = np.nan
    mae: float = np.nan
    layer: int | None = None  # an index into the features' layer axis; the one most folds chose
    p_value: float = np.nan
    constant_mae: float = np.nan  # of always guessing the mean
    length_mae: float = np.nan  # of predicting from the lengths alone
    reason: str = ""
    r2_by_layer: Float[np.ndarray, " layer"] = field(default_factory=lambda: np.empty(0), repr=False)
    predictions: Float[np.ndarray, " item"] = field(default_factory=lambda: np.empty(0), repr=False)


def _folds(groups: Any, target: np.ndarray) -> list[np.ndarray]:
    """Test rows from labels, from a scikit-learn splitter, or from its (train, test) pairs."""
    count = len(target)
    if hasattr(groups, "get_n_splits"):
        try:
            groups = list(groups.split(np.zeros(count), target))
        except ValueError as error:
            raise UserError(f"{error} Pass splitter.split(X, y, groups), or the labels.") from error
    groups = groups.tolist() if hasattr(groups, "tolist") else list(groups)
    if groups and isinstance(groups[0], tuple) and np.ndim(groups[0][-1]) == 1:
        folds = [np.asarray(test) for _, test in groups]
        whole = all(len(train) + len(test) == count for train, test in groups)
        if not whole or sorted(np.concatenate(folds)) != list(range(count)):
            raise UserError("A splitter must test each item once and train on the rest, as KFold does.")
        return folds
    labels = pd.factorize(pd.Series(groups))[0]
    if len(labels) != count or labels.min() < 0:
        raise UserError(f"groups needs one label for each of the {count} items.")
    return [np.flatnonzero(labels == label) for label in range(labels.max() + 1)]


def _grams(features: Float[np.ndarray, "item layer width"]) -> Float[np.ndarray, "layer item item"]:
    grams = []
    for layer in features.swapaxes(0, 1):
        # The intercept absorbs any shift, and this one keeps large offsets out of the products.
        shifted = np.subtract(layer, layer[0], dtype=np.float64)
        grams.append(shifted @ shifted.T)
    return np.stack(grams)


def _length_grams(lengths: Float[np.ndarray, "item kind"]) -> Float[np.ndarray, "layer item item"]:
    """Smooth functions of length at many scales: whatever a position code could offer a probe."""
    grams = []
    for scale in (np.log(lengths), lengths):
        x = (scale - scale.mean(0)) / np.where(scale.std(0) > 0, scale.std(0), 1)
        linear = np.prod([1 + np.outer(column, column) for column in x.T], axis=0)  # with interactions
        distances = ((x[:, None] - x) ** 2).sum(-1)
        grams += [linear, *(linear + np.exp(-0.5 * distances / _BANDWIDTHS[:, None, None] ** 2))]
    return np.stack(grams)


def _nested(
    grams: Float[np.ndarray, "layer item item"],
    folds: ridge.Folds,
    targets: Float[np.ndarray, "item draw"],
) -> tuple[Float[np.ndarray, "item draw"], int, Float[np.ndarray, "layer item"]]:
    """Residuals with layer and alpha chosen inside each training fold; the usual layer; and each
    layer's own residuals for draw 0. One layer's operators are in memory at a time."""
    best = np.full((len(folds), targets.shape[1]), np.inf)
    best_layer = np.zeros(len(folds), int)
    residuals, by_layer = np.empty_like(targets), []
    for layer, gram in enumerate(grams):
        variance = np.diag(gram).mean() - gram.mean()
        makers = ridge.residual_makers(gram, ALPHAS * (variance if variance > 0 else 1))
        outer = ridge.held_out_operator(makers, folds)
        errors = ridge.inner_errors(makers, outer, folds, targets)
        own = ridge.chosen_residuals(outer, folds, errors.argmin(1), targets)
        better = errors.min(1) < best
        best = np.minimum(best, errors.min(1))
        best_layer[better[:, 0]] = layer
        for fold, draws in zip(folds, better, strict=True):
            residuals[fold] = np.where(draws, own[fold], residuals[fold])
        by_layer.append(own[:, 0].copy())
    return residuals, int(np.bincount(best_layer).argmax()), np.stack(by_layer)


def _best_on_test(
    grams: Float[np.ndarray, "layer item item"],
    folds: ridge.Folds,
    target: np.ndarray,
    alpha: float,
) -> tuple[Float[np.ndarray, "item 1"], int, Float[np.ndarray, "layer item"]]:
    """The paper's rule: one alpha, and the layer that scores best on the held-out rows."""
    by_layer = ridge.held_out_operator(ridge.residual_makers(grams, np.array(alpha)), folds) @ target
    layer = int((by_layer**2).sum(1).argmin())
    return by_layer[layer, :, None], layer, by_layer


def _permuted(target: np.ndarray, folds: ridge.Folds, draws: int) -> Float[np.ndarray, "item draw"]:
    """The target, then shuffles of it within each group, or between groups if none varies inside."""
    rng, targets = np.random.default_rng(0), np.repeat(target[:, None], draws + 1, axis=1)
    if any(np.ptp(target[rows]) for rows in folds):
        for rows in folds:
            targets[rows, 1:] = rng.permuted(targets[rows, 1:], axis=0)
        return targets
    for rows, values in zip(
        folds, rng.permuted(targets[[rows[0] for rows in folds], 1:], axis=0), strict=True
    ):
        targets[rows, 1:] = values
    return targets


def _p_beats(errors: np.ndarray, rival: np.ndarray, folds: ridge.Folds) -> float:
    """One-sided t test over groups that `errors` lie below the rival's by more than the tie band."""
    gains = np.array([((1 - TIE_BAND) * abs(rival[f]) - abs(errors[f])).mean() for f in folds])
    spread = gains.std(ddof=1) / np.sqrt(len(gains))
    return float(stdtr(len(gains) - 1, -gains.mean() / spread)) if spread else float(gains[0] <= 0)


def _too_little(target: np.ndarray, folds: ridge.Folds) -> str:
    if len(target) < MIN_ITEMS or len(folds) < MIN_GROUPS:
        return f"needs {MIN_ITEMS} items in {MIN_GROUPS} groups, and there are {len(target)} in {len(folds)}"
    if len(target) - max(map(len, folds)) < MIN_TRAINING_ITEMS:
        return f"every fold needs {MIN_TRAINING_ITEMS} training items"
    return "the target never varies" if np.ptp(target) == 0 else ""


def probe(
    features: ArrayLike,
    target: ArrayLike,
    groups: Any,
    lengths: ArrayLike | None = None,
    method: str | Method = "default",
    permutations: int = 1000,
) -> ProbeResult:
    """Ridge regression of `target` on [item, layer, width] features, leaving one group out.

    By default, layer and alpha are chosen inside the training folds, and the p-value repeats that
    whole procedure on targets shuffled within groups. Given `lengths`, the p-value is small only
    if the probe also beats the best smooth function of length (or of several, [item, kind]).
    `method="paper"` uses alpha = 1,
    chooses the layer on the test folds, and has no p-value.
    """
    method = method_of(method)
    x = as_array(features, "features", "item layer width")
    y = as_array(target, "target", "item").astype(float)
    sizes = None
    if lengths is not None:
        given = as_array(lengths, "lengths", "item" if np.ndim(lengths) < 2 else "item kind")
        sizes = given.astype(float).reshape(len(given), -1)
    if len(y) != len(x) or (sizes is not None and (len(sizes) != len(x) or sizes.min() <= 0)):
        raise UserError(f"Each of the {len(x)} items needs one target, and one positive length if any.")
    if len(y) > MAX_ITEMS:
        raise UserError(f"A probe takes at most {MAX_ITEMS} items, not {len(y)}. Use a sample.")
    folds = _folds(groups, y)
    if reason := _too_little(y, folds):
        return ProbeResult(reason=reason)

    p_value, rival = np.nan, np.full_like(y, np.nan)
    if method.layer_chosen_on_test:
        residuals, layer, by_layer = _best_on_test(_grams(x), folds, y, alpha=1.0)
        if sizes is not None:  # a vanishing alpha is ordinary least squares
            rival = _best_on_test(_grams(np.log(sizes)[:, None]), folds, y, 1e-7)[0][:, 0]
    else:
        residuals, layer, by_layer = _nested(_grams(x), folds, _permuted(y, folds, permutations))
        errors = (residuals**2).sum(0)
        p_value = float((errors <= errors[0] * (1 + 1e-9)).mean()) if permutations else np.nan
        if sizes is not None:
            rival = _nested(_length_grams(sizes), folds, y[:, None])[0][:, 0]
            p_value = float(np.maximum(p_value, _p_beats(residuals[:, 0], rival, folds)))
    held_out = residuals[:, 0]
    return ProbeResult(
        r2=float(1 - np.mean(held_out**2) / y.var()),
        mae=float(np.abs(held_out).mean()),
        layer=layer,
        p_value=p_value,
        constant_mae=float(np.abs(y - y.mean()).mean()),
        length_mae=float(np.abs(rival).mean()),
        r2_by_layer=1 - (by_layer**2).mean(1) / y.var(),
        predictions=y - held_out,
    )
