"""List what has been found, or follow it."""

import json
from typing import Annotated

from rankwatch.anomalies import to_dict
from rankwatch_cli.options.api import ApiOptions, connect
from rankwatch_cli.options.groups import option
from rankwatch_cli.options.shared import Json
from rankwatch_cli.output.terminal import new_console, print_anomalies, print_anomaly, print_json


def command(
    *,
    follow: Annotated[
        bool,
        option("Print the open ones, then each change. With --json, one record a line.", name="--follow"),
    ] = False,
    job: Annotated[str | None, option("Only this job's, by name or id.", "NAME")] = None,
    as_json: Json = False,
    api_options: ApiOptions,
) -> None:
    """List the anomalies, open ones first."""
    console = new_console()
    with connect(api_options) as api:
        if follow:
            for anomaly in api.follow_anomalies(job=job):
                if as_json:
                    print(json.dumps(to_dict(anomaly)), flush=True)
                else:
                    print_anomaly(console, anomaly)
        elif as_json:
            print_json({"anomalies": list(api.pages("anomalies", job=job))})
        else:
            print_anomalies(console, api.anomalies(job=job))
