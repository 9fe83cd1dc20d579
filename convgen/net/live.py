"""A net whose source belongs to somebody else, who may change it in place."""

import copy
import threading
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from convgen.check import Report
from convgen.frontends.model import Outdated
from convgen.net.net import Net
from convgen.net.pickling import why_unpicklable
from convgen.net.twins import Specialiser, as_written

T = TypeVar("T")


@dataclass
class SourceWatch:
    look: Callable[[], object]  # changes whenever the source does, but for the values of its weights
    rebuild: Specialiser[Net]
    seen: object


class LiveNet(Net):
    """Stands for the net that was built last. Each use looks at the source, and may build another."""

    def __init__(self, net: Net, watch: SourceWatch | None) -> None:
        self._net, self._watch = net, watch
        self._looking = threading.Lock()

    def run(self, *arguments: Any, **keywords: Any) -> Any:
        return self._use(lambda net: net.run(*arguments, **keywords))

    def reference(self, /, *arguments: Any, **keywords: Any) -> Any:
        return self._use(lambda net: net.reference(*arguments, **keywords))

    def check(self, /, *arguments: Any, **keywords: Any) -> Report:
        return self._use(lambda net: net.check(*arguments, **keywords))

    def explain(self) -> dict[str, Any]:
        return self._current().explain()

    def build(self, *arguments: Any, **keywords: Any) -> Path:
        return self._use(lambda net: net.build(*arguments, **keywords))

    def kept(self) -> Net:
        return self._use(Net.kept)

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_net"), name)

    def __getstate__(self) -> dict[str, Any]:
        """The copy follows a copy of the source. If there can be none, it keeps the present function."""
        if why_unpicklable(self._watch):
            return {"net": self.kept(), "watch": None}
        with self._looking:
            return {"net": self._net, "watch": copy.copy(self._watch)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        LiveNet.__init__(self, **state)

    def __deepcopy__(self, memo: dict[int, Any]) -> Net:
        with self._looking:
            memo[id(self)] = twin = LiveNet(self._net, None)
            twin._net, twin._watch = copy.deepcopy((self._net, self._watch), memo)
        return twin

    def _use(self, action: Callable[[Net], T]) -> T:
        net = self._current()
        try:
            return action(net)
        except Outdated:  # before any work has started
            return action(self._current(outdated=net))

    def _current(self, outdated: Net | None = None) -> Net:
        with self._looking:
            watch = self._watch
            if watch and ((now := watch.look()) != watch.seen or self._net is outdated):
                net = watch.rebuild(as_written(self.program))
                net._calls.captured = self._net._calls.captured  # the caller's graphs still replay those
                self._net, watch.seen = net, now
            return self._net
