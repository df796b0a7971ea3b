// The grid: a heat map of two parameters, and parallel coordinates of all.

(() => {
  const MOST_LEVELS = 24;
  const SHADES = ["#17408f", "#3f6fd0", "#7fa2e6", "#b7cbf2", "#dde7f8"];
  const finished = () => selection.comparable.filter((setting) => setting.whole && score(setting) !== undefined);

  function drawHeat(settings, across, down) {
    const [xs, ys] = [levels(settings, across), levels(settings, down)];
    const best = ys.map(([y]) =>
      xs.map(([x]) => settings.find((s) => s.cells[across][0] === x && s.cells[down][0] === y)));
    // Colour goes by rank, or one terrible setting would leave all the others alike.
    const scores = [...new Set(best.flat().filter((s) => s && !s.infeasible).sort((a, b) => a.setting - b.setting).map(score))];
    const shade = (s) => (s.infeasible ? 1 : scores.indexOf(score(s)) / Math.max(1, scores.length - 1));
    const each = (read) => best.map((row) => row.map((s) => (s ? read(s) : null)));
    const meanText = (s) => scoreCell(s)[0].split(" ")[0];
    const label = (s, x, y) => ({
      x, y, showarrow: false, text: meanText(s), font: { color: s.infeasible ? RED : shade(s) < 0.4 ? "white" : "#1b2330", size: 11 },
    });
    const heat = {
      type: "heatmap", z: each(shade), zmin: 0, zmax: 1, xgap: 2, ygap: 2,
      colorscale: SHADES.map((colour, i) => [i / (SHADES.length - 1), colour]),
      colorbar: { thickness: 8, outlinewidth: 0, tickvals: [0, 1], ticktext: ["best", "worst"], xpad: 2 },
      text: each(hoverText), hoverinfo: "text", hoverongaps: false,
    };
    const hasRoom = xs.length * 50 + 110 <= $("heat-chart").clientWidth && ys.length <= 14;
    draw($("heat-chart"), [heat], {
      height: 320,
      xaxis: levelAxis(xs, { ...titled(columnName(across)), ticks: "", showline: false }),
      yaxis: levelAxis(ys, { ...titled(columnName(down)), ticks: "", showline: false }),
      annotations: hasRoom ? best.flatMap((row, y) => row.flatMap((s, x) => (s ? [label(s, x, y)] : []))) : [],
    });
  }

  function numberScale(settings, title, read, log) {
    const numbers = settings.map(read);
    const [there, back] = log ? [Math.log, Math.exp] : [Number, Number];
    const [low, high] = [there(lowest(numbers)), there(highest(numbers))];
    const ticks = (high > low ? [0, 0.25, 0.5, 0.75, 1] : [0]).map((at) => [at, brief(back(low + at * (high - low)))]);
    return { title, ticks, place: (s) => (there(read(s)) - low) / (high - low || 1) };
  }

  function columnScale(settings, column) {
    const [cells, title] = [levels(settings, column), columnName(column)];
    if (isContinuous(cells, column)) {
      return numberScale(settings, title, (s) => s.cells[column][1], data.scales[column] === "log");
    }
    const places = new Map(cells.map(([text], index) => [text, index / (cells.length - 1)]));
    const ticks = [...places].map(([text, at]) => [at, text]).filter((_, i) => i % Math.ceil(cells.length / 12) === 0);
    return { title, ticks, place: (s) => places.get(s.cells[column][0]) };
  }

  // Plain lines, because Plotly's own parallel coordinates need WebGL, which remote desktops often lack.
  function drawParallel(settings, columns) {
    const scores = numberScale(settings, selection.ranking.monitor, score, spansDecades(settings.map(score)));
    const scales = [...columns.map((column) => columnScale(settings, column)), scores];
    const lines = (some, color, width) => ({
      x: some.flatMap(() => [...scales.keys(), null]),
      y: some.flatMap((s) => [...scales.map((scale) => scale.place(s)), null]),
      text: some.flatMap((s) => Array(scales.length + 1).fill(hoverText(s))),
      mode: "lines", line: { color, width }, hoverinfo: "text",
    });
    const shown = thinned(settings);
    const edges = [0, 0.05, 0.2, 0.45, 0.7, 1].map((share) => Math.ceil(share * shown.length));
    const shaded = SHADES.map((colour, i) => lines(shown.slice(edges[i], edges[i + 1]), colour, shown.length > 100 ? 0.6 : 1.5));
    const letters = Math.max(8, Math.floor($("parallel-chart").clientWidth / scales.length / 7));
    const tick = (x) => ([y, text]) => ({
      x, y, text: plain(clip(text, letters)), showarrow: false, bgcolor: "#ffffffd0", font: { size: 11 },
    });
    draw($("parallel-chart"), [...shaded.reverse(), lines(shown.filter((s) => s.rank === 1), GREEN, 3)], {
      height: 320, margin: { l: 10, r: 10, t: 10, b: 36 },
      xaxis: levelAxis(scales.map((scale) => [scale.title]), { showgrid: true, gridcolor: "#9aa5b4", showline: false }),
      yaxis: { visible: false, range: [-0.05, 1.05] },
      annotations: scales.flatMap((scale, x) => scale.ticks.map(tick(x))),
    });
  }

  part(["heatX", "heatY"], () => {
    const settings = finished();
    const columns = variedColumns(settings).filter((column) => {
      const cells = levels(settings, column);
      // Each drawn value has one trial, which would leave a row with one cell.
      return cells.length <= MOST_LEVELS && !(data.sampled && isContinuous(cells, column));
    });
    $("heat").hidden = columns.length < 2;
    if ($("heat").hidden) return;
    const across = [state.heatX, ...columns].find((column) => columns.includes(column));
    const down = [state.heatY, ...columns].find((column) => columns.includes(column) && column !== across);
    const options = columns.map((column) => [column, columnName(column)]);
    // Choosing the other axis's parameter swaps the two.
    const choose = (x, y) => update(x === y ? { heatX: down, heatY: across } : { heatX: x, heatY: y });
    offer($("heat-x"), options, across).onchange = () => choose(Number($("heat-x").value), down);
    offer($("heat-y"), options, down).onchange = () => choose(across, Number($("heat-y").value));
    $("parallel").hidden = false; // so that the heat map knows its width
    drawHeat(settings, across, down);
  });

  part([], () => {
    const settings = finished();
    const columns = variedColumns(settings);
    $("parallel").hidden = columns.length < 2;
    const lack = columns.length < 2 ? "This needs complete settings that differ in two parameters or more." : "";
    const out = settings.some((s) => s.infeasible) ? "A setting that breaks _require is pale, whatever its score, and its number is red." : "";
    $("grid-note").textContent = (lack || out) + scopeNote(settings);
    if (!lack) drawParallel(settings, columns);
  });
})();
