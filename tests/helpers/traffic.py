"""Count what passes between host and device in each step."""

from contextlib import contextmanager
from dataclasses import dataclass, field

from torch import Tensor
from torch.overrides import TorchFunctionMode

from vllm_npu_spec.devices import get_device

READS = {"item", "tolist", "numpy", "cpu", "nonzero", "__int__", "__bool__", "__index__"}
READS |= {"__float__", "__array__"}
UPLOADS = {"tensor", "as_tensor", "to", "copy_"}


@dataclass
class Step:
    replays: int = 0
    copies: list = field(default_factory=list)  # elements in each copy to the device
    reads: list = field(default_factory=list)
    launched_ahead: bool = False  # before the host had read the step before
    accepted: list | None = None


class Traffic(TorchFunctionMode):
    """Watches the worker's two calls of a step, and sees tensor calls that bypass the device."""

    def __init__(self, worker, monkeypatch):
        super().__init__()
        self.steps, self._step, self._paused = [], None, True
        self._spy(monkeypatch, worker, "execute_model", self._execute)
        self._spy(monkeypatch, worker, "sample_tokens", self._sample)
        self._spy(monkeypatch, worker.runner.launcher.graphs, "replay", self._replay)
        self._spy(monkeypatch, get_device(), "copy_in", self._copy_in)
        self._spy(monkeypatch, get_device(), "copy_out", self._copy_out)
        self._spy(monkeypatch, get_device(), "synchronize", self._blocking)

    def __torch_function__(self, func, types, args=(), kwargs=None):
        name, result = getattr(func, "__name__", ""), func(*args, **(kwargs or {}))
        if not self._paused and name in READS:
            self._step.reads.append(name)
        if not self._paused and name in UPLOADS and isinstance(result, Tensor):
            self._step.copies.append(result.numel())
        return result

    @staticmethod
    def _spy(monkeypatch, owner, name, spy):
        real = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *args: spy(real, *args))

    @contextmanager
    def _pause(self, paused=True):
        before, self._paused = self._paused, paused
        yield
        self._paused = before

    def _execute(self, real, schedule):
        self._step = Step()
        with self, self._pause(False):
            return real(schedule)

    def _sample(self, real, grammar):
        self._step.launched_ahead = bool(self.steps) and self.steps[-1].accepted is None
        with self, self._pause(False):
            return real(grammar)

    def _replay(self, real, key):
        self._step.replays += 1
        with self._pause():
            return real(key)

    def _copy_in(self, real, target, source):
        self._step.copies.append(source.size)
        with self._pause():
            real(target, source)

    def _blocking(self, real):
        if not self._paused:
            self._step.reads.append("wait")
        return real()

    def _copy_out(self, real, tensors):
        step = self._step
        self.steps.append(step)
        with self._pause():
            wait = real(tensors)

        def read():
            arrays = self._blocking(wait)
            step.accepted = arrays[0][-2:].tolist()  # of a batch of two
            return arrays

        return read
