"""Errors as OpenAI reports them: a status and a body."""

from cogmill.errors import BusyError, ContextLengthError, EngineError, InputError
from cogmill.serving.dialects.openai import wire


class UnauthorizedError(InputError):
    pass


class ForbiddenError(InputError):
    pass


class UnknownModelError(InputError):
    pass


class TooSlowError(InputError):
    pass


class TooLargeError(InputError):
    pass


class UnavailableError(EngineError):
    pass


_STATUSES: dict[type[Exception], tuple[int, str | None]] = {
    ContextLengthError: (400, "context_length_exceeded"),
    UnauthorizedError: (401, "invalid_api_key"),
    ForbiddenError: (403, None),
    UnknownModelError: (404, "model_not_found"),
    TooSlowError: (408, None),
    TooLargeError: (413, None),
    BusyError: (429, "rate_limit_exceeded"),
    UnavailableError: (503, None),
}


def describe(error: Exception) -> tuple[int, wire.Failure]:
    """The status and body for one of cogmill's errors."""
    status, code = _STATUSES.get(type(error), (400 if isinstance(error, InputError) else 500, None))
    return status, error_body(status, str(error), getattr(error, "param", None), code)


def error_body(status: int, message: str, param: str | None = None, code: str | None = None) -> wire.Failure:
    kind: wire.ErrorKind = (
        "server_error" if status >= 500 else "rate_limit_error" if status == 429 else "invalid_request_error"
    )
    return {"error": {"message": message, "type": kind, "param": param, "code": code}}
