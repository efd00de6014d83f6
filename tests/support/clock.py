"""A clock that moves only when it is told to, or when all that runs on its event loop is asleep."""

import asyncio
import selectors


class Clock:
    """It stands in for the module `time` in the modules that it is given."""

    def __init__(self, monkeypatch, *modules):
        self.now = 1000.0
        for module in modules:
            monkeypatch.setattr(module, "time", self)

    def monotonic(self):
        return self.now

    def run(self, coroutine):
        """Run what starts no thread, and return how many seconds it took."""
        began = self.now
        with asyncio.Runner(loop_factory=lambda: _Loop(self)) as runner:
            runner.run(coroutine)
        return round(self.now - began, 6)


class _Loop(asyncio.SelectorEventLoop):
    def __init__(self, clock):
        self.time = clock.monotonic
        super().__init__(_Selector(clock))


class _Selector(selectors.SelectSelector):
    def __init__(self, clock):
        super().__init__()
        self.clock = clock

    def select(self, timeout=None):
        assert timeout is not None, "Everything waits, and nothing will wake it."
        self.clock.now += timeout and timeout + 1e-9
        return []
