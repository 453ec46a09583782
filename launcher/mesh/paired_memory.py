"""The memory of one model that is loaded at two precisions."""

from launcher.devices.device import Platform
from launcher.mesh.memory import Footprint, Memory
from launcher.mesh.shapes import WorkShape


class PairedFootprint(Footprint):
    """Two copies that run side by side on one mesh. `precision` is the first one's."""

    def __init__(self, first: Footprint, second: Footprint) -> None:
        super().__init__(first.spec, first._exact_bytes, first.precision)
        self.first = first
        self.second = second

    def at_precision(self, precision: str) -> Footprint:
        return PairedFootprint(self.first.at_precision(precision), self.second)

    def weights(self, shards: int) -> int:
        return self.first.weights(shards) + self.second.weights(shards)

    def memory(self, shape: WorkShape, shards: int, platform: Platform, scoring: bool, runtime: int) -> Memory:
        first = self.first.memory(shape, shards, platform, scoring, runtime)
        second = self.second.memory(shape, shards, platform, scoring, runtime)
        return Memory(self.weights(shards), first.cache + second.cache, first.activations + second.activations, runtime)
