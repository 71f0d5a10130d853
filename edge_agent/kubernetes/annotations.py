"""Parses a pod's `rankwatch.io/` annotations, and finds typing mistakes in them."""

import difflib
import re
from collections.abc import Collection, Iterator, Mapping
from typing import NamedTuple

from rankwatch._internal.captures.model import CaptureType, Mode

_DOMAIN = "rankwatch.io"
ENABLED, MODE, TYPES = KEYS = tuple(f"{_DOMAIN}/profiling-{name}" for name in ("enabled", "mode", "types"))
_MODES = tuple(mode.value for mode in Mode if mode != Mode.OFF)
_TYPES = tuple(each.value for each in CaptureType)

# An annotation may have 256 KiB. All five types, generously spaced, have under a hundred characters.
_MAX_VALUE_LENGTH = 200
_MAX_MISTAKES = 5
# This similarity matches `rankwach.io` and `rank-watch.io`, but not `rancher.io`.
_NEAR_DOMAIN_RATIO = 0.8


class Profiling(NamedTuple):
    """What a pod asks for. The agent's flags apply to whatever the pod does not set."""

    enabled: bool | None = None
    mode: str | None = None
    types: tuple[str, ...] = ()


def read_annotations(
    annotations: Mapping[str, str], labels: Mapping[str, str]
) -> tuple[Profiling, tuple[str, ...]]:
    """Return what the pod asks for, and its mistakes. A mistyped value has the least intrusive meaning."""
    mistakes = [f"{key} is a label and has no effect: make it an annotation" for key in KEYS if key in labels]
    mistakes += _mistyped_keys(annotations)

    def known(key: str, word: str, choices: Collection[str], effect: str) -> bool:
        if word not in choices:
            mistakes.append(f"{key} has {word!a}, {effect}: {_advice(word, choices)}")
        return word in choices

    values = {key: annotations[key][:_MAX_VALUE_LENGTH].strip().lower() for key in KEYS if key in annotations}
    enabled = mode = None
    if (word := values.get(ENABLED)) is not None:
        enabled = known(ENABLED, word, ("true", "false"), "so profiling is off") and word == "true"
    if (word := values.get(MODE)) is not None:
        mode = word if known(MODE, word, _MODES, "so the mode is ondemand") else "ondemand"
    words = dict.fromkeys(filter(None, re.split(r"[\s,]+", values.get(TYPES, ""))))
    types = tuple(word for word in words if known(TYPES, word, _TYPES, "which is left out"))
    return Profiling(enabled, mode, types), tuple(mistakes[:_MAX_MISTAKES])


def _mistyped_keys(annotations: Mapping[str, str]) -> Iterator[str]:
    for key in annotations:
        domain, _, name = key.lower().rpartition("/")
        near = difflib.SequenceMatcher(None, domain, _DOMAIN).ratio() >= _NEAR_DOMAIN_RATIO
        ours = near or domain.startswith("rankwatch") or (not domain and f"{_DOMAIN}/{name}" in KEYS)
        if key not in KEYS and (ours or (name.startswith("rankwatch") and "profil" in name)):
            yield f"{key} is not a rankwatch annotation: {_advice(f'{_DOMAIN}/{name}', KEYS)}"


def _advice(word: str, choices: Collection[str]) -> str:
    close = difflib.get_close_matches(word, choices, n=1, cutoff=0.75)
    return f"did you mean {close[0]}?" if close else f"write one of {', '.join(choices)}"
