"""Errors that a user can mend. The command line prints them without a traceback."""


class InputError(ValueError):
    """A file, a config or an argument cannot be used. The message names the cause."""


class CheckpointError(InputError):
    """A checkpoint cannot be read, or does not fit the model."""


class DownloadError(CheckpointError):
    """A checkpoint could not be fetched."""


class DamagedCheckpointError(CheckpointError):
    """A checkpoint was cut short or corrupted."""


class BackendError(RuntimeError):
    """A backend that was asked for by name cannot do the job."""
