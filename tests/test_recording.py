"""`mi.record` adds to a file, and neither a kill nor a full disk costs what the file held."""

from concurrent.futures import ThreadPoolExecutor

import h5py
import numpy as np
import pytest

import mechinterp as mi
from mechinterp.store import journal
from mechinterp.store.states import adding_states
from tests.runs import no_room_past

ABOUT = {"model": "m", "revision": "1", "dtype": "float32", "layers": [0], "attention_layers": []}


def add(path, **values):
    with adding_states(path, values, **ABOUT) as writer:
        for name, value in values.items():
            hidden = np.full((1, 50, 200), value, np.float32)
            writer.add(mi.Take(name, "text", np.arange(50)), [], hidden, np.zeros((0, 0, 50, 0), np.float32))


def held(path):
    """By plain h5py."""
    with h5py.File(path) as file:
        assert all(np.ptp(group["hidden"]) == 0 for group in file.values())
        return {name: group["hidden"][0, 0, 0] for name, group in file.items()}


def test_recording_in_a_loop_equals_recording_at_once(llama, tmp_path):
    takes = mi.generate(llama, ["one", "two two", "three"], max_frames=5)
    for take in takes:
        mi.record(llama, take, tmp_path / "loop.h5", attention_layers=[1])
    mi.record(llama, takes, tmp_path / "once.h5", attention_layers=[1])
    with mi.open_states(tmp_path / "loop.h5") as loop, mi.open_states(tmp_path / "once.h5") as once:
        assert sorted(loop) == sorted(take.id for take in takes)
        for take in takes:
            np.testing.assert_allclose(loop[take.id].hidden, once[take.id].hidden, atol=1e-5)
    with pytest.raises(mi.UserError, match=f"both hold the take '{takes[0].id}'"):
        mi.open_states(tmp_path)


def test_another_model_or_other_layers_are_refused(llama, demo, tmp_path):
    take = mi.Take("t", "very", [1, 2])
    before = mi.record(llama, take, path := tmp_path / "s.h5", [0, 1]).read_bytes()
    for model, options, message in [
        (demo, {"layers": [0, 1]}, "revision"),
        (llama, {"layers": [1, 0]}, r"layers \[0, 1\], not \[1, 0\]"),
        (llama, {"layers": [0, 1], "attention_layers": [0]}, "attention_layers"),
    ]:
        with pytest.raises(mi.UserError, match=message):
            mi.record(model, take, path, **options)
    assert path.read_bytes() == before
    assert str(llama.name).partition(":")[2].encode() not in before


def test_random_additions_and_replacements_keep_the_latest_of_each_in_bounded_space(tmp_path):
    rng, latest, path = np.random.default_rng(0), {}, tmp_path / "s.h5"
    for step in range(60):
        new = {f"t{i}": step for i in rng.choice(20, rng.integers(1, 4), replace=False)}
        add(path, **new)
        assert held(path) == (latest := latest | new)
    assert path.stat().st_size < 2.5 * 20 * 50 * 200 * 4
    assert list(tmp_path.iterdir()) == [path]


def test_adding_does_not_copy_the_file(tmp_path):
    add(path := tmp_path / "s.h5", a=1, b=2, c=3)
    inode = path.stat().st_ino
    add(path, d=4, a=5)
    assert (path.stat().st_ino, held(path)) == (inode, {"a": 5, "b": 2, "c": 3, "d": 4})


def test_a_reader_that_is_still_open_hides_nothing(tmp_path):
    add(path := tmp_path / "s.h5", a=1)
    with mi.open_states(path) as early:
        add(path, b=2)
        add(path, c=3)
        assert (held(path), early["a"].hidden.mean()) == ({"a": 1, "b": 2, "c": 3}, 1)


def test_writers_take_turns(tmp_path):
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda i: add(tmp_path / "s.h5", **{f"t{i}": i}), range(12)))
    assert held(tmp_path / "s.h5") == {f"t{i}": i for i in range(12)}


def test_a_full_disk_at_any_point_is_one_line_and_leaves_the_file_as_it_was(tmp_path):
    add(path := tmp_path / "s.h5", a=1, b=2, c=3)
    before = path.read_bytes()
    for room in range(0, 80_000, 3_000):
        for target, size in (path, len(before) + room), (tmp_path / "new.h5", room):
            with no_room_past(size), pytest.raises(mi.UserError, match=r"^Cannot write .*: File too large$"):
                add(target, a=4, d=5)
        assert [each.read_bytes() for each in tmp_path.iterdir()] == [before]


def test_a_kill_at_any_write_leaves_the_old_takes_or_the_new(tmp_path, monkeypatch):
    add(path := tmp_path / "s.h5", **{f"t{i}": i for i in range(8)})
    old, write, moments = held(path), journal._write_at, []

    def noting(file, place, data):
        write(file, place, data[: len(data) // 2])
        moments.append(path.read_bytes())
        write(file, place, data)
        moments.append(path.read_bytes())

    with monkeypatch.context() as patch:
        patch.setattr(journal, "_write_at", noting)
        add(path, t0=-1, new=9)
    seen = []
    for content in moments:
        path.write_bytes(content)
        mi.open_states(path).close()
        seen.append([old, old | {"t0": -1, "new": 9}].index(held(path)))
        add(path, later=7)
        assert held(path)["later"] == 7
    assert (seen == sorted(seen), set(seen)) == (True, {0, 1})
