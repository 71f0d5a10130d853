// The charts of `rankwatch diff --html`: one for each figure, comparing the profiles.

function drawSweep() {
  const { profiles } = data;
  const batches = profiles.map((profile) => profile.batch_size);
  const byBatch = profiles.length > 2 && !batches.includes(null) && new Set(batches).size === batches.length;
  const ordered = byBatch ? [...profiles].sort((a, b) => a.batch_size - b.batch_size) : profiles;
  const xaxis = {
    tickvals: ordered.map((_, index) => index),
    ticktext: ordered.map((profile) => (byBatch ? String(profile.batch_size) : escapeForPlotly(profile.label))),
    title: { text: byBatch ? "Batch size" : "" },
  };
  const has = (key) => profiles.every((profile) => profile[key] !== null);
  const chart = (title, unit, scale, ...lines) => has(lines[0][0]) && {
    title,
    traces: lines.map(([key, name, shade]) => ({
      type: byBatch ? "scatter" : "bar",
      name,
      y: ordered.map((profile) => profile[key] / scale),
      marker: { color: themeColour(shade), size: 8 },
      hovertemplate: `%{y:,.4~r} ${unit}<extra></extra>`,
    })),
    layout: { xaxis, yaxis: { title: { text: unit }, rangemode: "tozero" }, bargap: 0.45, height: 240 },
  };
  const rate = has("samples_per_s") ? "samples" : "steps";
  plotCards($("sweep"), [
    chart("Step time", ...timeUnit(profiles[0].step_median_us), ["step_median_us", "Median", "compute"], ["step_p99_us", "p99", "comm"]),
    chart("Throughput", `${rate}/s`, 1, [`${rate}_per_s`, "", "copy"]),
    chart("Request latency", ...timeUnit(profiles[0].request_median_us), ["request_median_us", "Median", "compute"], ["request_p99_us", "p99", "comm"]),
    chart("Requests served", "requests/s", 1, ["requests_per_s", "", "copy"]),
    chart("Peak memory", ...unitOf("_bytes", profiles[0].peak_bytes), ["peak_bytes", "", "input"]),
  ].filter(Boolean));
}

onThemeOrResize(drawSweep);
drawSweep();
