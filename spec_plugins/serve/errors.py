"""A refusal or a failure, as a client hears of it."""

from typing import Any

_MAX_MESSAGE = 500  # characters of an error, which may quote the request
CONTEXT_EXCEEDED = "context_length_exceeded"


class ApiError(Exception):
    def __init__(self, message: str, param: str | None = None, status: int = 400, code: str | None = None) -> None:
        super().__init__(message[:_MAX_MESSAGE])
        self.param = param and param[:_MAX_MESSAGE]
        self.status = status
        self.code = code

    def body(self) -> dict[str, Any]:
        """Return it in OpenAI's shape."""
        if self.status >= 500:
            kind = "server_error"
        elif self.status == 429:
            kind = "rate_limit_error"
        else:
            kind = "invalid_request_error"
        return {"error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}}
