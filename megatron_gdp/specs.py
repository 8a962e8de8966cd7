"""Module specs for Megatron: the whole stack of a HybridModel, or the mixer alone for a MambaLayer."""

from megatron.core.models.hybrid.hybrid_block import HybridStackSubmodules
from megatron.core.transformer.spec_utils import ModuleSpec

from .layers import GDPLayer, GDPMixer, GDPStack, MLPLayer, RMSNorm


def get_gdp_mixer_spec(**options: bool | float) -> ModuleSpec:
    """`options` are the keyword-only arguments of GDPMixer, for which TransformerConfig has no fields."""
    return ModuleSpec(GDPMixer, params=options)


def get_gdp_stack_spec(**mixer_options: bool | float) -> ModuleSpec:
    layers = HybridStackSubmodules(
        mamba_layer=ModuleSpec(GDPLayer, params={"mixer": get_gdp_mixer_spec(**mixer_options)}),
        mlp_layer=MLPLayer,
        final_norm=RMSNorm,
    )
    return ModuleSpec(GDPStack, submodules=layers)


gdp_mixer_spec = get_gdp_mixer_spec()
gdp_stack_spec = get_gdp_stack_spec()
