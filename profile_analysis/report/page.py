"""Renders a report as one HTML file that needs no network."""

import importlib.util
from pathlib import Path
from typing import Any

import jinja2
import msgspec
import numpy as np
from markupsafe import Markup

from profile_analysis.analysis import Analysis
from profile_analysis.cross_rank.stack_groups import conclusion, in_reading_order
from profile_analysis.diff import request_changes
from profile_analysis.diff.comparison import FIGURES, VERDICTS
from profile_analysis.export.document import Document
from profile_analysis.export.outputs import replacing
from profile_analysis.model.frames import StackFrame, is_user_code, user_line
from profile_analysis.per_rank.idle import DESCRIPTIONS
from profile_analysis.per_rank.rank import RankProfile
from profile_analysis.report.views import MAX_RANKS, page_data, shown_profiles
from profile_analysis.support.kernel_names import short_name
from rankwatch._internal import assets as shared_assets
from rankwatch._internal import formatting

_FOLDER = Path(__file__).parent


def write_report(analysis: Analysis, path: Path) -> None:
    values = {
        "analysis": analysis,
        "files": analysis.files,
        "services": [service.document() for service in analysis.services[:MAX_RANKS]],
        "profiles": shown_profiles(analysis),
        "groups": in_reading_order(analysis.stack_groups)[:MAX_RANKS],
        "conclusion": conclusion(analysis.stack_groups),
    }
    _write(path, "report.html", page_data(analysis), shares=_shares, causes=DESCRIPTIONS, **values)


def write_comparison(document: Document, path: Path) -> None:
    figures = {key: FIGURES[key] for key in FIGURES if any(p[key] is not None for p in document["profiles"])}
    verdicts = {"verdicts": VERDICTS, "request_verdicts": request_changes.VERDICTS}
    _write(path, "comparison.html", document, document=document, figures=figures, **verdicts)


def _shares(profile: RankProfile) -> dict[str, float]:
    """Split the profiled time into compute, communication, copies and idle, counting each moment once."""
    activity, left, parts = profile.activity, profile.window, {}
    for name, times in (("compute", activity.compute), ("comm", activity.comm), ("copy", activity.gpu_busy)):
        parts[name], left = (left & times).total, left - times
    return parts | {"idle": left.total}


def _evidence(key: str, value: Any) -> tuple[str, str]:
    """Return the label and text of a piece of evidence. The key's suffix gives the unit."""
    for suffix, show in (
        ("_us", formatting.duration_us),
        ("_s", lambda seconds: formatting.duration_us(seconds * 1e6)),
        ("_bytes", formatting.precise_size),
        ("_ratio", formatting.percent),
        ("_pct", "{:.0f}%".format),
    ):
        if key.endswith(suffix) and isinstance(value, int | float) and not key.endswith("_per_s"):
            return key.removesuffix(suffix).replace("_", " "), show(value)
    if key.startswith("bytes_"):
        return key.removeprefix("bytes_").replace("_", " "), formatting.precise_size(value)
    if isinstance(value, bool):
        value = "yes" if value else "no"
    elif isinstance(value, int | float):
        value = f"{value:,}" if isinstance(value, int) else f"{value:.3g}"
    return key.replace("_", " "), ", ".join(map(str, value)) if isinstance(value, list) else str(value)


def _asset(name: str) -> Markup:
    """Read a script or style sheet. A name that starts with `shared/` is one that the console uses too."""
    folder = Path(shared_assets.__file__).parent if name.startswith("shared/") else _FOLDER / "assets"
    return Markup((folder / name.removeprefix("shared/")).read_text(encoding="utf-8"))


def _plotly() -> Markup:
    """Read Plotly's script from its package, without importing the package, which takes a second."""
    spec = importlib.util.find_spec("plotly")
    if spec is None or spec.origin is None:
        raise ModuleNotFoundError("plotly is not installed", name="plotly")
    return Markup((Path(spec.origin).parent / "package_data/plotly.min.js").read_text(encoding="utf-8"))


def _write(path: Path, template: str, data: Document, **values: object) -> None:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(_FOLDER / "templates"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {
        "duration": formatting.duration_us,
        "size": formatting.precise_size,
        "percent": formatting.percent,
        "short": short_name,
        "frames": lambda stack: tuple(StackFrame(**frame) for frame in stack),
        "user_line": user_line,
        "median": np.median,
    }
    environment.tests["own"] = is_user_code
    # Escape `<`, so that no text from a profile can end the script element or open an HTML comment.
    embedded = Markup(msgspec.json.encode(data).decode().replace("<", "\\u003c"))
    page = environment.get_template(template).generate(
        data=embedded, asset=_asset, plotly=_plotly, evidence=_evidence, counted=formatting.counted, **values
    )
    with replacing(path) as file:
        file.writelines(part.encode(errors="replace") for part in page)
