// Learning curves of the ticked settings: the mean over replicates, in a band of one standard deviation.

const COLOURS = [GREEN, BLUE, "#d9730d", "#9a4cc4", "#d23b5b", "#0e9bb5", "#8a6d1f", "#56606e"];

// A setting's place in this list gives its colour, so an unticked one leaves a null behind.
function tickedSettings() {
  if (state.ticked) return state.ticked;
  // One diverged curve would flatten all the others.
  const sound = selection.settings.filter((setting) => setting.state !== "diverged");
  const place = (setting) => setting.rank ?? Number.MAX_SAFE_INTEGER;
  const leaders = [...(sound.length ? sound : selection.settings)].sort((a, b) => place(a) - place(b));
  const winners = leaders.filter((setting) => setting.wins).length;
  return leaders.slice(0, Math.max(5, Math.min(winners, COLOURS.length))).map((setting) => setting.setting);
}

function toggleTick(setting) {
  const ticked = [...tickedSettings(), null];
  if (ticked.includes(setting)) ticked[ticked.indexOf(setting)] = null;
  else ticked[ticked.indexOf(null)] = setting;
  update({ ticked });
}

(() => {
  const curveOf = (setting, name) => (Object.hasOwn(data.curves[setting], name) ? data.curves[setting][name] : null);

  function traces(setting, colour, { name, log }, by) {
    const curve = curveOf(setting, name);
    if (!curve) return [];
    const x = curve[by];
    const sd = (i) => curve.sd?.[i] ?? 0;
    const label = plain(clip(data.settings[setting].label, 90));
    const line = {
      x, y: curve.mean, mode: x.length > 1 ? "lines" : "markers", hoverinfo: "text",
      line: { color: colour, width: 2 }, marker: { color: colour },
      text: curve.mean.map((mean, i) => `${label}<br>${mean}${sd(i) ? ` ± ${sd(i)}` : ""} at ${x[i]}`),
    };
    if (!curve.sd) return [line];
    // A log axis has no place for a band that reaches zero.
    const floor = (mean) => (log ? mean / 4 : -Infinity);
    const upper = curve.mean.map((mean, i) => mean + sd(i));
    const lower = curve.mean.map((mean, i) => (mean > sd(i) ? mean - sd(i) : Math.max(mean - sd(i), floor(mean))));
    const band = {
      x: [...x, ...[...x].reverse()], y: [...upper, ...lower.reverse()], mode: "lines",
      fill: "toself", fillcolor: `${colour}22`, line: { width: 0 }, hoverinfo: "skip",
    };
    return [band, line];
  }

  const panelFor = (name) => ({ name, log: spansDecades(curveOf(0, name)?.mean ?? []) });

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

  function note() {
    return (
      (state.ticked ? "The settings that you ticked; the filter does not change them." : "The best settings that pass the filter.") +
      " A line is the mean of the runs that reached that point, a band ± one standard deviation." +
      (selection.hidesRuns ? " That includes a setting's runs that the filter hides." : "") +
      (canZoom ? " Drag to zoom; double-click to go back." : "")
    );
  }

  part(["ticked", "curveX", "panels"], () => {
    const names = [...new Set(data.curves.flatMap(Object.keys))];
    const every = data.curves.flatMap(Object.values);
    // Epochs compare better across batch sizes, but only where each point has an epoch of its own.
    const hasEpochs = every.every(({ epoch }) => !epoch.includes(null) && new Set(epoch).size === epoch.length);
    const by = state.curveX ?? (hasEpochs ? "epoch" : "step");
    $("curve-x").value = by;
    $("curve-x").parentElement.hidden = !every.some(({ epoch }) => epoch.some(Boolean));
    $("follow").hidden = !state.ticked;
    $("curve-note").textContent = names.length ? note() : "No run has recorded a history.";

    const coloured = tickedSettings().map((setting, i) => [setting, COLOURS[i % COLOURS.length]]);
    const ticked = names.length ? coloured.filter(([setting]) => setting !== null) : [];
    const panels = state.panels.length ? state.panels : firstPanels(names);
    const figures = panels.map((_, index) => figure(panels, index, names));
    clearCharts($("curve-charts"));
    $("curve-charts").append(...figures);
    panels.forEach((panel, index) => {
      const lines = [...ticked].reverse().flatMap(([setting, colour]) => traces(setting, colour, panel, by));
      const yaxis = valueAxis(panel.log, lines.flatMap((line) => line.y));
      const whole = highest(lines.flatMap((line) => line.x)) < 6 ? { dtick: 1 } : {};
      draw(figures[index].lastChild, lines, { height: 290, xaxis: axis({ ...titled(by), ...whole }), yaxis });
    });
    const key = ([setting, colour]) =>
      element("span", {}, element("i", { style: `border-color: ${colour}` }), clip(data.settings[setting].label, 160));
    $("legend").replaceChildren(...ticked.map(key));
  });

  $("curve-x").onchange = () => update({ curveX: $("curve-x").value });
  $("follow").onclick = () => {
    update({ ticked: null });
    $("filter").focus({ preventScroll: true });
  };
})();
