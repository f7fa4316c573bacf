"""Held-out residuals of ridge regression for every fold at once, from Gram matrices.

With an unpenalised intercept, let Q = A - A1 1'A / 1'A1 for A = (K + alpha I)^-1. Leaving out the
rows g, their residuals are inv(Q_gg) (Q y)_g, and the Q of the remaining rows is a Schur complement.
So one inverse for each (layer, alpha) serves every fold, inner fold and permutation.
"""

from collections.abc import Sequence

import numpy as np
from jaxtyping import Float, Int

Folds = Sequence[Int[np.ndarray, " item"]]
Operators = Float[np.ndarray, "*model item item"]
_ELEMENTS_AT_ONCE = 1 << 23


def residual_makers(grams: Operators, alphas: Float[np.ndarray, " *model"]) -> Operators:
    inverse = np.linalg.inv(grams + alphas[..., None, None] * np.eye(grams.shape[-1]))
    sums = inverse.sum(-1, keepdims=True)
    return inverse - sums * (sums.swapaxes(-1, -2) / sums.sum(-2, keepdims=True))


def held_out_operator(makers: Operators, folds: Folds) -> Operators:
    """The matrices that turn targets into held-out residuals."""
    operator = np.empty_like(makers)
    for fold in folds:
        rows = makers[..., fold, :]
        operator[..., fold, :] = np.linalg.inv(rows[..., fold]) @ rows
    return operator


def squared_errors(
    operators: Float[np.ndarray, "model item item"], targets: Float[np.ndarray, "item draw"]
) -> Float[np.ndarray, "model draw"]:
    step = max(1, _ELEMENTS_AT_ONCE // targets.size)
    chunks = (operators[i : i + step] @ targets for i in range(0, len(operators), step))
    return np.concatenate([np.einsum("mid,mid->md", chunk, chunk) for chunk in chunks])


def inner_errors(
    makers: Float[np.ndarray, "model item item"],
    outer: Float[np.ndarray, "model item item"],
    folds: Folds,
    targets: Float[np.ndarray, "item draw"],
) -> Float[np.ndarray, "fold model draw"]:
    """For each outer fold, every model's cross-validated error on the other folds alone."""
    errors = []
    for i, fold in enumerate(folds):
        others = [other for j, other in enumerate(folds) if j != i]
        train = np.concatenate(others)
        reduced = (
            makers[:, train[:, None], train]
            - makers[:, train[:, None], fold] @ outer[:, fold[:, None], train]
        )
        inner = np.split(np.arange(len(train)), np.cumsum([len(other) for other in others])[:-1])
        errors.append(squared_errors(held_out_operator(reduced, inner), targets[train]))
    return np.stack(errors)


def chosen_residuals(
    outer: Float[np.ndarray, "model item item"],
    folds: Folds,
    choices: Int[np.ndarray, "fold draw"],
    targets: Float[np.ndarray, "item draw"],
) -> Float[np.ndarray, "item draw"]:
    """Held-out residuals when each fold and draw uses the model chosen for it."""
    residuals = np.empty_like(targets)
    for fold, chosen in zip(folds, choices, strict=True):
        for model in np.unique(chosen):
            draws = np.flatnonzero(chosen == model)
            residuals[fold[:, None], draws] = outer[model, fold] @ targets[:, draws]
    return residuals
