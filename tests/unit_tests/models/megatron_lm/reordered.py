"""The local spec, with a mixer layer's parameters in another order."""

from dataclasses import replace

from megatron_gdp.models.hybrid import DropInLayer, gdp_local_stack_spec

_layers = gdp_local_stack_spec.submodules
_mixer = replace(_layers.mamba_layer, module=DropInLayer)
spec = replace(gdp_local_stack_spec, submodules=replace(_layers, mamba_layer=_mixer))
