// Each parameter's effect: every setting's score against that parameter's value.

(() => {
  const BINS = 5;
  const ROUNDS = 4;
  const sum = (numbers) => numbers.reduce((a, b) => a + b, 0);
  const mean = (numbers) => sum(numbers) / numbers.length;

  function squares(numbers) {
    const centre = mean(numbers);
    return sum(numbers.map((number) => (number - centre) ** 2));
  }

  // The settings come best first, with the pruned and then the diverged last. Equals share a place.
  // Places, unlike scores, count a trial that was stopped for being bad, and no outlier swamps them.
  function placesOf(settings) {
    const outcome = (setting) => (setting.whole ? score(setting) : setting.state);
    const sign = selection.ranking.better === "lower" ? 1 : -1;
    const sorted = [...settings.filter((s) => s.whole).sort((a, b) => sign * (score(a) - score(b))), ...settings.filter((s) => !s.whole)];
    const last = new Map(sorted.map((setting, index) => [outcome(setting), index]));
    const first = new Map(sorted.map((setting, index) => [outcome(setting), index]).reverse());
    return new Map(sorted.map((s) => [s, (first.get(outcome(s)) + last.get(outcome(s))) / 2]));
  }

  function binned(settings, column) {
    const cells = levels(settings, column);
    const continuous = isContinuous(cells, column);
    const order = new Map(cells.map((cell, index) => [cell[0], index]));
    const level = (setting) => order.get(setting.cells[column][0]);
    const length = continuous && cells.length > 3 ? Math.min(BINS, cells.length >> 1) : cells.length;
    const bins = Array.from({ length }, () => []);
    for (const setting of settings) bins[Math.floor((level(setting) * length) / cells.length)].push(setting);
    return { column, cells, continuous, bins, x: continuous ? (setting) => setting.cells[column][1] : level };
  }

  // Split the settings' values into a centre, a part for each bin of each parameter, and the rest.
  // A parameter is then judged with the others' parts taken out, however unevenly they were tried.
  function split(values, parameters, middle) {
    const centre = middle([...values.values()]);
    const rest = new Map([...values].map(([setting, value]) => [setting, value - centre]));
    const bins = parameters.map((each) => each.bins.map((bin) => bin.filter((setting) => rest.has(setting))));
    const parts = bins.map((each) => each.map(() => 0));
    for (let round = 0; round < ROUNDS; round++) {
      bins.forEach((each, parameter) => each.forEach((bin, index) => {
        const shift = bin.length ? middle(bin.map((setting) => rest.get(setting))) : 0;
        parts[parameter][index] += shift;
        for (const setting of bin) rest.set(setting, rest.get(setting) - shift);
      }));
    }
    return { centre, parts, unexplained: sum([...rest.values()].map((value) => value ** 2)) };
  }

  // For each parameter, the share of the variance in place that the others leave and it explains,
  // less what chance would give it.
  function shares(places, parameters) {
    const { unexplained } = split(places, parameters, mean);
    const free = places.size - 1 - sum(parameters.map(({ bins }) => bins.length - 1));
    return parameters.map((parameter) => {
      const without = split(places, parameters.filter((other) => other !== parameter), mean).unexplained;
      const chance = ((parameter.bins.length - 1) * unexplained) / free;
      return free > 0 ? (without - unexplained - chance) / squares([...places.values()]) : NaN;
    });
  }

  // Among settings that differ in this parameter alone, the value that is the best in most sets.
  function likeForLike(places, column, columns) {
    const sets = new Map();
    for (const setting of places.keys()) {
      const others = JSON.stringify(columns.map((other) => other !== column && setting.cells[other][0]));
      (sets.get(others) ?? sets.set(others, []).get(others)).push(setting);
    }
    const matched = [...sets.values()].filter((set) => set.length > 1 && set[0].whole);
    const wins = new Map();
    for (const [best, next] of matched) {
      const value = best.cells[column][0];
      if (places.get(best) < places.get(next)) wins.set(value, (wins.get(value) ?? 0) + 1);
    }
    const [value, count] = [...wins].sort((a, b) => b[1] - a[1])[0] ?? [];
    return count > matched.length / 2 && matched.length > 1 ? `${clip(value, 24)} is best in ${count} of ${matched.length} like-for-like sets` : "";
  }

  function caption(share, matched) {
    const explains = share >= 0.01 ? `explains ${Math.round(100 * share)}% of the ranking` : "";
    return [explains, matched].filter(Boolean).join("; ") || (Number.isNaN(share) ? "" : "shows no clear effect");
  }

  const hasScore = (setting) => score(setting) !== undefined;

  // A few terrible scores would flatten all the others, unless a log axis can hold them.
  function withinReach(scored) {
    if (scored.length < 8 || spansDecades(scored.map(score))) return scored;
    const gap = (setting) => Math.abs(score(setting) - score(scored[0]));
    const usual = scored.map(gap).sort((a, b) => a - b)[Math.floor(0.8 * scored.length)];
    return scored.filter((setting) => !usual || gap(setting) <= 10 * usual);
  }

  function drawEffect(chart, scored, stopped, { cells, continuous, column, x, bins }, medians) {
    const shown = thinned(scored);
    // The golden ratio spreads the dots evenly, and the same way each time.
    const jitter = (i) => (continuous || shown.length === cells.length ? 0 : 0.36 * (((i * 0.618 + 0.5) % 1) - 0.5));
    const marks = (some, look) => ({
      x: some.map((s, i) => x(s) + jitter(i)), y: some.map(score), mode: "markers", hoverinfo: "text",
      text: some.map(hoverText),
      marker: { opacity: shown.length > 200 ? 0.3 : 0.45, size: shown.length > 200 ? 4 : 7, ...look },
    });
    const dots = marks(shown, { color: shown.map((setting) => (setting.infeasible ? RED : BLUE)) });
    const best = marks(shown.filter((setting) => setting.rank === 1), { color: GREEN, size: 10, opacity: 1 });
    // A score from where a run was stopped says nothing beside final ones, so these have a strip of their own.
    const cut = thinned(stopped);
    const crosses = {
      ...marks(cut, { color: "#56606e", symbol: "x" }), y: cut.map(() => 0), yaxis: "y2",
      text: cut.map((setting) => `${plain(clip(setting.label, 90))}<br>${setting.state}`),
    };
    const filled = [...bins.keys()].filter((index) => bins[index].some((setting) => setting.whole));
    const ordered = cells.every((cell) => cell.length > 1);
    const middle = {
      x: filled.map((index) => median(bins[index].map(x))), y: filled.map((index) => medians[index]),
      mode: ordered ? "lines+markers" : "markers", line: { color: "#1b2330", width: 1 },
      hoverinfo: "text", text: filled.map((index) => `median ${brief(medians[index], 4)}`),
      marker: { symbol: "line-ew", size: 18, line: { color: "#1b2330", width: 2 } },
    };
    const scores = shown.map(score);
    draw(chart, [crosses, dots, middle, best], {
      height: 230,
      xaxis: continuous ? valueAxis(data.scales[column] === "log", [...shown, ...cut].map(x)) : levelAxis(cells),
      yaxis: valueAxis(spansDecades(scores), scores, { ...titled(selection.ranking.monitor), domain: [0, cut.length ? 0.86 : 1] }),
      yaxis2: axis({ domain: [0.9, 1], tickvals: [0], ticktext: ["stopped"], visible: cut.length > 0, fixedrange: true }),
    });
  }

  function note(stopped, scored, drawn) {
    const { monitor, better } = selection.ranking;
    const partial = selection.comparable.filter((setting) => setting.state === "done" && !setting.whole).length;
    return (
      `A dot is a complete setting's mean ${monitor} (${better} is better), and the winner is green.` +
      (scored.some((setting) => setting.infeasible) ? " A red one breaks _require: it cannot win, but counts in the effects." : "") +
      " A bar is the median, after allowing for the other parameters." +
      (stopped.length ? " A cross is a pruned or diverged setting: it ranks last, and its score is in no median." : "") +
      " A like-for-like set differs in that parameter alone. The parameter that explains most of the ranking comes first." +
      (partial ? ` Left out for lack of a replicate: ${counted(partial, "setting")}.` : "") +
      (drawn.length < scored.length ? ` Too far from the rest to draw: ${counted(scored.length - drawn.length, "setting")}.` : "") +
      scopeNote(drawn)
    );
  }

  part([], () => {
    const scored = selection.comparable.filter((setting) => setting.whole && hasScore(setting));
    const stopped = selection.comparable.filter((setting) => ["pruned", "diverged"].includes(setting.state));
    const settings = [...scored, ...stopped];
    const columns = scored.length && settings.length > 1 ? variedColumns(settings) : [];
    // Scores that span decades differ by factors, so there the parts are split on the log scale.
    const [there, back] = spansDecades(scored.map(score)) ? [Math.log, Math.exp] : [Number, Number];
    const scores = new Map(scored.map((s) => [s, there(score(s))]));
    // What two parameters could each account for goes to the first: the one that fits best alone.
    const fitted = (parameter) => ({ ...parameter, misfit: split(scores, [parameter], mean).unexplained });
    const parameters = columns.map((column) => fitted(binned(settings, column))).sort((a, b) => a.misfit - b.misfit);
    const [drawn, places] = [withinReach(scored), placesOf(settings)];
    const explained = shares(places, parameters);
    const { centre, parts } = split(scores, parameters, median);
    const order = [...parameters.keys()].sort((a, b) => (explained[b] || 0) - (explained[a] || 0));
    const figures = order.map((index) => {
      const { column } = parameters[index];
      const words = caption(explained[index], likeForLike(places, column, columns));
      const name = element("b", { title: data.columns[column] }, columnName(column));
      return element("figure", {}, element("figcaption", {}, name, " ", element("span", { className: "quiet" }, words)), element("div"));
    });
    clearCharts($("effect-charts"));
    // Every figure is in place before any is drawn, so that each knows its width.
    $("effect-charts").append(...figures);
    order.forEach((index, place) => {
      drawEffect(figures[place].lastChild, drawn, stopped, parameters[index], parts[index].map((each) => back(centre + each)));
    });
    $("effect-note").textContent = order.length ? note(stopped, scored, drawn) : `This needs two scored settings or more.${scopeNote([])}`;
  });
})();
