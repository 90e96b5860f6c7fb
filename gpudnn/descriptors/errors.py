"""The exceptions that gpudnn adds to Python's own."""


class Unsupported(Exception):
    """The problem is valid, but the implementation named by `impl=` declines it."""


class DeviceError(RuntimeError):
    """A device is missing, or it failed to build or run a kernel."""


class CannotCompile(DeviceError):
    """The device works, but no kernel for this problem can be built for it."""
