from pydantic import BaseModel

import mechinterp as mi


class Settings(BaseModel, extra="forbid"):  # the [pace] table of a study file
    min_k: int = 2


def run(work):
    takes = work.takes[(work.takes.condition == "") & (work.takes.k >= work.study.table("pace").min_k)]
    table = takes.assign(pace=takes.frames / takes.k).groupby(["family", "k"], as_index=False).pace.mean()
    return mi.Result({"pace": table}, {"verdict": f"a copy takes {table.pace.min():.1f} frames at best"})


@mi.figure
def pace_by_k(table, ax):
    for family, rows in table.groupby("family"):
        ax.plot(rows.k, rows.pace, label=family)
    ax.set(xlabel="k", ylabel="Frames for each copy asked")


def pool(results, method):
    verdicts = (f"{model}: {result.summary['pace']['verdict']}" for model, result in results.items())
    return mi.Result(summary={"verdict": "; ".join(verdicts)})


PLOT = mi.Plot(pace_by_k, source="pace", caption="The carrier's frames are included.")
SECTION = mi.Section("pace", "Pace", limit="A pace is not a count.", tables=("pace",), plots=(PLOT,))
PACE = mi.Experiment(run, sections=(SECTION,), settings=Settings, pool=pool)
