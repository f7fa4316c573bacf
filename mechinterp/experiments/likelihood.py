"""Is the repeated text just less likely than its control? Likely is not the same as natural:
language models copy repeats cheaply."""

from collections.abc import Iterable
from typing import Any

import pandas as pd

from mechinterp.analysis.result import Result
from mechinterp.backbones.registry import load
from mechinterp.method import DEFAULT, Method
from mechinterp.report.sections import Section
from mechinterp.report.wording import headline
from mechinterp.runs.experiment import Experiment
from mechinterp.runs.workspace import Workspace
from mechinterp.stats.intervals import clustered
from mechinterp.stimuli import CONTROL, REPEATED, Item, set_called

_DRAWS = 5000


def cross_entropies(model: Any, items: Iterable[Item]) -> pd.DataFrame:
    """Under a `text:` model, the mean cross-entropy in nats over each raw text's tokens but the first."""
    import torch

    from mechinterp.accel.linear import fast_linear

    rows = []
    with fast_linear(model.lm):
        for item in (x for x in items if set_called(x.set).main and x.family in (REPEATED, CONTROL)):
            ids = torch.tensor(
                model.tokenizer(item.text, add_special_tokens=False)["input_ids"], device=model.device
            )
            loss = torch.nn.functional.cross_entropy(
                model.lm(ids[None], use_cache=False).logits[0, :-1], ids[1:]
            )
            rows.append((item.template, item.k, item.family, float(loss)))
    return pd.DataFrame(rows, columns=["template", "k", "family", "cross_entropy"])


def likelihood(texts: pd.DataFrame, method: Method = DEFAULT) -> Result:
    """`texts` has `template`, `k`, `family` and `cross_entropy` in nats a token."""
    pairs = texts.pivot_table("cross_entropy", ["template", "k"], "family")
    pairs = pairs.reindex(columns=[REPEATED, CONTROL]).dropna().set_axis(["repeated", "control"], axis=1)
    if pairs.empty:
        return Result.missing("no repeated item has its control")
    pairs = pairs.reset_index().assign(difference=(pairs.control - pairs.repeated).to_numpy())
    difference = clustered(pairs, "template", lambda rows: rows.difference.mean(), method, _DRAWS)
    verdict = "no difference shown"
    if difference.excludes_zero:
        verdict = (
            f"the repeated texts are {'more' if difference.value > 0 else 'less'} likely than their controls"
        )
    summary = {
        "repeated": pairs.repeated.mean(),
        "control": pairs.control.mean(),
        **difference.named("difference"),
        "share_positive": (pairs.difference > 0).mean(),
        "verdict": verdict,
    }
    return Result({"likelihood": pairs}, summary)


def _language_model(work: Workspace) -> Any:
    return load(f"text:{work.study.likelihood_model}", work.study.device, "float32")


_SECTION = Section(
    "likelihood",
    "Likelihood",
    "Likely is not natural: language models copy repeats cheaply.",
    ("likelihood",),
    detail=headline("difference", "control minus repeated nats a token"),
)
LIKELIHOOD = Experiment(
    lambda work: likelihood(cross_entropies(_language_model(work), work.items.values()), work.method),
    (_SECTION,),
    rests_on=("likelihood_model",),
    check=_language_model,
)
