"""The errors about models and their files. Each message says what to do next."""


class LocalspecError(Exception):
    """The base of every error that localspec raises."""


class ModelNotFoundError(LocalspecError):
    """The name is not that of an installed model."""


class ModelFileError(LocalspecError):
    """A file is not a whole GGUF model."""


class DraftMismatchError(LocalspecError):
    """A draft that was asked for by name cannot draft for the target."""


class DownloadError(LocalspecError):
    """A file could not be fetched."""


class UnavailableError(DownloadError):
    """The hub answered, and will not give this file."""


class NotOnHubError(UnavailableError):
    """The hub has no such repo or file, or none that it will admit to."""


class UnreachableError(DownloadError):
    """The hub does not answer at all."""


class ConversionError(LocalspecError):
    """A GGUF file could not be built from safetensors."""


class StorageError(LocalspecError):
    """Stored state is damaged, too new or out of reach."""
