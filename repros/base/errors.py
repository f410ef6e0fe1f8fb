"""The two ways a command ends without a verdict. Each message names the cause and the next step."""


class ReprosError(Exception):
    exit_code: int


class WrongCall(ReprosError):
    """The arguments, or a file they name, cannot be used."""

    exit_code = 2


class NoAnswer(ReprosError):
    """The call was fine, but this machine or the index could not answer it."""

    exit_code = 3
