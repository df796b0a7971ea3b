// Small tools for every part of the page. A cell is [text] or [text, number].
"use strict";

const $ = (id) => document.getElementById(id);
const lowest = (numbers) => numbers.reduce((a, b) => Math.min(a, b), Infinity);
const highest = (numbers) => numbers.reduce((a, b) => Math.max(a, b), -Infinity);
const counted = (count, noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;
const clip = (text, most) =>
  text.length > most ? `${text.slice(0, most / 2)}…${text.slice(1 - most / 2)}` : text;

function brief(number, digits = 3) {
  const short = Number(number.toPrecision(digits));
  const isPlain = !short || (Math.abs(short) >= 1e-3 && Math.abs(short) < 1e6);
  return isPlain ? String(short) : short.toExponential().replace("+", "");
}

function median(numbers) {
  const sorted = [...numbers].sort((a, b) => a - b);
  return (sorted[(sorted.length - 1) >> 1] + sorted[sorted.length >> 1]) / 2;
}

// Strings go in as text nodes, so nothing that a user wrote is ever parsed.
function element(tag, properties = {}, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children);
  return node;
}

// Fill a <select> with [value, text] pairs.
function offer(choice, options, chosen) {
  choice.replaceChildren(...options.map(([value, text]) => new Option(text, value)));
  choice.value = chosen;
  return choice;
}

const collator = new Intl.Collator("en", { numeric: true });
function compareCells(a, b) {
  if (a.length !== b.length) return b.length - a.length;
  return a.length > 1 ? a[1] - b[1] : collator.compare(a[0], b[0]);
}

// A phone hides scroll bars, so a table that is wider than its place says so.
for (const box of document.querySelectorAll(".scroll")) {
  const cue = element("p", { className: "scrolls", hidden: true }, "Scroll sideways for more columns →");
  box.before(cue);
  const watcher = new ResizeObserver(() => requestAnimationFrame(() => (cue.hidden = box.scrollWidth <= box.clientWidth + 1)));
  for (const node of [box, box.firstElementChild]) watcher.observe(node);
}

for (const button of document.querySelectorAll("button.copy")) {
  button.onclick = () => {
    getSelection().selectAllChildren(button.previousElementSibling);
    // Unlike navigator.clipboard, this also works where a cluster serves the page over plain HTTP.
    button.textContent = document.execCommand("copy") ? "Copied" : "Selected";
    setTimeout(() => (button.textContent = "Copy"), 1500);
  };
}
