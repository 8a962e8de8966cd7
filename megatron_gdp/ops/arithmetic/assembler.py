"""A guard against a fault in ptxas 12.8 and 12.9, the assemblers that Triton ships.

Triton builds a wgmma matrix descriptor by widening a shared-memory address to 64 bits and adding a constant. When two
distant products use one address, ptxas can lose half of the widened value, and the second product reads the wrong
memory. Packing each descriptor from two 32-bit words means the same, and leaves no widened value to lose.
"""

import re
from typing import Any

from triton.backends.nvidia.compiler import CUDABackend

# The default level, spelled out. It marks our kernels, so that nobody else's change, and is in the cache's key.
GUARDED = "--opt-level=3"

_PRODUCT = re.compile(r"wgmma\.mma_async[^;]*;")
_WIDENING = re.compile(r"cvt\.u64\.u32\s+(%rd\d+), (%r\d+);")
_OFFSET = re.compile(r"(?:or\.b64|add\.s64)\s+(%rd\d+), (%rd\d+), (-?\d+);")
_assemble = CUDABackend.make_cubin


def pack_descriptors(ptx: str) -> str:
    descriptors = {name for product in _PRODUCT.findall(ptx) for name in re.findall(r"%rd\d+", product)}
    addresses = dict(_WIDENING.findall(ptx))

    def pack(offset: re.Match[str]) -> str:
        descriptor, widened, constant = offset.groups()
        if descriptor not in descriptors or widened not in addresses:
            return offset[0]
        high, low = divmod(int(constant) % 2**64, 2**32)
        return f"{{ .reg .b32 low; add.u32 low, {addresses[widened]}, {low}; mov.b64 {descriptor}, {{low, {high}}}; }}"

    return _OFFSET.sub(pack, ptx)


def _make_cubin(backend: Any, ptx: str, metadata: Any, options: Any, capability: int) -> bytes:
    guarded = options.ptx_options == GUARDED
    return _assemble(backend, pack_descriptors(ptx) if guarded else ptx, metadata, options, capability)


CUDABackend.make_cubin = _make_cubin
