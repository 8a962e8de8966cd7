"""A guard against a fault in ptxas 12.8 and 12.9, the assemblers that Triton ships.

Triton builds a wgmma matrix descriptor by widening a shared-memory address to 64 bits and adding a constant. When two
distant products use one address, ptxas can lose half of the widened value, and the second product reads the wrong
memory. Packing each descriptor from two 32-bit words where it is used leaves no widened value to lose.
"""

import re
from collections import Counter
from typing import Any

from triton.backends.nvidia.compiler import CUDABackend

# The default level, spelled out. It marks our kernels, so that nobody else's change, and is in the cache's key.
GUARDED = "--opt-level=3"

_PRODUCT = re.compile(r"wgmma\.mma_async[^;]*;")
_WIDENING = re.compile(r"cvt\.u64\.u32\s+(%rd\d+), (%r\d+);")
_OFFSET = re.compile(r"(?:or\.b64|add\.s64)\s+(%rd\d+), (%rd\d+), (-?\d+);")
_WRITE = re.compile(r"[\w.]\s+(%rd?\d+),")
_assemble = CUDABackend.make_cubin


def pack_descriptors(ptx: str) -> str:
    addresses, writes = dict(_WIDENING.findall(ptx)), Counter(_WRITE.findall(ptx))
    words = {
        descriptor: (addresses[widened], *divmod(int(constant) % 2**64, 2**32))
        for descriptor, widened, constant in _OFFSET.findall(ptx)
        # Only a register that is written once has the same value where it is used.
        if widened in addresses and writes[descriptor] == writes[widened] == writes[addresses[widened]] == 1
    }

    def pack(match: re.Match[str]) -> str:
        product, packing = match[0], ".reg .b32 low;"
        for index, descriptor in enumerate(dict.fromkeys(re.findall(r"%rd\d+", product))):
            if descriptor in words:
                address, high, low = words[descriptor]
                packing += f" .reg .b64 own{index}; add.u32 low, {address}, {low}; mov.b64 own{index}, {{low, {high}}};"
                product = re.sub(rf"{descriptor}\b", f"own{index}", product)
        return f"{{ {packing} {product} }}"

    return _PRODUCT.sub(pack, ptx)


def _make_cubin(backend: Any, ptx: str, metadata: Any, options: Any, capability: int) -> bytes:
    guarded = options.ptx_options == GUARDED
    return _assemble(backend, pack_descriptors(ptx) if guarded else ptx, metadata, options, capability)


CUDABackend.make_cubin = _make_cubin
