"""Errors whose message is meant for the user."""


class RankwatchError(Exception):
    """Bad input or an unusable environment. The message says what happened, where, and what to do next."""


class FormatError(RankwatchError):
    """A message or file is malformed, too large, or from a newer release."""


class NewerFormatError(FormatError):
    """A message or file comes from a newer release. Do not try to interpret it, and do not overwrite it."""
