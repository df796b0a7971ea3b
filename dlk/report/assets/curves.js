// Learning curves of the ticked rows: a run's own, or a setting's mean over replicates, in a band of one standard deviation.

const COLOURS = [GREEN, BLUE, "#d9730d", "#9a4cc4", "#d23b5b", "#0e9bb5", "#8a6d1f", "#56606e", "#e377c2", "#7fb800", "#1b2330"];
const DASHES = ["", "8,4", "2,3", "9,3,2,3"];
const MOST_WINNERS = 24;
// Beyond the list, the golden angle gives each a hue of its own.
const lookOf = (place) => ({
  colour: COLOURS[place] ?? `hsl(${Math.round(place * 137.508) % 360}, 70%, ${place % 2 ? 35 : 55}%)`,
  dash: DASHES[place % DASHES.length],
});

// A row's place in this list gives its look, so an unticked one leaves a null behind.
function tickedKeys() {
  if (state.ticked) return state.ticked;
  const prefer = (rows, test) => (rows.some(test) ? rows.filter(test) : rows);
  const settingOf = (row) => data.settings[row.setting];
  // One diverged curve would flatten all the others, and stale ones are no match for fresh ones.
  const sound = prefer(selection.rows, (row) => row.state !== "diverged");
  const rows = prefer(sound, (row) => row.wins || !data.rankings[settingOf(row).ranking].stale);
  const winners = rows.filter((row) => row.wins);
  const place = (row) => settingOf(row).rank ?? Number.MAX_SAFE_INTEGER;
  const leaders = winners.length > 1 ? winners.slice(0, MOST_WINNERS) : [...rows].sort((a, b) => place(a) - place(b)).slice(0, 5);
  return leaders.map((row) => row.key);
}

function toggleTick(key) {
  const ticked = [...tickedKeys(), null];
  if (ticked.includes(key)) ticked[ticked.indexOf(key)] = null;
  else ticked[ticked.indexOf(null)] = key;
  update({ ticked });
}

(() => {
  function curveOf(row, name) {
    const curves = row.curves ?? data.curves[row.setting];
    return Object.hasOwn(curves, name) ? curves[name] : null;
  }

  function labelOf(row) {
    if (row.runs) return markedLabel(row);
    const setting = data.settings[row.setting];
    // A large sweep's page has no room for each finished run's own curve.
    if (!row.curves && setting.runs.length > 1) return `${setting.label} (the mean of its runs)`;
    return row.states === "done" ? row.name : `${row.name} (${row.states})`;
  }

  function traces({ row, colour, dash }, { name, log }, by) {
    const curve = curveOf(row, name);
    if (!curve) return [];
    const x = curve[by];
    const sd = (i) => curve.sd?.[i] ?? 0;
    const label = plain(clip(labelOf(row), 90));
    const line = {
      x, y: curve.mean, mode: x.length > 1 ? "lines" : "markers", hoverinfo: "text",
      line: { color: colour, width: 2, dash: dash ? dash.replace(/\d+/g, "$&px") : "solid" }, marker: { color: colour },
      text: curve.mean.map((mean, i) => `${label}<br>${mean}${sd(i) ? ` ± ${sd(i)}` : ""} at ${x[i]}`),
    };
    if (!curve.sd) return [line];
    // A log axis has no place for a band that reaches zero.
    const floor = (mean) => (log ? mean / 4 : -Infinity);
    const upper = curve.mean.map((mean, i) => mean + sd(i));
    const lower = curve.mean.map((mean, i) => (mean > sd(i) ? mean - sd(i) : Math.max(mean - sd(i), floor(mean))));
    const band = {
      x: [...x, ...[...x].reverse()], y: [...upper, ...lower.reverse()], mode: "lines",
      fill: "toself", fillcolor: colour, opacity: 0.12, line: { width: 0 }, hoverinfo: "skip",
    };
    return [band, line];
  }

  // The steep start of training would press the best settings into one line. This is the range of
  // the curves' second halves, if that is a small part of the whole.
  function lateRange(curves, log) {
    const ends = (from) => {
      const means = curves.flatMap(({ mean }) => mean.slice(Math.floor(from * mean.length)));
      const placed = log ? means.filter((mean) => mean > 0).map(Math.log10) : means;
      return [lowest(placed), highest(placed)];
    };
    const [[low, high], [least, most]] = [ends(0.5), ends(0)];
    const span = high - low;
    if (curves.length < 2 || !(span > 0 && 4 * span < most - least)) return null;
    return [Math.max(low - span, least - span / 4), Math.min(high + span, most + span / 4)];
  }

  const panelFor = (name) => ({ name, log: spansDecades(curveOf(data.settings[0], name)?.mean ?? []) });

  function firstPanels(names) {
    const [monitor] = data.metrics;
    const liked = [monitor, monitor.replace(/^val/, "train"), "train_loss", ...names];
    return [...new Set(liked.filter((name) => names.includes(name)))].slice(0, 2).map(panelFor);
  }

  function figure(panels, index, names) {
    const panel = panels[index];
    const change = (changed) => update({ panels: panels.map((each) => (each === panel ? changed : each)) });
    const choice = element("select", {
      id: `curve-metric-${index}`, ariaLabel: "Metric", onchange: () => change(panelFor(choice.value)),
    });
    const log = element("input", {
      id: `curve-log-${index}`, type: "checkbox", checked: panel.log, onchange: () => change({ ...panel, log: log.checked }),
    });
    offer(choice, names.map((name) => [name, name]), panel.name);
    const caption = element("figcaption", {}, choice, element("label", {}, log, " Log scale"));
    return element("figure", {}, caption, element("div"));
  }

  function note(isCut) {
    const winners = selection.rows.filter((row) => row.wins).length;
    const usual = winners > 1 ? `The winners of ${Math.min(winners, MOST_WINNERS)} of ${winners} groups.` : "The best rows that pass the filter.";
    return (
      (state.ticked ? "The rows that you chose; the filter does not change them." : usual) +
      " A setting's line is the mean of the runs that reached that point, its band ± one standard deviation." +
      (isCut ? " The start of training is cut off, so that the curves' ends can be told apart." : "") +
      (canZoom ? " Drag to zoom; double-click to go back." : "")
    );
  }

  function legendKey({ row, colour, dash }) {
    const key = element("span");
    key.innerHTML = `<svg width="30" height="4"><path d="M0 2H30" stroke="${colour}" stroke-width="3" stroke-dasharray="${dash}"/></svg>`;
    const isEmpty = !Object.keys(row.curves ?? data.curves[row.setting]).length;
    key.append(clip(labelOf(row), 160) + (isEmpty ? ": no history" : ""));
    return key;
  }

  part(["ticked", "wholeRange", "curveX", "panels"], () => {
    const all = [...data.curves, ...data.runs.map((run) => run.curves ?? {})];
    const names = [...new Set(all.flatMap(Object.keys))];
    const every = data.curves.flatMap(Object.values);
    // Epochs compare better across batch sizes, but only where each point has an epoch of its own.
    const hasEpochs = every.every(({ epoch }) => !epoch.includes(null) && new Set(epoch).size === epoch.length);
    const by = state.curveX ?? (hasEpochs ? "epoch" : "step");
    $("curve-x").value = by;
    $("curve-x").parentElement.hidden = !every.some(({ epoch }) => epoch.some(Boolean));
    $("follow").hidden = !state.ticked;

    const ticked = names.length ? tickedKeys().flatMap((key, i) => (key ? [{ row: rowOf(key), ...lookOf(i) }] : [])) : [];
    const panels = state.panels.length ? state.panels : firstPanels(names);
    const ranges = panels.map(({ name, log }) => lateRange(ticked.map(({ row }) => curveOf(row, name)).filter(Boolean), log));
    $("whole-range").checked = state.wholeRange;
    $("whole-range").parentElement.hidden = !ranges.some(Boolean);
    $("curve-note").textContent = names.length ? note(ranges.some(Boolean) && !state.wholeRange) : "No run has recorded a history.";
    const figures = panels.map((_, index) => figure(panels, index, names));
    clearCharts($("curve-charts"));
    $("curve-charts").append(...figures);
    panels.forEach((panel, index) => {
      const lines = [...ticked].reverse().flatMap((each) => traces(each, panel, by));
      const range = ranges[index] && !state.wholeRange ? { range: ranges[index] } : {};
      const yaxis = valueAxis(panel.log, lines.flatMap((line) => line.y), range);
      const whole = highest(lines.flatMap((line) => line.x)) < 6 ? { dtick: 1 } : {};
      draw(figures[index].lastChild, lines, { height: 290, xaxis: axis({ ...titled(by), ...whole }), yaxis });
    });
    $("legend").replaceChildren(...ticked.map(legendKey));
  });

  $("whole-range").onchange = () => update({ wholeRange: $("whole-range").checked });
  $("curve-x").onchange = () => update({ curveX: $("curve-x").value });
  $("follow").onclick = () => {
    update({ ticked: null });
    $("filter").focus({ preventScroll: true });
  };
})();
