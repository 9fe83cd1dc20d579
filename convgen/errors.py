"""The errors that convgen raises on purpose. Anything else is a bug in convgen."""


class Error(Exception):
    """The base of every convgen error."""


class SpecError(Error):
    """A spec, a model, its weights or an argument is wrong, and the user can mend it."""


class CompileError(Error):
    """NVRTC is missing, or it refused the source."""


class DeviceError(Error):
    """The GPU or its driver is missing, or a driver call failed."""


class KernelFault(Error):
    """A kernel broke a rule while it ran: a bad address, a race, a deadlock."""
