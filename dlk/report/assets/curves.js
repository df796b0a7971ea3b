// Learning curves of the ticked settings: the mean over seeds, in a band of one standard deviation.

(() => {
  const COLOURS = [GREEN, BLUE, "#d9730d", "#9a4cc4", "#d23b5b", "#0e9bb5", "#8a6d1f", "#56606e"];
  const names = [...new Set(data.curves.flatMap(Object.keys))];
  if (!names.length) {
    $("curve-note").textContent = "No run has recorded a history.";
    $("curve-x").parentElement.hidden = true;
    return;
  }
  $("curve-note").textContent =
    "The settings ticked in the leaderboard. A line is the mean of the seeds that reached that point," +
    " a band ± one standard deviation. Drag to zoom; double-click to go back.";

  // Epochs compare better across batch sizes, but only where each point has an epoch of its own.
  const every = data.curves.flatMap(Object.values);
  const hasEpochs = every.every(({ epoch }) => !epoch.includes(null) && new Set(epoch).size === epoch.length);
  $("curve-x").value = hasEpochs ? "epoch" : "step";
  $("curve-x").parentElement.hidden = !every.some(({ epoch }) => epoch.some(Boolean));

  const liked = [data.monitor, data.monitor.replace(/^val/, "train"), "train_loss", ...names];
  const firstTwo = [...new Set(liked.filter((name) => names.includes(name)))].slice(0, 2);
  const suitsLog = (name) => wantsLog(data.curves[0][name]?.mean ?? []);
  const panels = firstTwo.map((name) => {
    const log = element("input", { type: "checkbox", checked: suitsLog(name), onchange: redraw });
    const choice = element("select", { ariaLabel: "Metric" }, ...names.map((n) => new Option(n, n)));
    choice.value = name;
    choice.onchange = () => {
      log.checked = suitsLog(choice.value);
      redraw();
    };
    const chart = element("div");
    const caption = element("figcaption", {}, choice, element("label", {}, log, " Log scale"));
    $("curve-charts").append(element("figure", {}, caption, chart));
    return { choice, log, chart };
  });

  function traces(index, name, colour, log) {
    const curve = Object.hasOwn(data.curves[index], name) && data.curves[index][name];
    if (!curve) return [];
    const x = curve[$("curve-x").value];
    const sd = (i) => curve.sd?.[i] ?? 0;
    const label = plain(clip(data.settings[index].label, 90));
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

  function redraw() {
    const ticked = [...board.ticked].map((index, i) => [index, COLOURS[i % COLOURS.length]]);
    for (const { choice, log, chart } of panels) {
      const lines = [...ticked].reverse().flatMap(([i, colour]) => traces(i, choice.value, colour, log.checked));
      draw(chart, lines, { height: 290, xaxis: axis(titled($("curve-x").value)), yaxis: valueAxis(log.checked) });
    }
    const key = ([index, colour]) =>
      element("span", {}, element("i", { style: `background: ${colour}` }), clip(data.settings[index].label, 160));
    $("legend").replaceChildren(...ticked.map(key));
  }

  $("curve-x").onchange = redraw;
  board.onTick.push(redraw);
})();
