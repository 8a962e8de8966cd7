"""Cases for the digest of many tensors."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from ...ops.fingerprint import kernel, reference
from ...ops.fingerprint.op import locate
from ..entry import Case, Entry


def _arguments(sizes: list[int], dtype: torch.dtype, device: torch.device) -> tuple[Any, ...]:
    return torch.randn(sum(sizes)).to(device, dtype).split(sizes)


def _digest(module: Any, *tensors: Tensor) -> Tensor:
    return module.digest(locate(tensors), tensors)


ENTRIES = [
    Entry(
        "fingerprint.digest",
        [kernel.digest_kernel],
        partial(_digest, kernel),
        partial(_digest, reference),
        [
            Case("aligned", partial(_arguments, [2**14, 2**15 + 4, 4], torch.float32)),
            Case("odd-offsets", partial(_arguments, [2**15 + 1, 2**15 + 2, 1, 7], torch.bfloat16)),
            Case("large", partial(_arguments, [2**24, 2**20 + 8, 64], torch.bfloat16), gpu_only=True),
        ],
        capturable=False,  # `locate` uploads the addresses
    )
]
