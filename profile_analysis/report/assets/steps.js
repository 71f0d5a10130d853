// The Steps tab: the time of each step, the loss, the gradient norm, and the outliers.

function stepsView() {
  // With more steps than this, bars side by side are too thin to tell apart, so they are overlaid.
  const MAX_GROUPED_STEPS = 60;

  function draw() {
    const { steps, step_source: source } = data.ranks[$("step-rank").value];
    const x = steps.map((step) => step.step), [unit, scale] = timeUnit(steps[0].duration_us);
    const xaxis = { title: { text: "Step" }, ...(steps.length <= 20 && { dtick: 1 }), tickformat: "d" };
    const bars = (name, key, shade) => ({
      type: "bar", name, x, y: steps.map((step) => step[key] / scale), marker: { color: shade }, hovertemplate: `%{y:.4~r} ${unit}`,
    });
    const outliers = steps.filter((step) => step.outlier);
    const marks = (rows, y) => ({
      type: "scatter", mode: "markers", name: "Outlier", x: rows.map((step) => step.step), y: rows.map(y),
      marker: { color: themeColour("bad"), symbol: "diamond", size: 9 }, hoverinfo: "skip",
    });
    plot($("step-bars"), [
      bars("Duration", "duration_us", themeColour("idle")),
      bars("Compute", "compute_us", themeColour("compute")),
      ...(steps.some((step) => step.comm_us) ? [bars("Communication", "comm_us", themeColour("comm"))] : []),
      marks(outliers, (step) => (step.duration_us / scale) * 1.05),
    ], {
      height: 340, xaxis, yaxis: { ticksuffix: ` ${unit}` }, hovermode: "x unified",
      barmode: steps.length > MAX_GROUPED_STEPS ? "overlay" : "group", bargap: steps.length < 4 ? 0.7 : 0.25,
    });
    $("step-note").textContent = `${source === "markers" ? "Split at the profiler's markers." : `The trace has no markers, so steps follow the ${source}.`} Compute and communication can overlap.`;

    const scalars = [["loss", "Loss"], ["grad_norm", "Gradient norm"]].filter(([key]) => steps.some((step) => step[key] !== null));
    plotCards($("step-scalars"), scalars.map(([key, title]) => ({
      title,
      traces: [
        { type: "scatter", x, y: steps.map((step) => step[key]), line: { color: themeColour("compute") }, hovertemplate: "step %{x}: %{y:.5~g}<extra></extra>" },
        marks(outliers.filter((step) => step.reasons.includes(`${key}_spike`)), (step) => step[key]),
      ],
      layout: { height: 220, xaxis, showlegend: false },
    })));

    const against = (differences) => h("div", differences.map((one) =>
      h("div", `${one.name} (${one.where}): ${duration(one.time_us)}, typically ${duration(one.typical_us)}`)));
    $("step-outliers").replaceChildren(outliers.length ? table([
      { title: "Step", kind: "number", value: (step) => step.step },
      { title: "Duration", kind: "number", value: (step) => step.duration_us, show: duration },
      { title: "Why", value: (step) => step.reasons.join(", ").replaceAll("_", " ") },
      { title: "Against a typical step", kind: "code", value: (step) => step.differences.length || null, show: (_, step) => against(step.differences) },
    ], outliers) : h("p.hint", "No step stands out."));
  }
  fillSelect($("step-rank"), data.ranks.flatMap((rank, index) => (rank.steps.length ? [[index, rank.label]] : [])), draw);
  return { draw };
}
