// The values at the step under the pointer or the arrow keys, and dragging to zoom, with a mouse or a finger.

const MIN_DRAG_PIXELS = 8, MAX_ROWS = 16;
const tip = document.getElementById("tip");

function formatValue(value, digits = 4) {
  const size = Math.abs(value);
  if (size !== 0 && (size < 1e-4 || size >= 1e15)) return Number(value.toPrecision(digits)).toExponential();
  return value.toLocaleString("en-US", size >= 10 ** digits ? { maximumFractionDigits: 0 } : { maximumSignificantDigits: digits });
}

function stopsOf(chart) {
  const [from, to] = chart.span;
  return [...new Set(chart.shown.flatMap((line) => line.x))].filter((x) => x >= from && x <= to).sort((one, other) => one - other);
}

// A line's values at exactly this step, or those of the window of steps that holds it. Another step would mislead.
function rowAt(chart, line, step) {
  const windowOf = (x) => (line.window ? Math.floor(x / line.window) : x);
  const at = line.x.findIndex((x) => windowOf(x) === windowOf(step));
  if (at < 0) return [];
  const [value, smooth, first] = [line.y[at], line.smooth?.[at], windowOf(step) * line.window];
  const asides = value === null ? [] : [
    line.window && `mean of steps ${formatValue(first, 15)} to ${formatValue(first + line.window - 1, 15)}, from ${formatValue(line.low[at])} to ${formatValue(line.high[at])}`,
    smooth !== undefined && `unsmoothed ${formatValue(value)}`,
  ];
  const label = line.run === null || chart.lines.some((other) => other.label !== line.label) ? line.label : "";
  const name = [data.runs[line.run], label].filter(Boolean).join(" · ");
  const figures = [make("b", {}, value === null ? "not finite" : formatValue(smooth ?? value)), make("small", {}, asides.filter(Boolean).join(", "))];
  return [{ height: smooth ?? value, node: make("div", {}, make("i", { class: `swatch c${line.colour}` }), name, ...figures) }];
}

function showValues(chart, step) {
  if (step === undefined) return hideValues();
  const rows = chart.shown.flatMap((line) => rowAt(chart, line, step)).sort((one, other) => other.height - one.height);
  const more = rows.length > MAX_ROWS ? [`and ${rows.length - MAX_ROWS} lower`] : [];
  tip.replaceChildren(make("b", {}, `${chart.spec.x}: ${formatValue(step, 15)}`), ...rows.slice(0, MAX_ROWS).map((row) => row.node), ...more);
  tip.hidden = false;
  tip.style.left = "0";
  const box = chart.plot.getBoundingClientRect(), x = box.left + chart.pixelOf(step);
  const fitsRight = x + 14 + tip.offsetWidth < document.documentElement.clientWidth;
  tip.style.left = `${Math.max(fitsRight ? x + 14 : x - 14 - tip.offsetWidth, 4)}px`;
  tip.style.top = `${Math.max(Math.min(box.bottom - MARGIN.b, innerHeight - tip.offsetHeight - 4), 4)}px`;
  mark(chart, chart.pixelOf(step), chart.pixelOf(step));
}

const cursor = make("div", { class: "cursor" });

function mark(chart, one, other) {
  Object.assign(cursor.style, { left: `${Math.min(one, other)}px`, width: `${Math.abs(one - other)}px` });
  if (cursor.parentElement !== chart.plot) chart.plot.append(cursor);
}

function hideValues() {
  cursor.remove();
  tip.hidden = true;
}

function followPointer(chart, zoom) {
  const { plot } = chart;
  const pixelOf = (event) => event.clientX - plot.getBoundingClientRect().left;
  let dragFrom = null, step;
  const point = (event) => {
    const x = chart.valueAt(pixelOf(event));
    step = stopsOf(chart).reduce((best, stop) => (Math.abs(best - x) <= Math.abs(stop - x) ? best : stop), undefined);
    showValues(chart, step);
    if (dragFrom !== null) mark(chart, dragFrom, pixelOf(event));
  };
  plot.addEventListener("pointerdown", (event) => {
    point(event);
    dragFrom = event.button ? null : pixelOf(event);
    plot.setPointerCapture(event.pointerId);
  });
  plot.addEventListener("pointermove", point);
  plot.addEventListener("pointerup", (event) => {
    const [from, to] = [dragFrom ?? pixelOf(event), pixelOf(event)].sort((one, other) => one - other);
    const span = [Math.max(Math.floor(chart.valueAt(from)), chart.span[0]), Math.min(Math.ceil(chart.valueAt(to)), chart.span[1])];
    dragFrom = null;
    if (to - from >= MIN_DRAG_PIXELS && span[0] < span[1]) zoom(span);
  });
  plot.addEventListener("dblclick", () => zoom(null));
  plot.addEventListener("pointerleave", (event) => event.pointerType === "touch" || hideValues());
  plot.addEventListener("pointercancel", () => { dragFrom = null; hideValues(); });
  plot.addEventListener("blur", hideValues);
  plot.addEventListener("keydown", (event) => {
    const stops = stopsOf(chart), at = stops.indexOf(step), last = stops.length - 1;
    const next = { ArrowLeft: Math.max(at - 1, 0), ArrowRight: Math.min(at + 1, last), Home: 0, End: last }[event.key];
    if (next === undefined) return;
    showValues(chart, (step = stops[next]));
    event.preventDefault();
  });
}
