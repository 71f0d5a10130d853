// What every view of a report uses. All scripts of a report are joined into one module, after the shared
// ones in rankwatch/_internal/assets, so they need no imports and their top-level names must differ.

const data = JSON.parse($("data").textContent);
const text = (index) => data.strings[index];
const duration = (us) => quantity("_us", us);
const timeUnit = (us) => unitOf("_us", us);

// Fills a <select>, and hides it if it has fewer than two options. `options` are [value, label].
function fillSelect(select, options, onChange) {
  select.replaceChildren(...options.map(([value, label]) => h("option", { value }, label)));
  select.hidden = options.length < 2;
  select.onchange = onChange;
}

// A table that a click on a heading sorts. A column has `title` and `value(row)`, and may have `show(value, row)` and
// CSS classes in `kind`.
function table(columns, rows, onChoose) {
  const body = h("tbody");
  const choosable = (row) => ({
    class: "choice",
    tabindex: 0,
    onkeydown: ({ key, currentTarget }) => key === "Enter" && currentTarget.click(),
    onclick({ currentTarget }) {
      for (const line of body.children) line.ariaSelected = line === currentTarget;
      onChoose(row);
    },
  });
  const cell = (row, { value, show, kind }) => h("td", { class: kind }, value(row) === null ? "–" : show?.(value(row), row) ?? String(value(row)));
  const fill = (ordered) => body.replaceChildren(...ordered.map((row) => h("tr", onChoose && choosable(row), columns.map((column) => cell(row, column)))));
  const heads = columns.map(({ title, value, kind }) => {
    const head = h("th", { class: kind === "number" && kind, "aria-sort": "none" }, title);
    head.onclick = () => {
      const sign = head.ariaSort === "descending" ? 1 : -1;
      for (const other of heads) other.ariaSort = "none";
      head.ariaSort = sign > 0 ? "ascending" : "descending";
      const key = (row) => value(row) ?? (kind === "number" ? -1 : "");
      fill([...rows].sort((a, b) => sign * ((key(a) > key(b)) - (key(a) < key(b)))));
    };
    return head;
  });
  fill(rows);
  return h("table", h("thead", h("tr", heads)), body);
}

function timeTicks(from, to, width) {
  const [unit, scale] = timeUnit(to);
  return ticks(from, to, width / 120).map((time) => [time, `${+(time / scale).toPrecision(12)} ${unit}`]);
}

// Binary search. Returns -1 if every element is above `value`.
function lastIndexAtMost(sorted, value) {
  let low = 0, high = sorted.length;
  while (low < high) {
    const middle = (low + high) >> 1;
    if (sorted[middle] <= value) low = middle + 1;
    else high = middle;
  }
  return low - 1;
}

// Draws a step line: each value holds until the next time, and the last one until `end`.
function strokeSteps(context, times, values, x, y, end) {
  context.beginPath();
  times.forEach((time, index) => {
    context.lineTo(x(time), y(values[index]));
    context.lineTo(x(times[index + 1] ?? Math.max(end, time)), y(values[index]));
  });
  context.stroke();
}
