"""Many tensors in one allocation, so that one launch copies a row of all of them."""

from .op import Arena
from .rings import Rings

__all__ = ["Arena", "Rings"]
