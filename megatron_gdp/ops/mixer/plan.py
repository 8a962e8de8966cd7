"""A mixer's shape and options, as its kernels take them."""

from typing import NamedTuple

from ..convolution.layout import Front, front
from ..gdp.layout import Geometry
from .config import MixerOptions, MixerShape

NO_FLOOR = 1e30  # finite, so that a floored decay times its zero gradient is zero


class Plan(NamedTuple):
    shape: Geometry
    at: Front
    scale: float
    norm: tuple[int, float, bool]

    @classmethod
    def of(cls, shape: MixerShape, options: MixerOptions) -> "Plan":
        geometry = shape.geometry(precise=options.negative_eigenvalues)
        at = front(
            geometry,
            2.0 if options.negative_eigenvalues else 1.0,
            min(float(options.decay_floor or NO_FLOOR), NO_FLOOR),
        )
        norm_group = shape.value_dim if options.norm_per_head else shape.inner_width // shape.groups
        return cls(geometry, at, shape.key_dim**-0.5, (norm_group, options.norm_eps, options.norm_before_gate))
