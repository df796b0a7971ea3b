// What the charts share: scores, parameters' scales, axes and drawing.

const GREEN = "#0b7d55";
const BLUE = "#2458c5";
const RED = "#c81e1e";

const scoreCell = (setting) => setting.metrics[data.metrics.indexOf(selection.ranking.monitor)];
const score = (setting) => scoreCell(setting)[1];

// Plotly reads tags and entities in every label.
const plain = (text) => text.replaceAll("&", "&amp;").replaceAll("<", "&lt;").replaceAll(">", "&gt;");
const markedLabel = (setting) => setting.label + (setting.infeasible ? " (breaks _require)" : "");
const hoverText = (setting) => `${plain(clip(markedLabel(setting), 90))}<br>${scoreCell(setting)[0]}`;

// Each different value of a column, in order.
function levels(settings, column) {
  const cells = new Map(settings.map((s) => [s.cells[column][0], s.cells[column]]));
  return [...cells.values()].sort(compareCells);
}

const variedColumns = (settings) =>
  [...data.columns.keys()].filter((column) => settings.some((s) => s.cells[column][0] !== settings[0].cells[column][0]));
// A range stays a range when a pruner or the filter leaves few of its values.
const isContinuous = (cells, column) => data.scales[column] !== null && cells.every((cell) => cell.length > 1);
const spansDecades = (numbers) => lowest(numbers) > 0 && highest(numbers) / lowest(numbers) > 20;

// The first and an even spread of the others: thousands of marks take seconds to draw, and show no more.
const MOST_MARKS = 500;
const thinned = (settings) => settings.filter((_, index) => index % Math.ceil(settings.length / MOST_MARKS) === 0);

// Where a chart shows more, or less, than the leaderboard's rows.
function scopeNote(settings) {
  const { comparable, ranking, hidesRuns } = selection;
  if (data.settings.length === data.rankings.length && state.stage > 0) {
    return " This stage tunes nothing; choose an earlier one above the leaderboard.";
  }
  const isOneOfSeveral = comparable.length < selection.settings.length;
  return (
    (isOneOfSeveral ? ` This is ${ranking.label} alone; choose another group above the leaderboard.` : "") +
    (ranking.stale ? " These runs are stale, and may differ in their code or data." : "") +
    (hidesRuns ? " Means are over whole settings, with the runs that the filter hides." : "") +
    (settings.length > MOST_MARKS ? ` Dots and lines show one setting in ${Math.ceil(settings.length / MOST_MARKS)}.` : "")
  );
}

const axis = (more = {}) => ({
  gridcolor: "#edf0f4", linecolor: "#ccd3dd", zeroline: false, automargin: true, ...more,
});

// At most five round numbers. Plotly's own labels on a short log axis run into each other.
function logTicks(numbers) {
  const [low, high] = [lowest(numbers), highest(numbers)];
  const first = Math.floor(Math.log10(low));
  const powers = Array.from({ length: Math.ceil(Math.log10(high)) - first + 1 }, (_, i) => 10 ** (first + i));
  const inside = (steps) =>
    powers.flatMap((power) => steps.map((step) => power * step)).filter((x) => x >= low && x <= high);
  const round = [[1, 2, 5], [1, 3]].map(inside).find((ticks) => ticks.length <= 5) ?? inside([1]);
  const ticks = round.filter((_, index) => index % Math.ceil(round.length / 5) === 0);
  if (ticks.length > 1) return ticks;
  // Between two round numbers, a log axis is nearly linear.
  const unit = 10 ** Math.floor(Math.log10((high - low || low) / 2));
  const step = unit * ([1, 2, 5].find((each) => (high - low) / (unit * each) <= 5) ?? 10);
  return Array.from({ length: 6 }, (_, i) => (Math.ceil(low / step) + i) * step);
}

function valueAxis(log, numbers, more = {}) {
  const positive = numbers.filter((number) => number > 0);
  if (!log || !positive.length) return axis({ type: "linear", exponentformat: "e", nticks: 6, ...more });
  return axis({ type: "log", ...logLabels(more.range?.map((end) => 10 ** end) ?? positive), ...more });
}

function logLabels(numbers) {
  const tickvals = logTicks(numbers);
  return { tickvals, ticktext: tickvals.map((tick) => brief(tick, 6)) };
}

// The labels of a log axis are dlk's own, so a zoom needs new ones.
function relabel(chart, change) {
  for (const name of ["xaxis", "yaxis"]) {
    const { type, range } = chart.layout[name];
    if (type !== "log" || !Object.keys(change).some((key) => key.startsWith(name) && key.includes("range"))) continue;
    const { tickvals, ticktext } = logLabels(range.map((end) => 10 ** end));
    Plotly.relayout(chart, { [`${name}.tickvals`]: tickvals, [`${name}.ticktext`]: ticktext });
  }
}

const levelAxis = (cells, more = {}) =>
  axis({
    tickvals: [...cells.keys()], ticktext: cells.map((cell) => plain(clip(cell[0], 24))),
    range: [-0.5, cells.length - 0.5], showgrid: false, ...more,
  });
const columnName = (column) => shortName(data.columns[column]);
const titled = (text) => ({ title: { text: plain(text), standoff: 8 } });

// On a phone a drag must scroll the page, so there it does not zoom.
const canZoom = !matchMedia("(pointer: coarse), (max-width: 600px)").matches;

const SHEET_WIDTH = 600;

function draw(node, traces, layout) {
  const look = {
    font: { family: getComputedStyle(document.body).fontFamily, size: 12, color: "#4a5565" },
    margin: { l: 44, r: 14, t: 10, b: 36 }, showlegend: false, hovermode: "closest", dragmode: canZoom && "zoom",
    hoverlabel: { bgcolor: "white", bordercolor: "#ccd3dd", font: { color: "#1b2330" } },
  };
  node.style.height = `${layout.height}px`;
  // Plotly does not redraw for printing, so a chart that is wider than a sheet is shrunk.
  node.style.setProperty("--on-paper", Math.min(1, SHEET_WIDTH / node.clientWidth));
  Plotly.newPlot(node, traces, { ...look, ...layout }, { displayModeBar: false, responsive: true, showAxisDragHandles: canZoom });
  node.on("plotly_relayout", (change) => relabel(node, change));
}

function clearCharts(parent) {
  parent.querySelectorAll(".js-plotly-plot").forEach((chart) => Plotly.purge(chart));
  parent.replaceChildren();
}
