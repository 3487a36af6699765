"""Maps the kernels' errors to the service's. Not in `errors`, since `wire` may not import the kernels."""

from attnd.errors import ServiceError, invalid, too_large
from attnd_kernels import InvalidRequest, TooLarge


def to_service_error(error: InvalidRequest) -> ServiceError:
    return too_large(str(error)) if isinstance(error, TooLarge) else invalid(str(error))
