"""What a report holds for each analysis: its figures, its tables, and what it does not prove."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from mechinterp.analysis.result import Result
from mechinterp.report import figures
from mechinterp.experiments.behavior import ladder_rows


class Plot(NamedTuple):
    draw: Callable[..., Any]
    source: str  # the table without which there is no figure
    caption: str
    shaped: Callable[[pd.DataFrame, Result], pd.DataFrame] = lambda table, result: table

    @property
    def name(self) -> str:
        return self.draw.__name__


class Section(NamedTuple):
    limit: str  # what the result does not prove
    tables: tuple[str, ...] = ()
    plots: tuple[Plot, ...] = ()


def _with(column: str) -> Callable[[pd.DataFrame, Result], pd.DataFrame]:
    return lambda table, _: table.dropna(subset=column)


def _with_fits(rates: pd.DataFrame, result: Result) -> pd.DataFrame:
    fits = result.tables.get("horizon", pd.DataFrame(columns=["model", "family"]))
    return ladder_rows(rates).merge(fits.astype({"model": rates.model.dtype}), "left", on=["model", "family"])


def _with_bounds(cells: pd.DataFrame, result: Result) -> pd.DataFrame:
    """The equivalence test, from shares of a full transfer to the units of a shift."""
    summary = result.summary["patching"]
    transfer, bound, limit = np.array(
        [summary["full_transfer"]["value"], summary["bound"], summary.get("bound_limit")], float
    )
    return cells.assign(margin=limit * transfer if transfer > 0 else np.nan, bound=bound * transfer)


_RATES = Plot(
    figures.exact_by_k, "behavior", "Exact rate by k, with 95% Wilson intervals.", lambda t, _: ladder_rows(t)
)
_COUNTS = Plot(
    figures.count_by_k,
    "behavior",
    "The count heard against the count asked for. A line beside points is the best of three fits: "
    "constant, proportional or soft horizon.",
    _with_fits,
)
_COUNT_TABLES = ("exclusions", "rules", "k_star", "horizon", "behavior", "outcomes")

SECTIONS = {
    "panel": Section(
        "Checkpoints of one architecture are not independent evidence, and a few architectures say little "
        "about the next.",
        ("checkpoints", "intervals", "gaps", "specification_summary", *_COUNT_TABLES),
        (
            Plot(
                figures.forest,
                "checkpoints",
                "Each checkpoint's gap, then the pooled gap under each way of making a 95% interval.",
                lambda table, result: pd.concat([table, result.tables["intervals"]], ignore_index=True),
            ),
            Plot(
                figures.specification_curve,
                "specifications",
                "The gap under every combination of analysis choices.",
                _with("gap"),
            ),
            _RATES,
            _COUNTS,
        ),
    ),
    "hierarchical": Section(
        "With few architectures, the prior shapes the answer for an unseen one.", ("hierarchical",)
    ),
    "behavior": Section(
        "The count is the judge's. A judge that mishears one arm more than the other moves the gap; "
        "mechinterp audit measures that.",
        ("gaps", "judges", *_COUNT_TABLES),
        (_RATES, _COUNTS),
    ),
    "extension": Section("The horizon curve cannot describe over-counting or decline.", ("extension",)),
    "period": Section(
        "A longer period also means fewer copies of each word; only shuffling separates the two.",
        ("period", "period_rules"),
        (Plot(figures.period_ladder, "period", "Exact rate by period, with 95% Wilson intervals."),),
    ),
    "shuffled": Section("Only period 4 can be interpreted; period 8 is a placebo.", ("shuffled",)),
    "punctuation": Section("Marks change the sound as well as the text.", ("punctuation",)),
    "decoding": Section("Each setting stands alone and is never pooled.", ("decoding",)),
    "likelihood": Section("Likely is not natural: language models copy repeats cheaply.", ("likelihood",)),
    "capacity": Section("Lower rank on repeated text need not cause miscounting.", ("inside",)),
    "inside": Section("Results of different methods cannot be pooled."),
    "retention": Section("Retention is late R² over early R², and is unsteady where the early one is low."),
    "late_minus_early": Section(
        "A count that can be read from the states need not be one that the model uses."
    ),
    "q": Section("q above 1 refutes one-step contraction. It does not show instability."),
    "rank": Section(
        "One word said again is less varied whether or not the model counts it, so low rank need "
        "not cause miscounting.",
        ("rank_gain", "rank_layers"),
        (
            Plot(
                figures.rank_by_k,
                "rank",
                "Mean over takes at the deep layers; the band holds the middle half.",
            ),
            Plot(figures.gain_by_layer, "rank_layers", "Capacity gain at each layer, with 95% intervals."),
        ),
    ),
    "jacobian": Section(
        "q above 1 refutes one-step contraction. It does not show instability.",
        ("jacobian",),
        (
            Plot(
                figures.q_cells,
                "jacobian",
                "The largest singular value of the map from one stretch of speech to the next, with 95% "
                "intervals for repeated text.",
            ),
        ),
    ),
    "probe": Section(
        "A count that can be read from the states need not be one that the model uses.",
        ("probe",),
        (
            Plot(
                figures.probe_map,
                "probe_sweep",
                "Reading log k from a part of the take, or the running count from each copy, at each fixed "
                "layer. Under the default method the table's R² is another figure: it lets each training "
                "fold choose its own layer.",
                _with("r2"),
            ),
        ),
    ),
    "flatness": Section(
        "A correlation does not say whether flat attention causes errors or follows them.",
        ("flatness", "flatness_heads"),
        (
            Plot(
                figures.flatness_against_error,
                "flatness_takes",
                "One point a take, k ≥ 6. Flatness is minus the largest share of attention that one copy "
                "gets. The error is drawn with its sign; the default method's verdict is on its size.",
            ),
        ),
    ),
    "pointing": Section(
        "A head that follows the count need not control it.",
        ("pointing_heads", "pointing_slips"),
        (
            Plot(
                figures.head_map,
                "pointing_heads",
                "How often each head points at the right copy in exact takes.",
                _with("repeated_hit_rate"),
            ),
        ),
    ),
    "patching": Section(
        "A null covers only the directions, layers and frames that were patched.",
        ("patching", "patching_doses"),
        (
            Plot(
                figures.patch_shifts,
                "patching",
                "The mean shift under each donor, with 95% intervals; for cross-k, positive is toward the "
                "donor's count. A null needs the band inside the dashed lines.",
                _with_bounds,
            ),
            Plot(
                figures.dose_response,
                "patching_doses",
                "The positive control. The effect is the share of the donor's words gained for the "
                "carrier, and the shift in ln(1 + count) for the others.",
            ),
        ),
    ),
    "counting": Section(
        "Joined copies are easier to count than a model's own repeats.",
        ("counting",),
        (Plot(figures.judge_audit, "trials", "The mean over trials; the band holds the middle 80%."),),
    ),
    "vocabulary": Section("A word heard in these voices may still be missed in another.", ("vocabulary",)),
    "flow_scores": Section(
        "The intervals cover the choice of utterances. They leave out what another training seed would "
        "change.",
        ("flow_scores", "flow_differences", "flow_resources"),
        (
            Plot(
                figures.wer_by_steps,
                "flow_scores",
                "Mean word error rate, with 95% bootstrap intervals.",
                _with("wer"),
            ),
        ),
    ),
    "flow_updates": Section(
        "A large update need not be an important one.",
        ("flow_summary",),
        (
            Plot(
                figures.relative_update,
                "flow_updates",
                "Each call's update, averaged over flow times and both guidance branches.",
            ),
            Plot(
                figures.visit_cosine,
                "flow_cosines",
                "How alike a block's updates are on its different visits.",
            ),
        ),
    ),
    "flow_removal": Section(
        "Removing a call from a trained network does not show what training without it would give.",
        ("flow_removal",),
        (Plot(figures.call_removal, "flow_removal", "With 95% paired bootstrap intervals."),),
    ),
}


def plots_of(result: Result, section: str) -> Iterator[tuple[Plot, pd.DataFrame]]:
    """The figures that a section's results allow, each with the table behind it."""
    for plot in SECTIONS[section].plots:
        if plot.source in result.tables and len(table := plot.shaped(result.tables[plot.source], result)):
            yield plot, table


def sections_of(summary: Mapping[str, Any]) -> list[str]:
    return [name for name in SECTIONS if name in summary]
