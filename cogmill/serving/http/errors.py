"""The errors that only a server raises, and the HTTP status of every error. A dialect gives each its body."""

from cogmill.errors import BusyError, CogmillError, EngineError, InputError


class UnauthorizedError(InputError):
    pass


class ForbiddenError(InputError):
    pass


class NotFoundError(InputError):
    pass


class UnknownModelError(NotFoundError):
    pass


class WrongMethodError(InputError):
    pass


class TooSlowError(InputError):
    pass


class TooLargeError(InputError):
    pass


class UnavailableError(EngineError):
    pass


_STATUSES: dict[type[CogmillError], int] = {  # the first that matches counts
    UnauthorizedError: 401,
    ForbiddenError: 403,
    NotFoundError: 404,
    WrongMethodError: 405,
    TooSlowError: 408,
    TooLargeError: 413,
    InputError: 400,
    BusyError: 429,
    UnavailableError: 503,
}


def status_of(error: CogmillError) -> int:
    return next((status for kind, status in _STATUSES.items() if isinstance(error, kind)), 500)
