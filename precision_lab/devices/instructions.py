"""What this machine's CPU can do."""

import functools
from pathlib import Path

VALUES_IN_CACHE = 2**15  # of 8 bytes each. NumPy works fastest on pieces that stay in a core's cache

_BF16_PRODUCTS = {"avx512_bf16", "amx_bf16", "bf16"}  # the last is Arm's


@functools.cache
def lacks_bf16_products(cpuinfo: Path = Path("/proc/cpuinfo")) -> bool:
    """Whether the CPU is known to have no instruction that multiplies BF16 values. Only Linux tells."""
    return cpuinfo.exists() and _BF16_PRODUCTS.isdisjoint(cpuinfo.read_text().split())
