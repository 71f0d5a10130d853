"""The parts of a board, on Grafana's Foundation SDK."""

import json
import string
from collections.abc import Sequence
from typing import Any, NamedTuple

from grafana_foundation_sdk.builders import common, dashboard, prometheus, stat, table, timeseries
from grafana_foundation_sdk.cog.encoder import JSONEncoder
from grafana_foundation_sdk.models import common as common_models
from grafana_foundation_sdk.models import dashboard as models
from grafana_foundation_sdk.models.prometheus import PromQueryFormat

from deploy.monitoring import CONSOLE_URL

_PROMETHEUS = common_models.DataSourceRef(type_val="prometheus", uid="${prometheus}")
_INFLUX = common_models.DataSourceRef(type_val="influxdb", uid="${influxdb}")
_TAG = "rankwatch"
CONSOLE = "${console:raw}"


class Prom(NamedTuple):
    """A PromQL query."""

    expression: str
    legend: str = ""


class Influx(NamedTuple):
    """An InfluxQL query. The SDK has no builder for one."""

    query: str
    alias: str = ""


class _InfluxTarget(NamedTuple):
    target: dict[str, Any]

    def build(self) -> dict[str, Any]:
        return self.target


def _filled(panel: Any, title: str, about: str, queries: Sequence[Prom | Influx], form: str) -> Any:
    source = _INFLUX if isinstance(queries[0], Influx) else _PROMETHEUS
    for ref_id, query in zip(string.ascii_uppercase, queries, strict=False):
        target: Any
        if isinstance(query, Influx):
            fields = {"refId": ref_id, "datasource": source, "query": query.query, "alias": query.alias}
            result_format = "table" if form == "table" else "time_series"
            target = _InfluxTarget(fields | {"rawQuery": True, "resultFormat": result_format})
        else:
            target = prometheus.Dataquery().ref_id(ref_id).datasource(source).expr(query.expression)
            target = (
                target.range().legend_format(query.legend or title) if form == "range" else target.instant()
            )
            if form == "table":
                target.format(PromQueryFormat.TABLE)
        panel.with_target(target)
    return panel.title(title).description(about).datasource(source)


def number(title: str, expression: str, unit: str = "short", *, bad_from: float | None = None) -> Any:
    """Return a panel with one present value, which turns red at `bad_from`."""
    steps = [models.Threshold(value=None, color="text")]
    steps += [] if bad_from is None else [models.Threshold(value=bad_from, color="red")]
    thresholds = dashboard.ThresholdsConfig().mode(models.ThresholdsMode.ABSOLUTE).steps(steps)
    panel = stat.Panel().unit(unit).thresholds(thresholds).span(4).height(4)
    panel.reduce_options(common.ReduceDataOptions().calcs(["lastNotNull"]))
    return _filled(panel, title, "", [Prom(expression)], "instant")


def chart(
    title: str, unit: str, *queries: Prom | Influx, about: str = "", stacked: bool = False, span: int = 12
) -> Any:
    """Return a panel of lines over time."""
    legend = common.VizLegendOptions().show_legend(True).placement(common_models.LegendPlacement.BOTTOM)
    panel = timeseries.Panel().unit(unit).legend(legend).span(span).height(8)
    if isinstance(queries[0], Influx):
        # Points are stored every 10 s, and a finer interval would break the lines into dots.
        panel.interval("10s")
    if stacked:
        panel.stacking(common.StackingConfig().mode(common_models.StackingMode.NORMAL)).fill_opacity(40)
    return _filled(panel, title, about, queries, "range")


def listing(
    title: str,
    query: Prom | Influx,
    links: dict[str, str],
    *,
    value: str = "",
    unit: str = "short",
    span: int = 12,
) -> Any:
    """Return a table. `links` has a URL for some columns, and `value` names PromQL's value to show it."""
    panel = table.Panel().span(span).height(8)
    if isinstance(query, Prom):
        options = {"excludeByName": {"Time": True, "Value": not value}, "renameByName": {"Value": value}}
        panel.with_transformation(models.DataTransformerConfig(id_val="organize", options=options))
        if value:
            panel.override_by_name(value, [models.DynamicConfigValue(id_val="unit", value=unit)])
    for column, url in links.items():
        link = {"title": f"Open this {column}", "url": url, "targetBlank": url.startswith(CONSOLE)}
        panel.override_by_name(column, [models.DynamicConfigValue(id_val="links", value=[link])])
    return _filled(panel, title, "", [query], "table")


def choice(name: str, label: str, series: str) -> dashboard.QueryVariable:
    """Return a variable whose values are those of the label of that name."""
    return (
        dashboard.QueryVariable(name)
        .label(label)
        .datasource(_PROMETHEUS)
        .query(f"label_values({series}, {name})")
        .refresh(models.VariableRefresh.ON_TIME_RANGE_CHANGED)
        .sort(models.VariableSort.ALPHABETICAL_ASC)
    )


def board(
    name: str,
    title: str,
    panels: Sequence[Any],
    *,
    page: str,
    anomalies: str = "",
    variables: Sequence[dashboard.QueryVariable] = (),
) -> dict[str, Any]:
    """Return a board's JSON. `page` is its page in the console, and `anomalies` selects those it marks."""
    marks = (
        dashboard.AnnotationQuery()
        .name("Anomalies")
        .datasource(_PROMETHEUS)
        .enable(True)
        .icon_color("red")
        .expr(f"max by (id, kind, cause, severity, workload) (rankwatch_anomaly_open{{{anomalies}}})")
        .title_format("{{kind}} in {{workload}}")
        .text_format("Cause: {{cause}}. Id: {{id}}.")
        .tag_keys("kind,severity")
    )
    link = models.DashboardLinkType
    builder = (
        dashboard.Dashboard(f"rankwatch / {title}")
        .uid(f"rankwatch-{name}")
        .tags([_TAG])
        .time("now-1h", "now")
        .refresh("30s")
        .tooltip(models.DashboardCursorSync.CROSSHAIR)
        .annotation(marks)
        .link(dashboard.DashboardLink("Console").type(link.LINK).url(CONSOLE + page).target_blank(True))
        .link(dashboard.DashboardLink("Boards").type(link.DASHBOARDS).tags([_TAG]).keep_time(True))
        .with_variable(dashboard.DatasourceVariable("prometheus").label("Prometheus").type("prometheus"))
        .with_variable(dashboard.DatasourceVariable("influxdb").label("InfluxDB").type("influxdb"))
        .with_variable(dashboard.ConstantVariable("console").value(CONSOLE_URL))
    )
    for variable in variables:
        builder.with_variable(variable)
    for panel_id, panel in enumerate(panels, 1):
        builder.with_panel(panel.id(panel_id))
    built = dict(json.loads(JSONEncoder().encode(builder.build())))
    for control in (*built["links"], *built["annotations"]["list"]):
        # The SDK allows only one placement, which would hide the controls in a menu.
        del control["placement"]
    return built
