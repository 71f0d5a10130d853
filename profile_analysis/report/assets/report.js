// The tabs of `rankwatch analyze --html`. A view is built when it is first opened.

const VIEWS = {
  findings: [true, () => ({ draw() {} })],
  timeline: [data.ranks.length, timelineView],
  kernels: [data.ranks.length, kernelsView],
  steps: [data.ranks.some((rank) => rank.steps.length), stepsView],
  memory: [data.pools.length || data.bursts.length, memoryView],
  cpu: [data.flames.length, cpuView],
};
const built = {};

function showView() {
  const name = Object.hasOwn(VIEWS, location.hash.slice(1)) ? location.hash.slice(1) : "findings";
  const [hasData, build] = VIEWS[name];
  for (const link of document.querySelectorAll("nav a")) link.ariaCurrent = link.hash === `#${name}` ? "page" : null;
  for (const section of document.querySelectorAll("section")) section.hidden = section.dataset.view !== name;
  hideTooltip();
  if (hasData) (built[name] ??= build()).draw();
  else for (const part of document.querySelector(`section[data-view="${name}"]`).children) part.hidden = !part.matches(".empty");
  document.body.dataset.shown = name;
}

for (const link of document.querySelectorAll("a[data-gap]")) {
  link.onclick = () => {
    location.hash = link.hash;
    showView();
    built.timeline.showGap(data.ranks[link.dataset.rank], link.dataset.gap);
    scrollTo(0, 0);
  };
}
addEventListener("hashchange", showView);
onThemeOrResize(showView);
showView();
