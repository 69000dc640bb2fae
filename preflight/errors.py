"""The errors that preflight raises on purpose. Each message says where, what, and the next step."""


class PreflightError(Exception):
    """Base class. The command prints the message alone and exits with ``exit_code``."""

    exit_code = 2


class InputError(PreflightError, ValueError):
    """A file, option or argument cannot be used as given."""


class ProfileMismatch(InputError):
    """A profile or plan was measured on something other than what it is used with."""


class NothingFits(PreflightError):
    """No batch of the corpus fits in the budget."""

    exit_code = 1


class UnsafeSettings(PreflightError):
    """Sampler settings can produce a batch that does not fit."""

    exit_code = 1
