"""The stack of gdp_stack_spec, with its bits, on Transformer Engine's layers. Importing this imports them."""

import dataclasses

from megatron.core.transformer.spec_utils import ModuleSpec

from ..layers import Rope
from ..specs import get_gdp_stack_spec
from .seams import require_transformer_engine


def get_te_stack_spec(rope: Rope | None = None, **mixer_options: bool | float) -> ModuleSpec:
    """The arguments are those of get_gdp_stack_spec."""
    require_transformer_engine()
    from .layers import TEStack  # without Transformer Engine, Megatron's wrappers are mocks

    return dataclasses.replace(get_gdp_stack_spec(rope, **mixer_options), module=TEStack)


te_stack_spec = get_te_stack_spec()
