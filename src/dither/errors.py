"""What dither raises and warns."""

__all__ = ["DitherError", "DitherWarning", "DivergenceError", "FileError", "InputError", "StateError"]


class DitherError(Exception):
    """The base of every error that dither raises."""


class InputError(DitherError, ValueError):
    """An argument or the data cannot be used."""


class StateError(DitherError, RuntimeError):
    """The call is valid, but not at this point: a posterior before the first draw, say."""


class FileError(DitherError, ValueError):
    """A file is damaged, too new, or belongs to another model or run."""


class DivergenceError(DitherError, FloatingPointError, RuntimeError):
    """A step was refused because a gradient or a weight is not finite, or about to overflow."""

    def __init__(self, message: str, step: int = 0, tensor: str = "") -> None:
        super().__init__(message)
        self.step = step
        self.tensor = tensor


class DitherWarning(UserWarning):
    """The run goes on, but its posterior may be wrong."""
