"""The subprocess that analyses captures. A huge or hostile file can crash it, but not the console."""

import json
import os
import pickle
import resource
import sys
from pathlib import Path

from rankwatch.errors import RankwatchError

# Enough for traces of some gigabytes, which are read as a stream.
MAX_MEMORY_BYTES = 4 << 30
TIMEOUT_S = 300
ADVICE = "Download the capture, and run `rankwatch analyze` on it."


def write_analysis(folder: Path, document: Path, page: Path) -> None:
    from profile_analysis.analysis import analyze
    from profile_analysis.export.document import analysis_document
    from profile_analysis.report.page import write_report

    analysis = analyze([folder])
    write_report(analysis, page)
    _write_json(analysis_document(analysis), document)


def write_comparison(base: Path, new: Path, document: Path, page: Path) -> None:
    from profile_analysis.diff.comparison import compare
    from profile_analysis.report import page as pages

    comparison = compare([base, new])
    pages.write_comparison(comparison, page)
    _write_json(comparison, document)


def _write_json(document: object, path: Path) -> None:
    from profile_analysis.export.outputs import replacing

    with replacing(path) as file:
        file.write(json.dumps(document, allow_nan=False).encode())


def _serve() -> None:
    """The call is a pickle from the console. The answer is JSON, since this process reads untrusted files."""
    # The limit on CPU time ends a worker whose console was killed.
    for kind, limit in ((resource.RLIMIT_DATA, MAX_MEMORY_BYTES), (resource.RLIMIT_CPU, TIMEOUT_S)):
        hard = resource.getrlimit(kind)[1]
        resource.setrlimit(kind, (limit if hard == resource.RLIM_INFINITY else min(limit, hard), hard))
    os.nice(5)
    function, arguments = pickle.load(sys.stdin.buffer)
    answers, sys.stdout = sys.stdout, sys.stderr
    try:
        answer = {"result": function(*arguments)}
    except RankwatchError as error:
        answer = {"error": str(error)}
    except MemoryError:
        message = f"The analysis needs more than the console's {MAX_MEMORY_BYTES >> 30} GiB."
        answer = {"error": f"{message} {ADVICE}"}
    json.dump(answer, answers)


if __name__ == "__main__":
    _serve()
