"""The error that a client is answered with. Each protocol gives it a shape of its own."""

import logging

from localspec.errors import ContextError, GrammarError, OptionError, TemplateError
from localspec_registry.errors import LocalspecError, ModelNotFoundError

OVERFLOW = "context_length_exceeded"
# nginx's status for a client that has hung up. Only the log ever shows it.
GONE = 499


class APIError(Exception):
    """An HTTP error. For a prompt that is too long, it has its `tokens` and the `context`."""

    tokens = context = 0

    def __init__(
        self, status: int, message: str, param: str | None = None, code: str | None = None
    ) -> None:
        super().__init__(_encodable(message))
        self.status, self.param, self.code = status, param and _encodable(param), code

    @classmethod
    def of(cls, error: BaseException) -> "APIError":
        """Converts any error, and strips it of frames, whose cycles would keep the request."""
        if not isinstance(error, APIError | LocalspecError):
            logging.getLogger(__name__).error("A request failed.", exc_info=error)
        error.__traceback__ = error.__context__ = error.__cause__ = None
        if isinstance(error, APIError):
            return error
        if not isinstance(error, LocalspecError):
            return cls(500, f"localspec failed with {type(error).__name__}. See the server's log.")
        if isinstance(error, ContextError):
            overflow = cls(400, str(error), "messages", OVERFLOW)
            overflow.tokens, overflow.context = error.tokens, error.context
            return overflow
        if isinstance(error, ModelNotFoundError):
            return cls(404, str(error), "model", "model_not_found")
        if isinstance(error, GrammarError):
            param = "response_format" if error.option == "json_schema" else error.option
            return cls(400, str(error), param)
        return cls(400 if isinstance(error, OptionError | TemplateError) else 500, str(error))


def _encodable(text: str) -> str:
    """A message may quote the request, and so half of a surrogate pair."""
    return text.encode(errors="replace").decode()
