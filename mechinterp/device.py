"""Choosing a device and a precision, and asking how much memory is left."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path

import psutil
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from mechinterp.errors import UserError, unknown
from mechinterp.switch import fast_paths_are_on

DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16}


def pick_device(name: str | torch.device | None = None) -> torch.device:
    """The named device, or CUDA when there is one."""
    if name is None:
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    try:
        device = torch.device(name)
    except RuntimeError:
        raise unknown("device", str(name), ["cpu", "cuda", "cuda:1"]) from None
    if device.type not in ("cpu", "cuda"):
        raise unknown("device", str(name), ["cpu", "cuda"])
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        raise UserError(f"Device {str(name)!r} is not available here. Use device 'cpu'.")
    return device


def pick_dtype(name: str | torch.dtype | None, device: torch.device) -> torch.dtype:
    """The named precision; by default float32, or bfloat16 on a GPU that has it natively."""
    if name is None:
        native = device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
        return torch.bfloat16 if native else torch.float32
    key = dtype_name(name)
    if key not in DTYPES:
        raise UserError(f"Precision {key!r} is not supported. Use float32 or bfloat16.")
    return DTYPES[key]


def dtype_name(dtype: str | torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def free_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached
    available = psutil.virtual_memory().available
    # Containers and Slurm jobs see the whole machine's memory but may use only their share.
    limit = Path("/sys/fs/cgroup/memory.max")
    if limit.exists() and (text := limit.read_text().strip()).isdigit():
        available = min(available, int(text) - psutil.Process().memory_info().rss)
    return max(available, 0)


@contextmanager
def seeded(seed: int, device: torch.device) -> Iterator[None]:
    """For networks that draw from torch's global generator. The caller's random state is kept."""
    with torch.random.fork_rng([device] if device.type == "cuda" else []):
        torch.default_generator.manual_seed(seed)
        if device.type == "cuda":
            with torch.cuda.device(device):
                torch.cuda.manual_seed(seed)
        yield


def steady_attention() -> AbstractContextManager[None]:
    """Leaves out cuDNN's attention, which plans anew for every shape. Here shapes change all the time."""
    if not fast_paths_are_on():
        return nullcontext()
    return sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH])
