"""The one exception that callers are meant to handle."""


class UserError(ValueError):
    """Bad input or settings. The message is one line that names the cause and the way out."""


class BadEvents(UserError):
    """A log whose users and items were found, but whose rows can't be taken. No other layout would help."""


class NoEvents(BadEvents):
    """A log that is well-formed and empty."""


class LostRank(UserError, RuntimeError):
    """Another rank has ended, or didn't answer in time."""


def first_line(error: BaseException) -> str:
    """A library's message, cut to fit inside one of ours."""
    text = getattr(error, "strerror", None) or str(error).strip() or type(error).__name__
    return text.splitlines()[0][:200].rstrip(".")
