"""Refusals. A message is one sentence that names the field, what came and what would be right."""


class InvalidRequest(ValueError):
    """The tensors and options do not describe an attention."""


class TooLarge(InvalidRequest):
    """The request is past a limit, and can never run."""
