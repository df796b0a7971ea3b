// Each parameter's effect: every setting's score against that parameter's value.

(() => {
  const BINS = 5;
  const sum = (numbers) => numbers.reduce((a, b) => a + b, 0);
  const mean = (numbers) => sum(numbers) / numbers.length;

  function squares(numbers) {
    const centre = mean(numbers);
    return sum(numbers.map((number) => (number - centre) ** 2));
  }

  // The settings come best first, with the pruned and then the diverged last. Equals share a place.
  function placesOf(settings) {
    const outcome = (setting) => `${setting.state} ${score(setting)}`;
    const last = new Map(settings.map((setting, index) => [outcome(setting), index]));
    const first = new Map(settings.map((setting, index) => [outcome(setting), index]).reverse());
    return new Map(settings.map((s) => [s, (first.get(outcome(s)) + last.get(outcome(s))) / 2]));
  }

  // The share of the variance in place that lies between the bins, less what chance would put there.
  // Places, unlike scores, count a trial that was stopped for being bad, and no outlier swamps them.
  function explained(bins, places) {
    const within = sum(bins.map((bin) => squares(bin.map((setting) => places.get(setting)))));
    const share = 1 - within / (places.size - bins.length) / (squares([...places.values()]) / (places.size - 1));
    return Number.isNaN(share) ? null : Math.max(0, share);
  }

  function effect(settings, places, column) {
    const cells = levels(settings, column);
    const continuous = isContinuous(cells, column);
    const order = new Map(cells.map((cell, index) => [cell[0], index]));
    const level = (setting) => order.get(setting.cells[column][0]);
    const length = continuous && cells.length > 3 ? Math.min(BINS, cells.length >> 1) : cells.length;
    const bins = Array.from({ length }, () => []);
    for (const setting of settings) bins[Math.floor((level(setting) * length) / cells.length)].push(setting);
    const x = continuous ? (setting) => setting.cells[column][1] : level;
    return { column, cells, continuous, x, bins, share: explained(bins, places) };
  }

  const hasScore = (setting) => score(setting) !== undefined;

  // A few terrible scores would flatten all the others, unless a log axis can hold them.
  function withinReach(scored) {
    if (scored.length < 8 || spansDecades(scored.map(score))) return scored;
    const gap = (setting) => Math.abs(score(setting) - score(scored[0]));
    const usual = scored.map(gap).sort((a, b) => a - b)[Math.floor(0.8 * scored.length)];
    return scored.filter((setting) => !usual || gap(setting) <= 10 * usual);
  }

  function drawEffect(chart, scored, { column, cells, continuous, x, bins }) {
    const shown = thinned(scored);
    // The golden ratio spreads the dots evenly, and the same way each time.
    const jitter = (i) => (continuous || shown.length === cells.length ? 0 : 0.36 * (((i * 0.618 + 0.5) % 1) - 0.5));
    const marks = (some, look) => ({
      x: some.map((s, i) => x(s) + jitter(i)), y: some.map(score), mode: "markers", hoverinfo: "text",
      text: some.map(hoverText),
      marker: { opacity: shown.length > 200 ? 0.3 : 0.45, size: shown.length > 200 ? 4 : 7, ...look },
    });
    const finished = shown.filter((setting) => setting.rank);
    const dots = marks(finished, { color: BLUE });
    const crosses = marks(shown.filter((setting) => !setting.rank), { color: "#56606e", symbol: "x" });
    const best = marks(finished.slice(0, 1), { color: GREEN, size: 10, opacity: 1 });
    const filled = bins.map((bin) => bin.filter(hasScore)).filter((bin) => bin.length);
    const medians = filled.map((bin) => median(bin.map(score)));
    const ordered = cells.every((cell) => cell.length > 1);
    const middle = {
      x: filled.map((bin) => median(bin.map(x))), y: medians, mode: ordered ? "lines+markers" : "markers",
      hoverinfo: "text", text: medians.map((value) => `median ${brief(value)}`), line: { color: "#1b2330", width: 1 },
      marker: { symbol: "line-ew", size: 18, line: { color: "#1b2330", width: 2 } },
    };
    const scores = shown.map(score);
    draw(chart, [crosses, dots, middle, best], {
      height: 230,
      xaxis: continuous ? valueAxis(data.scales[column] === "log", shown.map(x)) : levelAxis(cells),
      yaxis: valueAxis(spansDecades(scores), scores, titled(selection.ranking.monitor)),
    });
  }

  function note(settings, scored, drawn) {
    const { monitor, better } = selection.ranking;
    return (
      `A dot is a finished setting's mean ${monitor} (${better} is better),` +
      " and the best is green." +
      (scored.some((setting) => !setting.rank) ? " A cross is a pruned setting where it stopped." : "") +
      " A bar is the median over the other parameters. The parameter that explains most of the ranking comes first" +
      (settings.some((setting) => !setting.rank) ? "; pruned and diverged settings rank last." : ".") +
      (drawn.length < scored.length ? ` Too far from the rest to draw: ${counted(scored.length - drawn.length, "setting")}.` : "") +
      scopeNote(drawn)
    );
  }

  part([], () => {
    const counts = (s) => s.rank || (s.state === "pruned" && hasScore(s)) || s.state === "diverged";
    const settings = selection.comparable.filter(counts);
    const scored = settings.filter(hasScore);
    const drawn = withinReach(scored);
    const places = placesOf(settings);
    const effects = (scored.length > 1 ? variedColumns(settings) : []).map((column) => effect(settings, places, column));
    effects.sort((a, b) => b.share - a.share);
    const figures = effects.map(({ column, share }) => {
      const words = share === null ? "" : ` explains ${Math.round(100 * share)}% of the ranking`;
      const size = element("span", { className: "quiet" }, words);
      return element("figure", {}, element("figcaption", {}, element("b", {}, data.columns[column]), size), element("div"));
    });
    clearCharts($("effect-charts"));
    // Every figure is in place before any is drawn, so that each knows its width.
    $("effect-charts").append(...figures);
    effects.forEach((each, index) => drawEffect(figures[index].lastChild, drawn, each));
    $("effect-note").textContent = effects.length ? note(settings, scored, drawn) : `This needs two scored settings or more.${scopeNote([])}`;
  });
})();
