"""Guesses from a span's name what its stage does."""

import functools
import re
from enum import StrEnum


class Role(StrEnum):
    """What a stage does. If spans of one name have different roles, the role listed later wins."""

    OTHER = "other"
    PREPARE = "prepare"
    DECODE = "decode"
    SERIALIZE = "serialize"
    QUEUE = "queue"
    MODEL = "model"
    # The span around a whole request. Its own time is what no stage covers.
    REQUEST = "request"


ROLES = {role.value: role for role in Role}
PRECEDENCE = {role: place for place, role in enumerate(Role)}

_PAYLOAD = "(image|img|jpe?g|png|video|audio|json|base64|body|request|input|payload)"
# The first match wins: `model_queue` is a queue, and `prepare_model_input` is preparation.
_PATTERNS = {
    # OpenTelemetry's ASGI middleware names these after their route, as in `POST /predict http send`.
    Role.OTHER: r"\b(http|websocket) (send|receive)$",
    Role.QUEUE: r"queu|\bwait|\bpending|\bschedul|\bbatching\b",
    Role.DECODE: rf"deseriali[sz]|unmarshal|\bpars(e|ing)\b|decod\w* {_PAYLOAD}|{_PAYLOAD} decod|imdecode",
    Role.SERIALIZE: r"seriali[sz]|marshal|\bdumps\b|encod\w* (json|response|output)|(json|response) encod",
    Role.PREPARE: r"(pre|post) ?proc|tokeni[sz]|resiz|normali[sz]|\bprepar|featuri[sz]|\bcollat|\bvalidat",
    Role.MODEL: r"forward|infer|predict|generat|prefill|\bdecod|\b(model|compute|llm|engine|gpu)\b|\bembed"
    r"|\bencoder\b|denois|diffus|\bunet\b|\bsampl",
}
_BETWEEN_WORDS = re.compile(r"[\W_]+|(?<=[a-z])(?=[A-Z])")


@functools.lru_cache(4096)
def role_of(name: str) -> Role:
    """Guess the role. A bare `decode` counts as the model's, until its place in a trace shows otherwise."""
    words = _BETWEEN_WORDS.sub(" ", name).lower()
    return next((role for role, pattern in _PATTERNS.items() if re.search(pattern, words)), Role.OTHER)
