"""A net whose weights belong to somebody else, who may change them in place."""

from collections.abc import Callable
from typing import Any

from convgen.check import Report
from convgen.checkpoint import Checkpoint
from convgen.compiler import Translation
from convgen.net import Net, Specialiser


class FollowingNet(Net):
    """Before each use it looks at the weights, and if they differ it hands the work to a fresh net."""

    def __init__(
        self,
        translation: Translation,
        device: str,
        checkpoint: Checkpoint | None,
        specialiser: Specialiser,
        look: Callable[[], object],
        rebuild: Specialiser,
    ) -> None:
        super().__init__(translation, device, checkpoint, specialiser=specialiser)
        self._look, self._rebuild = look, rebuild
        self._seen = look()
        self._successor: Net | None = None

    def run(self, *arguments: Any, **keywords: Any) -> Any:
        return Net.run(self._current(), *arguments, **keywords)

    def reference(self, *arguments: Any, **keywords: Any) -> Any:
        return Net.reference(self._current(), *arguments, **keywords)

    def check(self, *arguments: Any, **keywords: Any) -> Report:
        return Net.check(self._current(), *arguments, **keywords)

    def _current(self) -> Net:
        with self._lock:
            if (now := self._look()) != self._seen:
                shapes = {name: region.shape for name, region in self.program.inputs.items()}
                self._successor, self._seen = self._rebuild(shapes), now
            return self._successor or self
