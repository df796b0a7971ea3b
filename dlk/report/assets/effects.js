// Each parameter's effect: every setting's score against that parameter's value.

(() => {
  const BINS = 5;

  function median(numbers) {
    const sorted = [...numbers].sort((a, b) => a - b);
    return (sorted[(sorted.length - 1) >> 1] + sorted[sorted.length >> 1]) / 2;
  }

  function effect(settings, column) {
    const cells = levels(settings, column);
    const continuous = isContinuous(cells);
    const places = new Map(cells.map((cell, index) => [cell[0], index]));
    const place = (s) => places.get(s.cells[column][0]);
    const x = (s) => (continuous ? s.cells[column][1] : place(s));
    const groups = Array.from({ length: continuous ? BINS : cells.length }, () => []);
    for (const s of settings) groups[Math.floor((place(s) * groups.length) / cells.length)].push(s);
    const medians = groups.map((group) => median(group.map(score)));
    return {
      column, cells, continuous, x, medians,
      centres: groups.map((group) => median(group.map(x))),
      spread: highest(medians) - lowest(medians),
    };
  }

  function drawEffect(chart, settings, { cells, continuous, x, centres, medians }) {
    // The golden ratio spreads the dots evenly, and the same way each time.
    const jitter = (i) => (continuous || settings.length === cells.length ? 0 : 0.36 * (((i * 0.618 + 0.5) % 1) - 0.5));
    const dots = {
      x: settings.map((s, i) => x(s) + jitter(i)), y: settings.map(score), mode: "markers", hoverinfo: "text",
      text: settings.map((s) => `${plain(clip(s.label, 90))}<br>${s.metrics[monitorAt][0]}`),
      marker: { color: BLUE, opacity: settings.length > 200 ? 0.2 : 0.45, size: settings.length > 200 ? 4 : 7 },
    };
    const best = { ...dots, x: dots.x.slice(0, 1), marker: { color: GREEN, size: 10 } };
    const ordered = cells.every((cell) => cell.length > 1);
    const middle = {
      x: centres, y: medians, mode: ordered ? "lines+markers" : "markers", hoverinfo: "text",
      text: medians.map((value) => `median ${brief(value)}`), line: { color: "#1b2330", width: 1 },
      marker: { symbol: "line-ew", size: 18, line: { color: "#1b2330", width: 2 } },
    };
    draw(chart, [dots, middle, best], {
      height: 230,
      xaxis: continuous ? valueAxis(wantsLog(cells.map((cell) => cell[1]))) : levelAxis(cells),
      yaxis: valueAxis(wantsLog(settings.map(score)), titled(data.monitor)),
    });
  }

  board.onFilter.push(() => {
    const settings = comparable(board.rows);
    const effects = variedColumns(settings).map((column) => effect(settings, column));
    effects.sort((a, b) => b.spread - a.spread);
    clearCharts($("effect-charts"));
    // Every figure is in place before any is drawn, so that each knows its width.
    const charts = effects.map(({ column, spread }) => {
      const chart = element("div");
      const size = element("span", { className: "quiet" }, ` moves the median by ${brief(spread)}`);
      const caption = element("figcaption", {}, element("b", {}, data.columns[column]), size);
      $("effect-charts").append(element("figure", {}, caption, chart));
      return chart;
    });
    effects.forEach((each, index) => drawEffect(charts[index], settings, each));
    $("effect-note").textContent = effects.length
      ? `A dot is a finished setting's mean ${data.monitor} (${sign > 0 ? "lower" : "higher"} is better),` +
        " and the best is green. A bar is the median over the other parameters."
      : "This needs two finished settings or more.";
  });
})();
