"""What the rig reports."""


class SimError(RuntimeError):
    """The caller broke a rule of the device."""


class LimitError(SimError):
    """An operator got arguments outside its documented limits, or outside what the rig models."""


class HostTensorError(SimError):
    """A device operator got a tensor that lives on the host. Only a dry run can tell."""


class OutOfMemoryError(SimError):
    """An allocation does not fit on the card. Only a dry run can tell."""


class CaptureError(SimError):
    """Something that a graph cannot hold happened during capture."""


class UpdateError(SimError):
    """A task update is malformed."""


class MissedUpdateError(SimError):
    """A replay would run a task with stale arguments, or wait for an event for ever."""


class DeadlockError(SimError):
    """A replay waits for an event whose record waits for that replay."""


class RaceError(SimError):
    """An update may overwrite a task that an earlier replay has yet to run."""


def require(condition: object, message: str, error: type[SimError] = LimitError) -> None:
    if not condition:
        raise error(message)
