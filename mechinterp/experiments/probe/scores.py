"""What every probe shares: how its features are scaled, and how its score is put into words."""

from typing import Any

import numpy as np
from jaxtyping import Float

from mechinterp.analysis.ridge_probe import TIE_BAND, ProbeResult
from mechinterp.method import Method

RECOVERS, NOT_ESTIMATED = "recovers the count", "not estimated"
_ALPHA = 0.05


def unit_length(vectors: Float[np.ndarray, "*row width"]) -> Float[np.ndarray, "*row width"]:
    return vectors / np.maximum(np.linalg.norm(vectors, axis=-1, keepdims=True), 1e-30)


def recovery_verdict(result: ProbeResult, method: Method, baseline: str = "length alone") -> str:
    if result.reason:
        return NOT_ESTIMATED
    ratio = result.mae / result.constant_mae
    if abs(ratio - 1) <= TIE_BAND:
        return "indistinguishable from a constant"
    if ratio > 1:
        return "does not recover the count"
    if result.length_mae < result.mae:
        return f"void: {baseline} does better"
    if not method.layer_chosen_on_test and not result.p_value < _ALPHA:
        return f"not shown to beat {baseline}"
    return RECOVERS


def score_row(
    result: ProbeResult, layers: list[int], method: Method, baseline: str = "length alone"
) -> dict[str, Any]:
    return {
        "layer": None if result.layer is None else layers[result.layer],
        "r2": result.r2,
        "mae": result.mae,
        "mae_ratio": result.mae / result.constant_mae,
        "baseline_mae": result.length_mae,
        "p_value": result.p_value,
        "verdict": recovery_verdict(result, method, baseline),
        "reason": result.reason,
    }
