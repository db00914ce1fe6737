"""Errors in OpenAI's shape."""

from typing import Any

from starlette.responses import JSONResponse

from localspec.errors import ContextError, GrammarError, OptionError, TemplateError

_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}


class Refusal(Exception):
    def __init__(
        self, status: int, message: str, param: str | None = None, code: str | None = None
    ) -> None:
        super().__init__(message)
        self.status, self.param, self.code = status, param, code

    @classmethod
    def of(cls, error: Exception) -> "Refusal":
        if isinstance(error, ContextError):
            return cls(400, str(error), "messages", "context_length_exceeded")
        if isinstance(error, GrammarError):
            return cls(400, str(error), "response_format")
        return cls(400 if isinstance(error, OptionError | TemplateError) else 500, str(error))

    def body(self) -> dict[str, Any]:
        kind = "server_error" if self.status >= 500 else "invalid_request_error"
        message, param = (
            text and text.encode(errors="replace").decode() for text in (str(self), self.param)
        )
        kind = _TYPES.get(self.status, kind)
        return {"error": {"message": message, "type": kind, "param": param, "code": self.code}}

    def response(self) -> JSONResponse:
        headers = {"Retry-After": "1"} if self.status == 429 else None
        return JSONResponse(self.body(), self.status, headers)
