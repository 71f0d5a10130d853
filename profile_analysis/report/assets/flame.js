// Flame graphs, with the root at the top. A click on a frame zooms in, and a click on one of its callers zooms out.

const FLAME_ROW = 20, MIN_LABEL_PIXELS = 34;
// Frames below this share of the width are not drawn. They would be under two pixels wide.
const MIN_FLAME_RATIO = 0.0015;

function flameTotals(tree, own) {
  const totals = tree.parent.map((_, node) => own[node] ?? 0);
  for (let node = totals.length - 1; node > 0; node--) totals[tree.parent[node]] += totals[node];
  return totals;
}

function drawFlame(target, tree, own, { gil = null, search = "", show = duration, focus = 0 } = {}) {
  const totals = flameTotals(tree, own), held = gil && flameTotals(tree, gil);
  const children = totals.map(() => []);
  tree.parent.forEach((parent, node) => node && totals[node] && children[parent].push(node));
  const layer = h("div");
  let rows = 0;

  function box(node, depth, left, width) {
    const name = text(tree.name[node]), faded = search && !name.toLowerCase().includes(search.toLowerCase());
    layer.append(h("span", {
      class: `${node ? tree.kind[node] : "idle"}${faded ? " faded" : ""}`,
      style: `top: ${depth * FLAME_ROW}px; left: ${left * 100}%; width: ${width * 100}%`,
      onclick: () => drawFlame(target, tree, own, { gil, search, show, focus: node }),
      onpointermove: (event) => showTooltip(event, [
        name,
        `${show(totals[node])}, ${percent(totals[node] / totals[0])} of all; ${show(own[node] ?? 0)} in itself`,
        held && `${show(held[node])} holding the GIL`,
      ]),
    }, width * target.clientWidth > MIN_LABEL_PIXELS ? name : ""));
    rows = Math.max(rows, depth + 1);
  }

  function descend(node, depth, left) {
    box(node, depth, left, totals[node] / totals[focus]);
    for (const child of children[node].sort((a, b) => totals[b] - totals[a])) {
      const width = totals[child] / totals[focus];
      if (width >= MIN_FLAME_RATIO) descend(child, depth + 1, left);
      left += width;
    }
  }

  const above = [];
  for (let node = tree.parent[focus]; node >= 0; node = tree.parent[node]) above.unshift(node);
  above.forEach((node, depth) => box(node, depth, 0, 1));
  if (totals[focus]) descend(focus, above.length, 0);
  layer.style.height = `${rows * FLAME_ROW}px`;
  layer.onpointerleave = hideTooltip;
  target.replaceChildren(layer);
}

function cpuView() {
  const onlyGil = $("gil-only").firstElementChild, onlyWorking = $("working-only").firstElementChild;
  function draw() {
    const flame = data.flames[$("flame-source").value];
    $("gil-only").hidden = !flame.gil;
    $("working-only").hidden = !flame.working;
    // A stack dump has one sample for each thread, and the reader of dumps gives each sample a weight of 10 ms.
    const show = flame.instant ? (us) => `${Math.round(us / 1e4)} thread(s)` : duration;
    const own = flame.gil && onlyGil.checked ? flame.gil : flame.working && onlyWorking.checked ? flame.working : flame.own;
    drawFlame($("flame"), flame.tree, own, { gil: flame.gil, search: $("flame-search").value, show });
    $("flame-note").textContent = [
      typeof flame.gil_ratio === "number" && `Some thread held the GIL for ${percent(flame.gil_ratio)} of the time.`,
      flame.python === false && "No Python stacks were recorded for this thread, so these are its operators: profile with with_stack=True.",
      "Choose a frame to zoom in.",
    ].filter(Boolean).join(" ");
  }
  fillSelect($("flame-source"), data.flames.map((flame, index) => [index, flame.label]), draw);
  onlyGil.onchange = onlyWorking.onchange = $("flame-search").oninput = draw;
  return { draw };
}
