"""The kernels' refusals as the service's errors. Apart from `errors`, which the wire formats import."""

from attnd.errors import ServiceError, invalid, too_large
from attnd_kernels import InvalidRequest, TooLarge


def refused(error: InvalidRequest) -> ServiceError:
    return too_large(str(error)) if isinstance(error, TooLarge) else invalid(str(error))
