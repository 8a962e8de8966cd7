"""The mixer core: everything between the mixer's two projections."""

from .config import MixerCache, MixerOptions, MixerShape
from .op import mixer_core

__all__ = ["MixerCache", "MixerOptions", "MixerShape", "mixer_core"]
