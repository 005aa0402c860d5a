"""Exceptions that are reported to the user. Each message names the cause and the remedy."""


class Mpc2cError(Exception):
    """Shown by the command line as one message, with no traceback."""

    exit_status = 2


class InputError(Mpc2cError):
    """An invalid model, file, port or option."""


class MissingToolError(Mpc2cError):
    """A program or optional package that is not installed."""


class CheckError(Mpc2cError):
    """A check ran and did not pass."""

    exit_status = 1
