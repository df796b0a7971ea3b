// The grid: a heat map of two parameters, and parallel coordinates of all.

(() => {
  const MOST_LEVELS = 24;
  const SHADES = ["#17408f", "#3f6fd0", "#7fa2e6", "#b7cbf2", "#dde7f8"];
  let settings = [];

  function drawHeat() {
    const [across, down] = [Number($("heat-x").value), Number($("heat-y").value)];
    const [xs, ys] = [levels(settings, across), levels(settings, down)];
    const best = ys.map(([y]) =>
      xs.map(([x]) => settings.find((s) => s.cells[across][0] === x && s.cells[down][0] === y)));
    // Colour goes by rank, or one terrible setting would leave all the others alike.
    const scores = [...new Set(best.flat().filter(Boolean).map(score))].sort((a, b) => sign * (a - b));
    const shade = (s) => scores.indexOf(score(s)) / Math.max(1, scores.length - 1);
    const each = (read) => best.map((row) => row.map((s) => (s ? read(s) : null)));
    const label = (s, x, y) => ({
      x, y, showarrow: false, text: s.metrics[monitorAt][0].split(" ")[0],
      font: { color: shade(s) < 0.4 ? "white" : "#1b2330", size: xs.length > 6 ? 10 : 12 },
    });
    const heat = {
      type: "heatmap", z: each(shade), zmin: 0, zmax: 1, xgap: 2, ygap: 2, showscale: false,
      colorscale: SHADES.map((colour, i) => [i / (SHADES.length - 1), colour]),
      text: each((s) => `${plain(clip(s.label, 90))}<br>${s.metrics[monitorAt][0]}`),
      hoverinfo: "text", hoverongaps: false,
    };
    const hasRoom = xs.length <= 10 && ys.length <= 14;
    draw($("heat-chart"), [heat], {
      height: 320,
      xaxis: levelAxis(xs, { ...titled(data.columns[across]), ticks: "", showline: false }),
      yaxis: levelAxis(ys, { ...titled(data.columns[down]), ticks: "", showline: false }),
      annotations: hasRoom ? best.flatMap((row, y) => row.flatMap((s, x) => (s ? [label(s, x, y)] : []))) : [],
    });
  }

  function numberScale(title, read) {
    const numbers = settings.map(read);
    const log = wantsLog(numbers);
    const [there, back] = log ? [Math.log, Math.exp] : [Number, Number];
    const [low, high] = [there(lowest(numbers)), there(highest(numbers))];
    const ticks = (high > low ? [0, 0.25, 0.5, 0.75, 1] : [0]).map((at) => [at, brief(back(low + at * (high - low)))]);
    return { title, ticks, place: (s) => (there(read(s)) - low) / (high - low || 1) };
  }

  function columnScale(column) {
    const cells = levels(settings, column);
    if (isContinuous(cells, column)) return numberScale(data.columns[column], (s) => s.cells[column][1]);
    const places = new Map(cells.map(([text], index) => [text, index / (cells.length - 1)]));
    const ticks = [...places].map(([text, at]) => [at, text]).filter((_, i) => i % Math.ceil(cells.length / 12) === 0);
    return { title: data.columns[column], ticks, place: (s) => places.get(s.cells[column][0]) };
  }

  // Plain lines, because Plotly's own parallel coordinates need WebGL, which remote desktops often lack.
  function drawParallel(columns) {
    const scales = [...columns.map(columnScale), numberScale(data.monitor, score)];
    const lines = (some, color, width) => ({
      x: some.flatMap(() => [...scales.keys(), null]),
      y: some.flatMap((s) => [...scales.map((scale) => scale.place(s)), null]),
      text: some.flatMap((s) => Array(scales.length + 1).fill(plain(clip(s.label, 90)))),
      mode: "lines", line: { color, width }, hoverinfo: "text",
    });
    const crowded = settings.length > 100;
    const edges = [0, 0.05, 0.2, 0.45, 0.7, 1].map((share) => Math.ceil(share * settings.length));
    const shaded = SHADES.map((colour, i) => lines(settings.slice(edges[i], edges[i + 1]), colour, crowded ? 0.6 : 1.5));
    const tick = (x) => ([y, text]) => ({
      x, y, text: plain(clip(text, 18)), showarrow: false, xanchor: x === scales.length - 1 ? "left" : "right",
      bgcolor: "#ffffffd0", font: { size: 11 },
    });
    draw($("parallel-chart"), [...shaded.reverse(), lines(settings.slice(0, 1), GREEN, 3)], {
      height: 320, margin: { l: 10, r: 10, t: 10, b: 36 },
      xaxis: levelAxis(scales.map((scale) => [scale.title]), { showgrid: true, gridcolor: "#9aa5b4", showline: false }),
      yaxis: { visible: false, range: [-0.05, 1.05] },
      annotations: scales.flatMap((scale, x) => scale.ticks.map(tick(x))),
    });
  }

  function offer(choice, columns, taken) {
    const kept = columns.find((column) => String(column) === choice.value && column !== taken);
    choice.replaceChildren(...columns.map((column) => new Option(data.columns[column], column)));
    choice.value = kept ?? columns.find((column) => column !== taken);
  }

  board.onFilter.push(() => {
    settings = comparable(board.rows);
    const varied = variedColumns(settings);
    const discrete = varied.filter((column) => {
      const cells = levels(settings, column);
      // Each drawn value has one trial, which would leave a row with one cell.
      return cells.length <= MOST_LEVELS && !(data.sampled && isContinuous(cells, column));
    });
    $("grid-note").hidden = varied.length > 1;
    $("parallel").hidden = varied.length < 2;
    $("heat").hidden = discrete.length < 2;
    if (discrete.length > 1) {
      offer($("heat-x"), discrete);
      offer($("heat-y"), discrete, Number($("heat-x").value));
      drawHeat();
    }
    if (varied.length > 1) drawParallel(varied);
  });
  $("heat-x").onchange = $("heat-y").onchange = drawHeat;
})();
