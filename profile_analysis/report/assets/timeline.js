// The Timeline tab: all ranks of a recording on one time axis, and the stacks of the chosen range.

function timelineView() {
  const MIN_VIEW_US = 1, LISTED_STACKS = 8;
  const axis = h("canvas.axis");
  let rows, whole, view, range = null, chosen, frame, plotWidth;

  const x = (time) => GUTTER + ((time - view[0]) / (view[1] - view[0])) * plotWidth;
  const timeAt = (left) => view[0] + ((Math.max(left, GUTTER) - GUTTER) / plotWidth) * (view[1] - view[0]);

  function draw() {
    plotWidth = axis.clientWidth - GUTTER - 12;
    const context = prepareCanvas(axis, axis.clientWidth, 26), grid = timeTicks(...view, plotWidth), box = $("lanes").getBoundingClientRect();
    for (const [time, words] of grid) label(context, words, x(time) + 2, 14);
    for (const row of rows) {
      row.layout = placeLanes(row.rank, $("host-lanes").checked);
      row.canvas.style.height = `${row.layout.height}px`;
    }
    for (const { canvas, rank, layout } of rows) {
      const { top, bottom } = canvas.getBoundingClientRect();
      if (bottom > box.top && top < box.top + innerHeight) drawRank(canvas, rank, layout, x, grid, range);
    }
    $("lanes").dataset.view = view.join(" ");
    $("zoom-range").disabled = !range;
  }

  function redraw() {
    cancelAnimationFrame(frame);
    frame = requestAnimationFrame(draw);
  }

  function setView(from, to) {
    const span = Math.min(Math.max(to - from, MIN_VIEW_US), whole[1] - whole[0]);
    const start = Math.min(Math.max((from + to - span) / 2, whole[0]), whole[1] - span);
    view = [start, start + span];
    redraw();
  }
  const zoom = (factor, at = (view[0] + view[1]) / 2) => setView(...view.map((edge) => at + (edge - at) * factor));
  const pan = (pixels) => setView(...view.map((edge) => edge + (pixels / plotWidth) * (view[1] - view[0])));
  const zoomAround = ([from, to], margin) => setView(from - (to - from) * margin, to + (to - from) * margin);

  function choose(rank, newRange, thread) {
    if (rank !== chosen) fillSelect($("range-thread"), rank.stacks.map((one, index) => [index, data.flames[one.flame].label]), drawStacks);
    if (thread !== undefined) $("range-thread").value = thread;
    [chosen, range] = [rank, newRange];
    redraw();
    drawStacks();
  }

  function drawStacks() {
    const thread = chosen.stacks[$("range-thread").value];
    $("range").hidden = !thread;
    if (!thread) return;
    const { tree, python, sampled } = data.flames[thread.flame], [from, to] = range ?? whole, own = tree.parent.map(() => 0);
    for (let index = Math.max(lastIndexAtMost(thread.edges, from), 0); index < thread.node.length && thread.edges[index] < to; index++) {
      if (thread.node[index]) own[thread.node[index]] += Math.min(thread.edges[index + 1], to) - Math.max(thread.edges[index], from);
    }
    const scope = range ? `the chosen ${duration(to - from)}` : "the whole trace";
    $("range-title").textContent = `${python ? "Python stacks" : "Operator stacks"} in ${scope}`;
    $("range-note").hidden = !sampled;
    const nodes = [...own.keys()].filter((node) => own[node] > 0).sort((a, b) => own[b] - own[a]).slice(0, LISTED_STACKS);
    const stackOf = (node) => {
      const frames = [];
      for (; node > 0; node = tree.parent[node]) frames.push(h("li", { class: tree.kind[node] === "u" && "own" }, text(tree.name[node])));
      const caller = frames.slice(1).find((frame) => frame.className) ?? frames[1];
      const summary = h("summary", frames[0].textContent, h("small", caller ? `from ${caller.textContent}` : ""));
      return h("details", summary, h("ol.stack", frames));
    };
    $("range-stacks").replaceChildren(nodes.length ? table([
      { title: "Innermost frame", kind: "code", value: (node) => text(tree.name[node]), show: (_, node) => stackOf(node) },
      { title: "Time", kind: "number", value: (node) => own[node], show: duration },
    ], nodes) : h("p.hint", "Nothing was recorded on this thread in the range."));
    drawFlame($("range-flame"), tree, own);
  }

  function addGestures(row) {
    const find = (event) => event.offsetX < GUTTER ? null : findInLanes(row.layout, event.offsetY, timeAt(event.offsetX), 2 * (view[1] - view[0]) / plotWidth);
    const dragged = (event, startX) => [timeAt(startX), timeAt(event.offsetX)].sort((a, b) => a - b);
    Object.assign(row.canvas, gestures({
      hover: (event) => showTooltip(event, find(event)?.lines),
      drag(event, startX) {
        hideTooltip();
        if (event.shiftKey) return pan(-event.movementX);
        range = dragged(event, startX);
        redraw();
      },
      drop: (event, startX) => event.shiftKey || choose(row.rank, dragged(event, startX)),
      click: (event) => choose(row.rank, find(event)?.range ?? null, find(event)?.thread),
      leave: hideTooltip,
    }));
  }

  function open() {
    const index = Number($("cohort").value), ranks = data.ranks.filter((rank) => rank.cohort === index);
    rows = ranks.map((rank) => ({ rank, canvas: h("canvas", { "aria-label": rank.label }) }));
    rows.forEach(addGestures);
    $("lanes").replaceChildren(axis, ...rows.map((row) => row.canvas));
    view = whole = [0, Math.max(...ranks.map((rank) => rank.extent[1]), MIN_VIEW_US)];
    $("host-lanes").checked = ranks.length <= 2;
    $("host-lanes").parentElement.hidden = !ranks.some((rank) => rank.lanes.some((lane) => lane.host));
    $("timeline-note").textContent = [
      "Drag to choose a range. Ctrl-scroll or W and S zoom; Shift-drag or A and D pan.",
      ranks.length > 1 && (data.cohorts[index].aligned ? "Clocks are aligned on the ends of collectives." : "Clocks are not aligned: each rank is on its own."),
      ranks.some((rank) => rank.thinned) && "The trace is large: the longest events are drawn, and shorter kernels as a level. --perfetto keeps all.",
    ].filter(Boolean).join(" ");
    choose(ranks[0], null);
  }

  fillSelect($("cohort"), data.cohorts.map((cohort, index) => [index, cohort.label]), open);
  $("zoom-in").onclick = () => zoom(0.5);
  $("zoom-out").onclick = () => zoom(2);
  $("zoom-range").onclick = () => zoomAround(range, 0.05);
  $("zoom-all").onclick = () => setView(...whole);
  $("host-lanes").onchange = $("lanes").onscroll = redraw;
  $("lanes").onkeydown = (event) => ({ w: () => zoom(0.7), s: () => zoom(1.4), a: () => pan(-100), d: () => pan(100) })[event.key]?.();
  $("lanes").addEventListener("wheel", (event) => {
    if (event.ctrlKey || event.metaKey) zoom(Math.exp(Math.max(-50, Math.min(event.deltaY, 50)) / 120), timeAt(event.offsetX));
    else if (Math.abs(event.deltaX) > Math.abs(event.deltaY)) pan(event.deltaX);
    else return;
    event.preventDefault();
  }, { passive: false });
  open();

  function showGap(rank, gap) {
    $("cohort").value = rank.cohort;
    open();
    choose(rank, rank.gaps[gap]);
    zoomAround(range, 0.5);
    draw();
    $("lanes").scrollTop = rows.find((row) => row.rank === rank).canvas.offsetTop - rows[0].canvas.offsetTop;
  }
  return { draw, showGap };
}
