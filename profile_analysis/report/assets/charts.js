// Plotly in the page's colours.

// Plotly reads tags and entities in labels, and `%{…}` in hover templates only.
const escapeForPlotly = (label) => label.replaceAll("&", "&amp;").replaceAll("<", "&lt;").replaceAll(">", "&gt;");

function plot(target, traces, { xaxis, yaxis, ...layout }) {
  if (!window.Plotly) document.head.append(h("script", $("plotly").textContent));
  const axis = { gridcolor: themeColour("rule"), zeroline: false, automargin: true, ticklabelstandoff: 6 };
  Plotly.react(target, traces, {
    height: 280,
    width: target.clientWidth,
    margin: { l: 10, r: 10, t: 10, b: 10 },
    paper_bgcolor: "transparent",
    plot_bgcolor: "transparent",
    font: { family: fontFamily(), size: 12, color: themeColour("dim") },
    hoverlabel: { bgcolor: themeColour("card"), bordercolor: themeColour("rule"), font: { color: themeColour("text") } },
    legend: { orientation: "h", x: 1, xanchor: "right", y: 1.02, yanchor: "bottom" },
    xaxis: { ...axis, showgrid: false, ...xaxis },
    yaxis: { ...axis, ...yaxis },
    ...layout,
  }, { displayModeBar: false });
}

// Fills a grid with one card for each chart. The cards come first, since they set each other's width.
function plotCards(grid, charts) {
  for (const old of grid.querySelectorAll(".js-plotly-plot")) Plotly.purge(old);
  const targets = charts.map(() => h("div"));
  grid.replaceChildren(...charts.map(({ title }, index) => h("div.card", h("h2", title), targets[index])));
  charts.forEach(({ traces, layout }, index) => plot(targets[index], traces, layout));
}
