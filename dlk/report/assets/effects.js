// Each parameter's effect: every setting's score against that parameter's value.

(() => {
  const BINS = 5;

  function median(numbers) {
    const sorted = [...numbers].sort((a, b) => a - b);
    return (sorted[(sorted.length - 1) >> 1] + sorted[sorted.length >> 1]) / 2;
  }

  function effect(settings, pruned, column) {
    const cells = levels([...settings, ...pruned], column);
    const continuous = isContinuous(cells, column);
    const places = new Map(cells.map((cell, index) => [cell[0], index]));
    const x = (s) => (continuous ? s.cells[column][1] : places.get(s.cells[column][0]));
    const finished = new Map(levels(settings, column).map((cell, index) => [cell[0], index]));
    const length = continuous && finished.size > 3 ? Math.min(BINS, finished.size >> 1) : finished.size;
    const groups = Array.from({ length }, () => []);
    for (const s of settings) groups[Math.floor((finished.get(s.cells[column][0]) * length) / finished.size)].push(s);
    const medians = groups.map((group) => median(group.map(score)));
    return {
      column, cells, continuous, x, medians,
      centres: groups.map((group) => median(group.map(x))),
      spread: highest(medians) - lowest(medians),
    };
  }

  function drawEffect(chart, settings, pruned, { cells, continuous, x, centres, medians }) {
    // The golden ratio spreads the dots evenly, and the same way each time.
    const shown = [...settings, ...pruned];
    const jitter = (i) => (continuous || shown.length === cells.length ? 0 : 0.36 * (((i * 0.618 + 0.5) % 1) - 0.5));
    const marks = (some, look) => ({
      x: some.map((s, i) => x(s) + jitter(i)), y: some.map(score), mode: "markers", hoverinfo: "text",
      text: some.map((s) => `${plain(clip(s.label, 90))}<br>${s.metrics[monitorAt][0]}`),
      marker: { opacity: shown.length > 200 ? 0.2 : 0.45, size: shown.length > 200 ? 4 : 7, ...look },
    });
    const dots = marks(settings, { color: BLUE });
    const crosses = marks(pruned, { color: "#56606e", symbol: "x" });
    const best = { ...dots, x: dots.x.slice(0, 1), marker: { color: GREEN, size: 10 } };
    const ordered = cells.every((cell) => cell.length > 1);
    const middle = {
      x: centres, y: medians, mode: ordered ? "lines+markers" : "markers", hoverinfo: "text",
      text: medians.map((value) => `median ${brief(value)}`), line: { color: "#1b2330", width: 1 },
      marker: { symbol: "line-ew", size: 18, line: { color: "#1b2330", width: 2 } },
    };
    const numbers = cells.map((cell) => cell[1]);
    const span = wantsLog(numbers) && highest(numbers) / lowest(numbers);
    const ticks = span > 200 && span < 1e7 ? { dtick: 1 } : {}; // or the labels between the powers of ten collide
    draw(chart, [crosses, dots, middle, best], {
      height: 230,
      xaxis: continuous ? valueAxis(wantsLog(numbers), ticks) : levelAxis(cells),
      yaxis: valueAxis(wantsLog(shown.map(score)), titled(data.monitor)),
    });
  }

  board.onFilter.push(() => {
    const settings = comparable(board.rows);
    const pruned = comparable(board.rows, (s) => s.state === "pruned" && s.metrics[monitorAt].length > 1);
    const columns = settings.length ? variedColumns([...settings, ...pruned]) : [];
    const effects = columns.map((column) => effect(settings, pruned, column));
    effects.sort((a, b) => b.spread - a.spread);
    clearCharts($("effect-charts"));
    // Every figure is in place before any is drawn, so that each knows its width.
    const charts = effects.map(({ column, medians, spread }) => {
      const chart = element("div");
      const words = medians.length > 1 ? ` moves the median by ${brief(spread)}` : " finished at one value only";
      const size = element("span", { className: "quiet" }, words);
      const caption = element("figcaption", {}, element("b", {}, data.columns[column]), size);
      $("effect-charts").append(element("figure", {}, caption, chart));
      return chart;
    });
    effects.forEach((each, index) => drawEffect(charts[index], settings, pruned, each));
    $("effect-note").textContent = effects.length
      ? `A dot is a finished setting's mean ${data.monitor} (${sign > 0 ? "lower" : "higher"} is better),` +
        " and the best is green. A bar is the median over the other parameters." +
        (pruned.length ? " A cross is a pruned setting where it stopped; the medians leave those out." : "")
      : "This needs two finished settings or more.";
  });
})();
