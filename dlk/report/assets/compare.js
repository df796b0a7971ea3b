// The difference between any two runs.

(() => {
  const heading = (text) => element("tr", {}, element("th", { colSpan: 3 }, text));
  const line = (className) => (cells) =>
    element("tr", { className }, ...cells.map((text) => element("td", {}, text ?? "-")));
  const differs = ([, a, b]) => a !== b;

  function redraw() {
    const [a, b] = [data.runs[$("left").value], data.runs[$("right").value]];
    const values = data.paths.map((path, i) => [path, a.values[i], b.values[i]]).filter(differs);
    const facts = Object.keys({ ...a.facts, ...b.facts }).map((k) => [k, a.facts[k], b.facts[k]]).filter(differs);
    const metrics = data.metrics.map((name, i) => [name, a.metrics[i][0], b.metrics[i][0]]);
    $("difference").tBodies[0].replaceChildren(
      heading(values.length ? "Config" : "The configs are the same"),
      ...values.map(line("differs")),
      ...(facts.length ? [heading("Circumstances"), ...facts.map(line("differs"))] : []),
      heading("Outcome"),
      ...[["state", a.states, b.states], ...metrics].map(line("")),
    );
  }

  const first = Math.max(0, data.runs.findIndex((run) => run.wins));
  const next = data.settings.find((setting) => setting.setting !== data.runs[first].setting);
  const second = next ? data.runs.findIndex((run) => run.name === next.first) : (first + 1) % data.runs.length;
  for (const [choice, start] of [[$("left"), first], [$("right"), second]]) {
    data.runs.forEach((run, index) => choice.add(new Option(run.name, index)));
    choice.value = start;
    choice.onchange = redraw;
  }
  redraw();
})();
