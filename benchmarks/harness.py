"""Timing, peak memory and verdicts. Upstream's environments import this too, so it needs only Python."""

import ctypes
import gc
import json
import multiprocessing
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
# A command reports its own peak as it ends, since getrusage would include its parent's.
_LAUNCH = """
import atexit, runpy, shutil, sys
atexit.register(shutil.copyfile, "/proc/self/status", sys.argv.pop(1))
runpy.run_module("mechinterp", run_name="__main__")
"""


class Measure(NamedTuple):
    seconds: float
    gb: float  # the whole process's peak, libraries and models included
    result: Any = None

    def __str__(self) -> str:
        return f"{self.seconds:.3g} s, {self.gb:.2f} GB"


def in_all(parts: Iterable[Measure]) -> Measure:
    seconds, peaks, _ = zip(*parts, strict=True)
    return Measure(sum(seconds), max(peaks))


def peak_gb(status: Path = Path("/proc/self/status")) -> float:
    return int(status.read_text().partition("VmHWM:")[2].split()[0]) * 1024 / 1e9


def measured(work: Callable[[], Any], repeats: int = 1) -> Measure:
    """The best time of `repeats`, with Linux's high-water mark started afresh."""
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        result = work()
        if (torch := sys.modules.get("torch")) and torch.cuda.is_initialized():
            torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    return Measure(min(times), peak_gb(), result)


def isolated(function: Callable, *arguments: Any) -> Any:
    """The result from a fresh process, whose memory holds nothing of the other contenders."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def output_of(*line: Any, statuses: tuple[int, ...] = (0,)) -> str:
    finished = subprocess.run(list(map(str, line)), capture_output=True, text=True)
    if finished.returncode not in statuses:
        raise SystemExit(finished.stderr[-2000:])
    return finished.stdout


def command(*arguments: Any, statuses: tuple[int, ...] = (0,)) -> Measure:
    """A mechinterp command, from the start of its process to the end. The result is what it prints."""
    with tempfile.NamedTemporaryFile() as status:
        start = time.perf_counter()
        printed = output_of(sys.executable, "-c", _LAUNCH, status.name, *arguments, statuses=statuses)
        return Measure(time.perf_counter() - start, peak_gb(Path(status.name)), printed)


def in_python(python: list[str], module: str, *arguments: Any) -> Any:
    """What a module prints last, as JSON, when another Python runs it."""
    return json.loads(output_of(*python, "-m", module, *arguments).splitlines()[-1])


def say(line: str) -> None:
    print(line, flush=True)


def _verdict(name: str, value: float, target: str, unit: str, met: bool) -> None:
    say(f"  {name}: {value:.2f}{unit} (target {target}{unit}: {'met' if met else 'MISSED'})")


def at_least(name: str, value: float, target: float, unit: str = "x") -> None:
    _verdict(name, value, f"at least {target:g}", unit, value >= target)


def at_most(name: str, value: float, target: float, unit: str = "x") -> None:
    _verdict(name, value, f"at most {target:g}", unit, value <= target)


def against(peer: str, theirs: Measure, ours: Measure, target: float) -> None:
    at_least(f"against {peer} ({theirs})", theirs.seconds / ours.seconds, target)


def agree(what: str, agreed: bool) -> None:
    """A time means nothing if the answers differ, so the benchmark then ends with status 1."""
    say(f"  {what}: {'agree' if agreed else 'DISAGREE'}")
    if not agreed:
        disagreements.append(what)


disagreements: list[str] = []
