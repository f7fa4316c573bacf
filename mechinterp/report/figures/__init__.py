"""Figures. Each takes a table, draws on `ax` or on a new figure, and returns its axes."""

from mechinterp.experiments.behavior import count_by_k, exact_by_k, judge_audit, period_ladder
from mechinterp.flow.report import (
    call_removal,
    loss_curve,
    relative_update,
    visit_cosine,
    wer_by_steps,
)
from mechinterp.report.figures.inside import (
    flatness_against_error,
    gain_by_layer,
    head_map,
    probe_map,
    q_cells,
    rank_by_k,
)
from mechinterp.report.figures.panel import forest, specification_curve
from mechinterp.experiments.patching.__init__ import dose_response, patch_shifts

__all__ = [
    "call_removal", "count_by_k", "dose_response", "exact_by_k", "flatness_against_error", "forest",
    "gain_by_layer", "head_map", "judge_audit", "loss_curve", "patch_shifts", "period_ladder", "probe_map",
    "q_cells", "rank_by_k", "relative_update", "specification_curve", "visit_cosine", "wer_by_steps",
]  # fmt: skip
