// The Kernels tab: a heat map and a table of kernels or operators.

function kernelsView() {
  const rank = () => data.ranks[$("kernel-rank").value];
  const calls = { title: "Calls", kind: "number", value: (row) => row.count, show: count };
  const time = (title, value) => ({ title, kind: "number", value, show: duration });

  function drawTable() {
    const kind = $("kernel-kind").value, all = rank()[kind], wanted = $("kernel-filter").value.toLowerCase();
    const cost = (row) => row.total_us ?? (rank().kernels.length ? row.gpu_us : row.self_us);
    const most = Math.max(...all.map(cost));
    const bar = { title: "", value: cost, show: (us) => meter(us / most) };
    const columns = kind === "kernels" ? [
      { title: "Kernel", kind: "code clipped", value: (row) => row.short, show: (short, row) => h("span", { title: row.name }, short) },
      { title: "Operator", kind: "code clipped narrow", value: (row) => row.operator, show: (name) => h("span", { title: name }, name) },
      time("Total", cost), bar, calls, time("Mean", (row) => row.total_us / row.count),
      { title: "Occupancy", kind: "number", value: (row) => row.occupancy_ratio, show: percent },
      { title: "Of peak", kind: "number", value: (row) => row.efficiency_ratio, show: percent },
      { title: "Bound by", value: (row) => row.bound, show: (bound, row) => h("span", { class: "badge", title: `Judged by its ${row.bound_basis}` }, bound) },
    ] : [
      { title: "Operator", kind: "code", value: (row) => row.name },
      ...(rank().kernels.length ? [time("On the GPU", cost)] : []),
      time("Own time on the host", (row) => row.self_us), bar, calls,
    ];
    $("kernel-table").replaceChildren(table(columns, all.filter((row) => `${row.name} ${row.operator ?? ""}`.toLowerCase().includes(wanted))));
  }

  function draw() {
    const { heat, kernels } = rank(), [unit, scale] = timeUnit(heat.time.at(-1) / 3);
    const names = heat.names.map(escapeForPlotly), room = $("heat").clientWidth / 20;
    $("heat-title").textContent = `When the costliest ${kernels.length ? "kernels" : "operators"} run`;
    plot($("heat"), [{
      type: "heatmap",
      x: heat.time.map((us) => us / scale),
      z: heat.filled,
      text: names.map((name) => heat.time.map(() => name)),
      zmin: 0,
      ygap: 2,
      colorscale: [[0, themeColour("wash")], [0.35, themeColour("compute")], [1, themeColour("comm")]],
      colorbar: { thickness: 10, outlinewidth: 0, tickformat: ".0%" },
      hovertemplate: `%{text}<br>%{z:.0%} of the time at %{x:.4~r} ${unit}<extra></extra>`,
    }], {
      height: 60 + 20 * Math.max(names.length, 3),
      xaxis: { ticksuffix: ` ${unit}` },
      yaxis: {
        autorange: "reversed",
        showgrid: false,
        tickvals: [...names.keys()],
        ticktext: heat.names.map((name) => escapeForPlotly(name.length > room ? `${name.slice(0, room)}…` : name)),
      },
    });
  }

  function open() {
    fillSelect($("kernel-kind"), [...(rank().kernels.length ? [["kernels", "Kernels"]] : []), ["operators", "Operators"]], drawTable);
    drawTable();
  }
  fillSelect($("kernel-rank"), data.ranks.map((one, index) => [index, one.label]), () => {
    open();
    draw();
  });
  $("kernel-filter").oninput = drawTable;
  open();
  return { draw };
}
