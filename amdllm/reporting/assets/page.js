// The page's controls. A chart is made when it first has a size, so those in closed folds cost nothing.

const SMOOTHINGS = [1, 3, 5, 11, 21, 51, 101, 201, 501, 1001];
const data = JSON.parse(document.getElementById("data").textContent);
const charts = new Map();
const [unzoom, smoothing] = ["unzoom", "smoothing"].map((id) => document.getElementById(id));
const waiting = new Set();

// Charts are drawn one at a time, the nearest to the screen first, so that the page stays responsive.
function redraw(...some) {
  if (!waiting.size) setTimeout(drawNext);
  for (const chart of some.length ? some : charts.values()) waiting.add(chart);
  document.body.setAttribute("aria-busy", true);
  unzoom.hidden = !view.zooms.size;
}

function drawNext() {
  const distance = (chart) => Math.abs(chart.figure.getBoundingClientRect().top - innerHeight / 3);
  const [next] = [...waiting].sort((one, other) => distance(one) - distance(other));
  waiting.delete(next);
  if (waiting.size) setTimeout(drawNext);
  else document.body.removeAttribute("aria-busy");
  if (next?.plot.clientWidth) next.draw();
}

function onToggle(button, onChange) {
  button.addEventListener("click", () => {
    button.setAttribute("aria-pressed", button.getAttribute("aria-pressed") !== "true");
    onChange(button.getAttribute("aria-pressed") === "true");
  });
}

function reveal(root) {
  for (const figure of root.querySelectorAll("figure")) {
    if (charts.has(figure) || figure.closest("details:not([open]), [hidden]")) continue;
    const chart = new Chart(figure, data.charts[figure.dataset.chart], data.series);
    charts.set(figure, chart);
    new ResizeObserver(() => redraw(chart)).observe(chart.plot);
    followPointer(chart, (span) => {
      if (span) view.zooms.set(chart.spec.x, span);
      else view.zooms.delete(chart.spec.x);
      hideValues();
      redraw();
    });
    onToggle(figure.querySelector(".log"), (isOn) => { chart.isLog = isOn; redraw(chart); });
    for (const key of figure.querySelectorAll("[data-line]")) {
      onToggle(key, (isOn) => { chart.hiddenLabels[isOn ? "delete" : "add"](chart.spec.lines[key.dataset.line].label); redraw(chart); });
    }
  }
}

function filter(input) {
  const wordsOf = (text) => text.toLowerCase().split(/[\s_]+/).filter(Boolean);
  const [words, scope] = [wordsOf(input.value), input.parentElement];
  for (const item of scope.querySelectorAll(input.dataset.filters)) {
    const text = (item.querySelector("figcaption") ?? item).textContent.toLowerCase();
    item.hidden = !words.every((word) => text.includes(word));
  }
  for (const fold of scope.querySelectorAll("details")) {
    fold.hidden = !fold.querySelector("figure:not([hidden])");
    fold.open = words.length > 0 && !fold.hidden;
  }
  reveal(scope);
}

function smooth() {
  view.smoothing = SMOOTHINGS[smoothing.value];
  smoothing.nextElementSibling.textContent = view.smoothing > 1 ? `mean of ${formatValue(view.smoothing)} steps` : "off";
  redraw();
}

for (const key of document.querySelectorAll("button[data-run]")) {
  const run = Number(key.dataset.run);
  const point = (at) => {
    view.pointedRun = view.hiddenRuns.has(at) ? null : at;
    redraw();
  };
  onToggle(key, (isOn) => {
    view.hiddenRuns[isOn ? "delete" : "add"](run);
    document.querySelectorAll(`[data-run="${run}"]`).forEach((each) => each.setAttribute("aria-pressed", isOn));
    point(null);
  });
  key.addEventListener("pointerenter", () => point(run));
  key.addEventListener("pointerleave", () => point(null));
}
for (const input of document.querySelectorAll("[data-filters]")) input.addEventListener("input", () => filter(input));
for (const root of document.querySelectorAll("[data-rollouts]")) browseRollouts(root, data.rollouts[root.dataset.rollouts]);
document.addEventListener("toggle", (event) => reveal(event.target), true);
document.addEventListener("scroll", hideValues);
unzoom.addEventListener("click", () => {
  view.zooms.clear();
  redraw();
});
const darkSystem = matchMedia("(prefers-color-scheme: dark)");
darkSystem.addEventListener("change", () => redraw());
document.getElementById("theme").addEventListener("click", () => {
  const { style } = document.documentElement;
  style.colorScheme = (style.colorScheme ? style.colorScheme === "dark" : darkSystem.matches) ? "light" : "dark";
  redraw();
});
Object.assign(smoothing, { max: SMOOTHINGS.length - 1, value: data.steps < 100 ? 0 : SMOOTHINGS.findLastIndex((width) => width <= Math.max(data.steps / 40, 5)) });
smoothing.parentElement.hidden = !data.steps;
smoothing.addEventListener("input", smooth);
smooth();
reveal(document);
