// Plotly charts in the theme's colours.

// Plotly interprets HTML tags and entities in labels. `%{…}` needs no escape: it is special only in hover templates.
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

// Fills a grid with one card for each chart. All cards are added before any is plotted, since their number sets their
// width.
function plotCards(grid, charts) {
  for (const old of grid.querySelectorAll(".js-plotly-plot")) Plotly.purge(old);
  const targets = charts.map(() => h("div"));
  grid.replaceChildren(...charts.map(({ title }, index) => h("div.card", h("h2", title), targets[index])));
  charts.forEach(({ traces, layout }, index) => plot(targets[index], traces, layout));
}
