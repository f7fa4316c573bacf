"""A run folder of each released format. Never regenerate these: they stand for users' old runs."""

import shutil
from pathlib import Path

import pandas as pd

import mechinterp as mi


def test_format_1_opens_whole_and_can_be_analysed_again(tmp_path, cli):
    folder = shutil.copytree(Path(__file__).parent / "data" / "run-format-1", tmp_path / "run")
    run, written = mi.Run(folder), pd.read_csv(folder / "takes.csv")
    for column in ("take_id", "transcript", "count", "exact"):
        assert run.takes[column].tolist() == written[column].tolist()
    assert run.copies.word.tolist() == ["blue", "blue", "green", "bright"]
    ranks = run.results["rank"].set_index("take_id").whole
    with mi.open_states(folder) as states:
        assert sorted(states) == sorted(ranks.index)
        for take_id, rank in ranks.items():
            assert abs(mi.effective_rank(states[take_id].hidden_at(3)) - rank) < 1e-4
            assert states[take_id].attention.shape == (1, 4, len(states[take_id].frames), 10)
    assert cli("analyze", folder)[0] == cli("report", folder)[0] == 0
