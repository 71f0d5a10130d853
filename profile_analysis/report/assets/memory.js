// The Memory tab: allocated blocks stacked over time, with the oldest at the bottom. The block drawn at each pixel is
// recorded, so that the pointer can find it.

const stackList = ({ frames, own }) => h("ol.stack", frames.map((frame, index) => h("li", { class: own.includes(index) && "own" }, text(frame))));

function drawBursts() {
  $("bursts").hidden = !data.bursts.length;
  $("bursts").lastElementChild.replaceChildren(table([
    { title: "Called from", kind: "code", value: (row) => text(row.stack.where), show: (where, row) => h("details", h("summary", where), stackList(row.stack)) },
    { title: "File", value: (row) => row.label },
    { title: "At", kind: "number", value: (row) => row.start_us, show: duration },
    { title: "Calls", kind: "number", value: (row) => row.calls },
    { title: "Time", kind: "number", value: (row) => row.total_us, show: duration },
    { title: "Size", kind: "number", value: (row) => row.size_bytes, show: size },
  ], data.bursts));
}

function memoryView() {
  const LEFT = 70, TOP = 8, HEIGHT = 340, MARK_PIXELS = 3, OTHER = -2, NONE = -1;
  const SHADES = ["#5b86f0", "#f0993e", "#34b9a5", "#e779ae", "#9a7cf0", "#a8bf4a", "#4fb4e8", "#e0705c", "#d4b13c", "#6fc07a"];
  const canvas = $("blocks");
  let pool, view, blockOfPixel, shades, width, chosen, dragged = null;

  drawBursts();
  $("pools").hidden = !data.pools.length;
  if (!data.pools.length) return { draw() {} };

  const x = (time) => LEFT + ((time - view[0]) / (view[1] - view[0])) * width;
  const timeAt = (left) => view[0] + ((left - LEFT) / width) * (view[1] - view[0]);
  const timeText = (time) => (pool.untimed ? `event ${Math.round(time)}` : duration(time));

  function layOutBlocks(y) {
    blockOfPixel = new Int32Array(width * HEIGHT).fill(NONE);
    const paint = (column, from, to, owner) => {
      for (let row = Math.max(Math.round(y(to)) - TOP, 0); row < Math.min(Math.round(y(from)) - TOP, HEIGHT); row++) blockOfPixel[row * width + column] = owner;
    };
    for (let column = 0; column < width; column++) {
      const time = timeAt(LEFT + column + 0.5);
      let level = pool.base, marked = null;
      paint(column, 0, pool.allocated[Math.max(lastIndexAtMost(pool.time, time), 0)], OTHER);
      for (let block = 0; block < pool.size.length && pool.start[block] <= time; block++) {
        if (pool.end[block] <= time) continue;
        paint(column, level, (level += pool.size[block]), block);
        if (block === chosen?.block) marked = level;
      }
      // Draw the chosen block again at a fixed thickness, because it may be thinner than a pixel.
      if (marked !== null) paint(column, marked - MARK_PIXELS / (y(0) - y(1)), marked, chosen.block);
    }
  }

  function paintBlocks() {
    const image = new ImageData(width, HEIGHT), other = rgb(themeColour("idle")), mark = rgb(themeColour("text"));
    blockOfPixel.forEach((block, pixel) => {
      if (block === NONE) return;
      const stack = pool.stack[block], hasStack = block !== OTHER && pool.stacks[stack].frames.length;
      const picked = chosen?.block !== null || chosen.stack === stack;
      image.data.set(block === chosen?.block ? mark : hasStack ? shades.get(pool.stacks[stack].where) : other, pixel * 4);
      // Blocks from one line of code share a colour. Alternate their opacity, so that their edges show.
      image.data[pixel * 4 + 3] = picked ? (block % 2 ? 215 : 255) : 45;
    });
    const layer = h("canvas", { width, height: HEIGHT });
    layer.getContext("2d").putImageData(image, 0, 0);
    return layer;
  }

  let layer;
  function draw({ keep = false } = {}) {
    const context = prepareCanvas(canvas, canvas.clientWidth, TOP + HEIGHT + 24);
    const most = 1.04 * (pool.reserved ?? []).reduce((a, b) => Math.max(a, b), Math.max(pool.peak, 1));
    const y = (bytes) => TOP + HEIGHT * (1 - bytes / most);
    width = Math.max(canvas.clientWidth - LEFT - 8, 1);
    if (!keep) {
      layOutBlocks(y);
      layer = paintBlocks();
    }
    const levels = ticks(0, most, 8);
    for (const bytes of levels) fillBox(context, "rule", LEFT, Math.round(y(bytes)), width, 1);
    context.drawImage(layer, LEFT, TOP);
    context.strokeStyle = themeColour("text");
    strokeSteps(context, pool.time, pool.allocated, x, y, view[1]);
    if (pool.reserved) {
      context.strokeStyle = themeColour("bad");
      context.setLineDash([5, 4]);
      strokeSteps(context, pool.time, pool.reserved, x, y, view[1]);
    }
    context.clearRect(0, 0, LEFT, TOP + HEIGHT);
    for (const [time, words] of timeTicks(...view, width)) {
      const shown = pool.untimed ? +time.toFixed(1) : words;
      if (x(time) + context.measureText(shown).width <= canvas.clientWidth) label(context, shown, x(time), TOP + HEIGHT + 14);
    }
    for (const bytes of levels) label(context, size(bytes), LEFT - 8, y(bytes), { align: "right" });
    if (dragged) fillBox(context, "accent", dragged[0], TOP, dragged[1] - dragged[0], HEIGHT, 0.2);
  }

  function blockAt({ offsetX, offsetY }) {
    const column = Math.floor(offsetX) - LEFT;
    const block = column >= 0 && column < width ? blockOfPixel[(Math.floor(offsetY) - TOP) * width + column] : NONE;
    return block >= 0 ? block : null;
  }

  const lifetime = (block) => [
    pool.older[block] ? "allocated before the recording" : `allocated at ${timeText(pool.start[block])}`,
    pool.stayed[block] ? "never freed" : `freed at ${timeText(pool.end[block])}`,
  ].join(", ");

  function choose(choice, title = "Stack") {
    chosen = choice;
    const stack = choice && pool.stacks[choice.stack];
    $("block-title").textContent = title;
    const missing = choice ? "No stack was recorded for it." : "Choose a block, or a row on the left.";
    $("block").replaceChildren(stack?.frames.length ? stackList(stack) : h("p.hint", missing));
    draw();
  }

  function open() {
    pool = data.pools[$("pool").value];
    view = pool.extent;
    const area = new Map();
    pool.stack.forEach((stack, block) => {
      const { where } = pool.stacks[stack];
      area.set(where, (area.get(where) ?? 0) + pool.size[block] * (pool.end[block] - pool.start[block]));
    });
    shades = new Map([...area].sort((a, b) => b[1] - a[1]).map(([where], index) => [where, rgb(SHADES[index % SHADES.length])]));
    const figures = [["Peak allocated", pool.peak], ["Allocated at the end", pool.allocated_bytes], ["Reserved", pool.reserved_bytes], ["Largest free block", pool.largest_free]];
    $("memory-tiles").replaceChildren(...figures.filter(([, bytes]) => bytes !== null).map(([name, bytes]) => tile(name, size(bytes))));
    $("growth").replaceChildren(pool.growth.length ? table([
      { title: "Allocated by", kind: "code", value: (row) => text(pool.stacks[row.stack].where) },
      { title: "Blocks", kind: "number", value: (row) => row.count, show: count },
      { title: "Size", kind: "number", value: (row) => row.bytes, show: size },
    ], pool.growth, (row) => choose({ block: null, stack: row.stack }, `${size(row.bytes)} never freed`))
      : h("p.hint", pool.size.length ? "Every block that was allocated was also freed." : "This trace has no addresses, so its blocks cannot be followed."));
    choose(null);
  }

  Object.assign(canvas, gestures({
    hover(event) {
      const block = blockAt(event);
      showTooltip(event, block !== null && [text(pool.stacks[pool.stack[block]].where), `${size(pool.size[block])}, ${lifetime(block)}`]);
    },
    drag(event, startX) {
      hideTooltip();
      dragged = [startX, event.offsetX].map((left) => Math.min(Math.max(left, LEFT), LEFT + width)).sort((a, b) => a - b);
      draw({ keep: true });
    },
    drop() {
      const range = dragged.map(timeAt);
      if (range[1] - range[0] >= 1) view = range;
      dragged = null;
      draw();
    },
    click(event) {
      const block = blockAt(event);
      if (block === null) choose(null);
      else choose({ block, stack: pool.stack[block] }, `${size(pool.size[block])}, ${lifetime(block)}`);
    },
    leave: hideTooltip,
  }));
  $("memory-all").onclick = () => {
    view = pool.extent;
    draw();
  };
  fillSelect($("pool"), data.pools.map((one, index) => [index, one.label]), open);
  open();
  return { draw };
}
