"""Notices that the weights have changed, though nobody says so.

Optimizers write through `.data` and flat buffers, which leave a tensor's version as it was. Only the bytes tell.
"""

from torch import Tensor

from ..models import GDPModel
from ..ops.fingerprint import Fingerprint
from .transfer import Download


class WeightWatch:
    """Looks at most once between two turns of the caller, since nobody else changes the weights."""

    def __init__(self, model: GDPModel) -> None:
        self._model, self._fingerprint = model, Fingerprint()
        self._addresses: list[int] = []
        self._value: int | None = None
        self.doubt()

    def doubt(self) -> None:
        """The caller has had a turn."""
        self._parameters: list[Tensor] | None = None
        self._located = self._read = False

    def moved(self) -> bool:
        """Whether a parameter lies elsewhere than at the last call, as after wrapping in DistributedDataParallel."""
        if self._located:
            return False
        before, self._addresses = self._addresses, [parameter.data_ptr() for parameter in self._listed()]
        self._located = True
        return self._addresses != before

    def read(self) -> Download | None:
        """Queue a fingerprint for `changed`, unless the last one still holds."""
        if self._read:
            return None
        self._read = True
        return Download(self._fingerprint(self._listed()))

    def changed(self, reading: Download | None) -> bool:
        """Whether a reading differs from the one before it. Give them in order."""
        if reading is None:
            return False
        before, self._value = self._value, int(reading.wait())
        return before not in (None, self._value)

    def _listed(self) -> list[Tensor]:
        if self._parameters is None:
            self._parameters = list(self._model.parameters())
        return self._parameters
