"""Megatron-Core's GDP mixer, made to work with the libraries at hand. Import this before any other part of Megatron."""

import importlib
import importlib.machinery
import importlib.util
import sys
from typing import Any

from fla.modules.norm.layernorm_gated import RMSNormGated


def _mixer_module() -> Any:
    """Without mamba-ssm, of which it would use only the gated norm, and without causal-conv1d."""
    for name in ("mamba_ssm", "mamba_ssm.ops", "mamba_ssm.ops.triton", "mamba_ssm.ops.triton.layernorm_gated"):
        sys.modules[name] = importlib.util.module_from_spec(importlib.machinery.ModuleSpec(name, None, is_package=True))
    sys.modules[name].RMSNorm = RMSNormGated
    sys.modules["fla.modules.l2norm"] = importlib.import_module("fla.modules.norm.l2norm")  # moved in 0.6
    module = importlib.import_module("megatron.core.ssm.gated_delta_product")
    assert module.HAVE_MAMBA_SSM and module.HAVE_FLA and module.HAVE_EINOPS
    module.check_fla_sequence_packing_support = lambda: (True, None)
    return module


gdp = _mixer_module()
