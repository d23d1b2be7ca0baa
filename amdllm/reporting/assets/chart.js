// One chart, drawn by Plotly. It gets only numbers, since it would read markup in a name.

const DASHES = ["solid", "dash", "dot", "dashdot"];
const MARGIN = { l: 52, r: 14, t: 10, b: 36 };
const MAX_DOTS = 30;
const POWERS_OF_4 = Array.from({ length: 16 }, (_, power) => 4 ** power);

// What the reader has chosen, for all charts at once. A zoom holds for every chart with the same x axis.
const view = { hiddenRuns: new Set(), pointedRun: null, zooms: new Map(), smoothing: 1 };

function make(tag, attributes = {}, ...children) {
  const node = document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children);
  return node;
}

// The colour of a class of the style sheet, in the current theme.
function colourOf(name) {
  const probe = document.body.appendChild(make("i", { class: `swatch ${name}` }));
  const colour = getComputedStyle(probe).backgroundColor;
  probe.remove();
  return colour;
}

// Each value's mean with those within half of `width` steps on either side.
function smoothed({ x, y }, width) {
  let [from, to, sum, count] = [0, 0, 0, 0];
  return y.map((value, at) => {
    for (; to < x.length && x[to] <= x[at] + width / 2; to++) [sum, count] = [sum + y[to], count + (y[to] !== null)];
    for (; x[from] < x[at] - width / 2; from++) [sum, count] = [sum - y[from], count - (y[from] !== null)];
    return value === null ? null : sum / count;
  });
}

class Chart {
  constructor(figure, spec, series) {
    Object.assign(this, { figure, spec, hiddenLabels: new Set(), isLog: spec.logY });
    this.lines = spec.lines.map((line) => ({ ...line, ...series[line.series] })).filter((line) => line.x.length);
    this.plot = figure.querySelector(".plot");
  }

  get shown() {
    return this.lines.filter((line) => !this.hiddenLabels.has(line.label) && !view.hiddenRuns.has(line.run));
  }

  get span() {
    const ends = this.lines.flatMap((line) => [line.x[0], line.x.at(-1)]);
    return view.zooms.get(this.spec.x) ?? this.spec.span ?? (ends.length ? [Math.min(...ends), Math.max(...ends)] : [1, 2]);
  }

  // The ends of the x axis, as Plotly takes them: with a margin, and as logarithms on a logarithmic axis.
  get range() {
    const [from, to] = this.span.map(this.spec.logX ? Math.log10 : Number);
    const margin = (to - from) * 0.015 || 1;
    return [from - margin, to + margin];
  }

  pixelOf(x) {
    const [from, to] = this.range;
    return MARGIN.l + (((this.spec.logX ? Math.log10(x) : x) - from) / (to - from)) * this.innerWidth;
  }

  valueAt(pixel) {
    const [from, to] = this.range;
    const value = from + ((pixel - MARGIN.l) / this.innerWidth) * (to - from);
    return this.spec.logX ? 10 ** value : value;
  }

  get innerWidth() {
    return this.plot.clientWidth - MARGIN.l - MARGIN.r;
  }

  draw() {
    const traces = this.shown.flatMap((line) => this.tracesOf(line));
    const hasValue = traces.some(({ y, yaxis }) => !yaxis && y.some((value) => value !== null && (!this.isLog || value > 0)));
    const [soft, rule] = [colourOf("soft"), colourOf("rule")];
    const [from, to] = this.span;
    const xTicks = this.spec.logX ? { type: "log", tickvals: POWERS_OF_4 } : { type: "linear", dtick: to - from < 6 ? 1 : undefined };
    const why = !traces.length ? "nothing to show" : this.isLog ? "no value above zero" : "no finite value here";
    Plotly.react(this.plot, traces, {
      width: this.plot.clientWidth, height: this.plot.clientHeight, margin: MARGIN, showlegend: false,
      font: { color: soft, size: 11, family: "system-ui, sans-serif" }, paper_bgcolor: "transparent", plot_bgcolor: "transparent",
      xaxis: { title: { text: this.spec.x, standoff: 2, font: { size: 11 } }, range: this.range, showgrid: false, zeroline: false, linecolor: rule, ticks: "outside", ticklen: 3, tickangle: 0, tickformat: ",d", ...xTicks },
      yaxis: { type: this.isLog ? "log" : "linear", gridcolor: rule, zeroline: false, nticks: this.isLog ? 4 : 6, minorloglabels: "complete", exponentformat: "e", visible: hasValue },
      yaxis2: { overlaying: "y", range: [0, 1], visible: false },
      annotations: hasValue ? [] : [{ text: why, xref: "paper", yref: "paper", x: 0.5, y: 0.5, showarrow: false }],
    }, { staticPlot: true });
  }

  tracesOf(line) {
    // The points in the span and one on each side, so that the y axis fits what is shown.
    const [from, to] = this.span;
    const inSpan = (values) => values.slice(Math.max(line.x.findLastIndex((x) => x <= from), 0), line.x.findIndex((x) => x >= to) + 1 || undefined);
    const [x, color] = [inSpan(line.x), colourOf(`c${line.colour}`)];
    const opacity = view.pointedRun === null || line.run === null || line.run === view.pointedRun ? 1 : 0.12;
    const trace = (y, more) => ({ x, y: inSpan(y), mode: "lines", line: { color, width: 1 }, opacity: 0.3 * opacity, ...more });
    line.smooth = line.isNoisy && view.smoothing > 1 && line.x.length > MAX_DOTS ? smoothed(line, view.smoothing) : null;
    const band = { line: { width: 0 }, fillcolor: color, opacity: 0.15 * opacity };
    const behind = line.low ? [trace(line.low, band), trace(line.high, { ...band, fill: "tonexty" })] : line.smooth ? [trace(line.y)] : [];
    const hasDots = x.length <= MAX_DOTS || line.y.filter((y) => y !== null).length <= MAX_DOTS;
    const main = trace(line.smooth ?? line.y, { mode: hasDots && !line.smooth ? "lines+markers" : "lines", marker: { size: 4.5 }, opacity, line: { color, width: 1.8, dash: DASHES[line.dash % DASHES.length] } });
    const gaps = { x: line.gaps, y: line.gaps.map(() => 0.97), yaxis: "y2", mode: "markers", marker: { color: colourOf("gap"), symbol: "triangle-down" } };
    return [...behind, main, ...(line.gaps.length ? [gaps] : [])];
  }
}
