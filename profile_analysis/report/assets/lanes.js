// Drawing the lanes of one rank on the timeline, and finding what is under the pointer.

const GUTTER = 150, HEADING = 26, SPAN_ROW = 17, CURVE_ROW = 40, LANE_GAP = 5, MIN_SLIVER_ALPHA = 0.35;
const LINE_COLOURS = ["compute", "comm", "copy", "input", "malloc", "good", "warn", "dim"];
const UNIT_SUFFIXES = { w: "watts", c: "celsius" };

const inLaneUnit = ({ unit }, value) => quantity(`_${UNIT_SUFFIXES[unit] ?? unit}`, value);

function placeLanes(rank, withHost) {
  let top = HEADING;
  const placed = rank.lanes.filter((lane) => withHost || !lane.host).map((lane) => {
    const rows = 1 + (lane.depth?.reduce((a, b) => Math.max(a, b), 0) ?? 0);
    const place = { lane, top, height: lane.lines ? CURVE_ROW : rows * SPAN_ROW };
    top += place.height + LANE_GAP;
    return place;
  });
  return { placed, height: top + 2 };
}

function clippedLabel(context, words, x, y, width) {
  context.save();
  context.beginPath();
  context.rect(x, y - 8, width, 16);
  context.clip();
  context.fillText(words, x, y);
  context.restore();
}

function drawSpans(context, { lane, top }, x, width) {
  if (lane.rest) {
    const [from, to] = lane.rest.extent, step = (to - from) / lane.rest.filled.length;
    lane.rest.filled.forEach((filled, index) => {
      const left = x(from + index * step), height = filled * (SPAN_ROW - 1);
      if (filled) fillBox(context, data.colours[lane.rest.colour], left, top + SPAN_ROW - 1 - height, x(from + (index + 1) * step) - left, height);
    });
  }
  // Spans narrower than a pixel are merged into one sliver for each pixel. Its opacity shows how much of it they fill.
  const slivers = [];
  function flush(depth) {
    if (!slivers[depth]) return;
    const { column, filled, shade } = slivers[depth];
    fillBox(context, shade, column, top + depth * SPAN_ROW, 1, SPAN_ROW - 1, Math.min(MIN_SLIVER_ALPHA + filled, 1));
  }
  for (let index = 0; index < lane.start.length; index++) {
    const left = Math.max(x(lane.start[index]), GUTTER), right = Math.min(x(lane.start[index] + lane.length[index]), width);
    if (right < left) continue;
    const depth = lane.depth?.[index] ?? 0, shade = data.colours[lane.colour[index]];
    // Draw a cudaMalloc at least two pixels wide, so that even a single short one is visible.
    const wide = Math.max(right - left, shade === "malloc" ? 2 : 0), y = top + depth * SPAN_ROW;
    if (wide < 1) {
      if (slivers[depth]?.column !== Math.floor(left)) {
        flush(depth);
        slivers[depth] = { column: Math.floor(left), filled: 0, longest: -1 };
      }
      slivers[depth].filled += wide;
      if (wide > slivers[depth].longest) Object.assign(slivers[depth], { longest: wide, shade });
      continue;
    }
    fillBox(context, shade, left, y, wide > 4 ? wide - 1 : wide, SPAN_ROW - 1);
    if (wide > 36) {
      context.fillStyle = themeColour(["compute", "comm", "copy", "input", "malloc"].includes(shade) ? "on-bright" : "on-pale");
      clippedLabel(context, text(lane.name[index]), left + 4, y + SPAN_ROW / 2, wide - 8);
    }
  }
  slivers.forEach((_, depth) => flush(depth));
}

function laneMaximum(lane) {
  lane.top ??= lane.lines.flatMap((line) => line.value).reduce((a, b) => Math.max(a, b), lane.unit === "ratio" ? 1 : 0);
  return lane.top;
}

function drawCurves(context, { lane, top, height }, x, end) {
  const y = (value) => top + height - 1 - (Math.max(value, 0) / (laneMaximum(lane) || 1)) * (height - 4);
  lane.lines.forEach((line, index) => {
    context.strokeStyle = context.fillStyle = themeColour(LINE_COLOURS[index]);
    strokeSteps(context, line.time, line.value, x, y, end);
    if (index) return;
    context.lineTo(x(Math.max(end, line.time.at(-1))), top + height);
    context.lineTo(x(line.time[0]), top + height);
    context.globalAlpha = 0.15;
    context.fill();
    context.globalAlpha = 1;
  });
}

function drawRank(canvas, rank, { placed, height }, x, grid, range) {
  const width = canvas.clientWidth, context = prepareCanvas(canvas, width, height);
  for (const [time] of grid) fillBox(context, "rule", Math.round(x(time)), HEADING - 4, 1, height);
  for (const place of placed) {
    if (place.lane.lines) drawCurves(context, place, x, rank.extent[1]);
    else drawSpans(context, place, x, width);
  }
  if (range) {
    for (const edge of range) fillBox(context, "accent", x(edge), 0, 1, height);
    fillBox(context, "accent", x(range[0]), 0, x(range[1]) - x(range[0]), height, 0.12);
  }
  context.clearRect(0, 0, GUTTER, height);
  fillBox(context, "wash", 0, 0, width, HEADING - 4);
  context.fillStyle = themeColour("dim");
  for (const { lane, top } of placed) {
    clippedLabel(context, lane.label, 16, top + SPAN_ROW / 2, GUTTER - 22);
    if (lane.lines) clippedLabel(context, `0 to ${inLaneUnit(lane, laneMaximum(lane))}`, 16, top + 23, GUTTER - 22);
  }
  label(context, rank.label, 16, HEADING / 2 - 1, { colour: "text", bold: true });
}

// Returns the tooltip's lines for a point, and the time range of the span there. `slack` is how much time the pointer
// may miss by.
function findInLanes({ placed }, y, time, slack) {
  const place = placed.find(({ top, height }) => y >= top && y < top + height);
  if (!place) return null;
  const { lane } = place;
  if (lane.lines) {
    const readings = lane.lines.map((line) => [line.label, line.value[lastIndexAtMost(line.time, time)]]);
    return { lines: [lane.label, ...readings.map(([name, value]) => known(value) && `${name} ${inLaneUnit(lane, value)}`)] };
  }
  const depth = Math.floor((y - place.top) / SPAN_ROW);
  const near = (margin) => lane.start.findIndex((start, index) =>
    (lane.depth?.[index] ?? 0) === depth && start - margin <= time && time <= start + lane.length[index] + margin);
  const index = [near(0), near(slack)].find((found) => found >= 0);
  if (index === undefined) return null;
  const operator = lane.detail && text(lane.detail[index]);
  return {
    lines: [text(lane.name[index]), duration(lane.length[index]), operator && `launched by ${operator}`, lane.note && text(lane.note[index])],
    range: [lane.start[index], lane.start[index] + lane.length[index]],
    thread: lane.thread,
  };
}
