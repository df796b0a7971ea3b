// The difference between any two of the runs that pass the filter.

(() => {
  const MOST_OFFERED = 300;
  const heading = (text) => element("tr", {}, element("th", { colSpan: 3 }, text));
  const line = (className) => (cells) =>
    element("tr", { className }, ...cells.map((text) => element("td", {}, text ?? "-")));
  const differs = ([, a, b]) => a !== b;

  function drawDifference(a, b) {
    const values = data.paths.map((path, i) => [path, a.values[i], b.values[i]]).filter(differs);
    const facts = Object.keys({ ...a.facts, ...b.facts }).map((k) => [k, a.facts[k], b.facts[k]]).filter(differs);
    const metrics = data.metrics.map((name, i) => [name, a.metrics[i][0], b.metrics[i][0]]);
    const errors = a.error || b.error ? [["error", a.error, b.error]] : [];
    $("difference").tBodies[0].replaceChildren(
      heading(values.length ? "Config" : "The configs are the same"),
      ...values.map(line("differs")),
      ...(facts.length ? [heading("Circumstances"), ...facts.map(line("differs"))] : []),
      heading("Outcome"),
      ...[["run", a.name, b.name], ["state", a.states, b.states], ...errors, ...metrics].map(line("")),
    );
  }

  part(["left", "right"], () => {
    const { runs, settings } = selection;
    const named = (name, among = data.runs) => among.find((run) => run.name === name);
    // A run that was chosen stays, so that the filter can then find the other.
    const left = named(state.left) ?? named(settings[0]?.first, runs) ?? runs[0];
    const next = settings.find((setting) => setting.setting !== left.setting);
    const right = named(state.right) ?? named(next?.first, runs) ?? runs.find((run) => run !== left) ?? left;
    $("difference").hidden = !(left && right);
    $("compare-note").textContent =
      runs.length > MOST_OFFERED
        ? `The lists hold the first ${MOST_OFFERED} of ${counted(runs.length, "run")}; filter to reach the others.`
        : `The lists hold the ${counted(runs.length, "run")} that the filter leaves, and any that you chose.`;
    if ($("difference").hidden) return;
    for (const [side, run] of [["left", left], ["right", right]]) {
      const options = [...new Set([...runs.slice(0, MOST_OFFERED), run])].map(({ name }) => [name, name]);
      offer($(side), options, run.name).onchange = () => update({ [side]: $(side).value });
    }
    drawDifference(left, right);
  });
})();
