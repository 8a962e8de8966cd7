"""Module specs for Megatron: the whole stack of a HybridModel, or the mixer alone for a MambaLayer."""

from megatron.core.models.hybrid.hybrid_block import HybridStackSubmodules
from megatron.core.transformer.spec_utils import ModuleSpec

from .layers import AttentionLayer, GDPLayer, GDPMixer, GDPStack, MLPLayer, RMSNorm, Rope


def get_gdp_mixer_spec(**options: bool | float) -> ModuleSpec:
    """`options` are the keyword-only arguments of GDPMixer, for which TransformerConfig has no fields."""
    return ModuleSpec(GDPMixer, params=options)


def get_gdp_stack_spec(rope: Rope | None = None, **mixer_options: bool | float) -> ModuleSpec:
    """Without `rope`, attention takes the RoPE of the HybridModel, if that has one."""
    layers = HybridStackSubmodules(
        mamba_layer=ModuleSpec(GDPLayer, params={"mixer": get_gdp_mixer_spec(**mixer_options)}),
        attention_layer=ModuleSpec(AttentionLayer, params={"rope": rope}),
        mlp_layer=MLPLayer,
        final_norm=RMSNorm,
    )
    return ModuleSpec(GDPStack, submodules=layers)


gdp_mixer_spec = get_gdp_mixer_spec()
gdp_stack_spec = get_gdp_stack_spec()
