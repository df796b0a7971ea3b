// What the page's parts share. A cell is [text] or [text, number].
"use strict";

const data = JSON.parse(document.getElementById("data").textContent);
data.settings.forEach((setting, index) => (setting.setting = index));

const $ = (id) => document.getElementById(id);
const GREEN = "#0b7d55";
const BLUE = "#2458c5";
const monitorAt = data.metrics.indexOf(data.monitor);
const sign = data.groups[0].mode === "max" ? -1 : 1;
const score = (setting) => setting.metrics[monitorAt][1];
const lowest = (numbers) => numbers.reduce((a, b) => Math.min(a, b), Infinity);
const highest = (numbers) => numbers.reduce((a, b) => Math.max(a, b), -Infinity);
const brief = (number) => String(Number(number.toPrecision(3)));
const clip = (text, most) =>
  text.length > most ? `${text.slice(0, most / 2)}…${text.slice(1 - most / 2)}` : text;

// Strings go in as text nodes, so nothing that a user wrote is ever parsed.
function element(tag, properties = {}, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children);
  return node;
}

// Plotly reads tags and entities in every label.
const plain = (text) => text.replaceAll("&", "&amp;").replaceAll("<", "&lt;").replaceAll(">", "&gt;");

const collator = new Intl.Collator("en", { numeric: true });
function compareCells(a, b) {
  if (a.length !== b.length) return b.length - a.length;
  return a.length > 1 ? a[1] - b[1] : collator.compare(a[0], b[0]);
}

// Each different value of a column, in order.
function levels(settings, column) {
  const cells = new Map(settings.map((s) => [s.cells[column][0], s.cells[column]]));
  return [...cells.values()].sort(compareCells);
}

const variedColumns = (settings) =>
  [...data.columns.keys()].filter((column) => levels(settings, column).length > 1);
// Counted over the whole sweep: a range stays a range when a pruner or the filter leaves few of its values.
const isRange = data.columns.map((_, column) => levels(data.settings, column).length > (data.sampled ? 5 : 12));
const isContinuous = (cells, column) => isRange[column] && cells.every((cell) => cell.length > 1);
const wantsLog = (numbers) => lowest(numbers) > 0 && highest(numbers) / lowest(numbers) > 20;

// The settings that pass the leaderboard's filter and share the winner's data and monitor.
function comparable(rows, wanted = (s) => s.rank) {
  const indices = [...new Set(rows.map((row) => row.setting))].sort((a, b) => a - b);
  return indices.map((index) => data.settings[index]).filter((s) => wanted(s) && s.group === 0);
}

const axis = (more = {}) => ({
  gridcolor: "#edf0f4", linecolor: "#ccd3dd", zeroline: false, automargin: true, ...more,
});
const valueAxis = (log, more = {}) =>
  axis({ type: log ? "log" : "linear", minorloglabels: "complete", exponentformat: "e", nticks: 6, ...more });
const levelAxis = (cells, more = {}) =>
  axis({
    tickvals: [...cells.keys()], ticktext: cells.map((cell) => plain(clip(cell[0], 24))),
    range: [-0.5, cells.length - 0.5], showgrid: false, ...more,
  });
const titled = (text) => ({ title: { text: plain(text), standoff: 8 } });

function draw(node, traces, layout) {
  const look = {
    font: { family: getComputedStyle(document.body).fontFamily, size: 12, color: "#4a5565" },
    margin: { l: 44, r: 10, t: 10, b: 36 }, showlegend: false, hovermode: "closest",
    hoverlabel: { bgcolor: "white", bordercolor: "#ccd3dd", font: { color: "#1b2330" } },
  };
  node.style.height = `${layout.height}px`;
  Plotly.react(node, traces, { ...look, ...layout }, { displayModeBar: false, responsive: true });
}

function clearCharts(parent) {
  parent.querySelectorAll(".js-plotly-plot").forEach((chart) => Plotly.purge(chart));
  parent.replaceChildren();
}

for (const button of document.querySelectorAll("[data-copy]")) {
  button.onclick = () => {
    getSelection().selectAllChildren($(button.dataset.copy));
    // Unlike navigator.clipboard, this also works where a cluster serves the page over plain HTTP.
    button.textContent = document.execCommand("copy") ? "Copied" : "Selected";
    setTimeout(() => (button.textContent = "Copy"), 1500);
  };
}
