// The leaderboard, and the controls that choose its rows.

// The state and the score come first, so that no screen is too narrow for them.
function tableColumns() {
  const { perRun } = state;
  const rank = (row) => {
    const place = data.settings[row.setting].rank;
    return place && row.state === "done" ? [String(place), place] : [""];
  };
  const ranking = (row) => [data.rankings[data.settings[row.setting].ranking].label];
  const [monitor, ...metrics] = data.metrics.map((title, i) => ({
    title, cell: (row) => row.metrics[i], kind: "metric", firstWay: data.modes[i] === "max" ? -1 : 1,
  }));
  const value = (label, i) => ({ title: shortName(label), label, cell: (row) => row.cells[i], kind: "value" });
  return [
    { title: perRun ? "setting" : "#", cell: rank, kind: "rank" },
    { title: "state", cell: (row) => [row.states], kind: "state" },
    monitor,
    ...(data.rankedApart ? [{ title: "ranking", cell: ranking }] : []),
    ...(perRun ? data.runColumns : data.columns).map(value),
    ...(perRun ? [] : [{ title: "n", cell: (row) => [String(row.n), row.n] }]),
    ...metrics,
    ...(perRun ? [{ title: "name", cell: (row) => [row.name] }] : []),
  ];
}

(() => {
  const MOST_EXPLAINED = 100;
  const isNarrow = matchMedia("(max-width: 600px)").matches;

  function sortedRows() {
    if (!state.sort) return selection.rows;
    const { cell } = selection.columns[state.sort.column];
    // Rows without a number go last, whichever way the rest are sorted.
    const order = (a, b) => cell(b).length - cell(a).length || state.sort.way * compareCells(cell(a), cell(b));
    return [...selection.rows].sort(order);
  }

  function heading({ title, label, firstWay = 1 }, column) {
    const way = state.sort?.column === column ? state.sort.way : 0;
    const onclick = () => update({ sort: { column, way: -way || firstWay } });
    const node = element("th", {}, element("button", { id: `sort-${column}`, title: label ?? "", onclick }, title));
    if (way) node.setAttribute("aria-sort", way > 0 ? "ascending" : "descending");
    return node;
  }

  function cellOf(row, { title, cell, kind }) {
    const [text] = cell(row);
    if (kind === "state") {
      const className = `state ${row.state}${row.state === "done" && text !== "done" ? " doubtful" : ""}`;
      return element("td", { className: "states", title: row.why ?? row.error ?? "" }, element("span", { className }, text));
    }
    if (kind === "rank") {
      const mark = row.rival ? [element("small", { title: "Within noise of the winner" }, " ≈")] : [];
      // On a phone this is the one column that stays in view, so there it also names the row.
      const who = isNarrow ? [element("small", { className: "who" }, clip(row.name ?? row.label, 60))] : [];
      return element("td", {}, text, ...mark, ...who);
    }
    if (kind !== "metric") return element("td", { title: text }, text);
    const [mean, sd] = text.split(" ± ");
    const className = title === data.rankings[data.settings[row.setting].ranking].monitor ? "monitor" : "";
    return element("td", { className }, mean, element("small", {}, sd ? ` ± ${sd}` : ""));
  }

  function drawRows() {
    const { columns } = selection;
    const rows = sortedRows().slice(0, state.shown);
    const ticked = tickedKeys();
    const line = (row, index) => {
      const box = element("input", {
        id: `tick-${index}`, type: "checkbox", title: "Draw its curves",
        checked: ticked.includes(row.key), onchange: () => toggleTick(row.key),
      });
      const cells = columns.map((column) => cellOf(row, column));
      return element("tr", { className: row.wins ? "wins" : "" }, element("td", {}, box), ...cells);
    };
    $("table").tHead.replaceChildren(element("tr", {}, element("th"), ...columns.map(heading)));
    $("table").tBodies[0].replaceChildren(...rows.map(line));
    $("more").hidden = rows.length === selection.rows.length;
    const total = counted(selection.rows.length, state.perRun ? "run" : "setting");
    const note = rows.some((row) => row.rival) ? " ≈ marks those that the test cannot tell from the winner." : "";
    $("count").textContent = rows.length ? `${rows.length} of ${total}.${note}` : "Nothing matches the filter.";
  }

  function drawControls() {
    offer($("stage"), report.stages.map(({ name }, index) => [index, name]), state.stage);
    $("stage").parentElement.hidden = !data.name;
    offer($("group"), [["", "all"], ...data.rankings.map(({ label }, index) => [index, label])], state.group ?? "");
    $("group").parentElement.hidden = data.rankings.length < 2;
    if ($("filter").value !== state.filter) $("filter").value = state.filter;
    $("filter").placeholder = `Filter: a word, or ${data.metrics[0]}<0.5`;
    $("per-run").checked = state.perRun;
    $("hint").hidden = !selection.hints.length;
    $("hint").textContent = selection.hints.join(" ");
    $("score-note").textContent = data.scoreNote;
  }

  // The settings that have a score and still cannot win by it.
  function drawOut() {
    const out = selection.settings.filter((setting) => setting.why);
    $("out").hidden = !out.length;
    $("out").firstChild.textContent = `${counted(out.length, "setting")} ruled out or held back`;
    const items = out.slice(0, MOST_EXPLAINED).map((s) => element("li", {}, `${s.label}: ${s.states} (${s.why})`));
    const more = out.length > items.length ? [element("li", {}, "Filter to reach the others.")] : [];
    $("out").lastChild.replaceChildren(...items, ...more);
  }

  function drawChosen() {
    const setting = data.settings[state.chosen];
    $("chosen").hidden = setting?.ranking !== state.group;
    if ($("chosen").hidden) return;
    const values = data.columns.map((label, i) => `${shortName(label)}=${setting.cells[i][0]}`).join(", ");
    const runs = setting.runs.map((run) => run.name).join(", ");
    $("chosen").replaceChildren(element("b", {}, values), element("br"), `${counted(setting.runs.length, "run")}: ${runs}`);
  }

  // The group stays as the stage changes, if the other stage has it, or a part or the whole of it.
  function changeStage(stage) {
    const ours = data.rankings[state.group]?.group ?? {};
    const shared = ({ group }) => Object.keys(group).filter((key) => Object.hasOwn(ours, key));
    const agrees = (ranking) => shared(ranking).length && shared(ranking).every((key) => ranking.group[key] === ours[key]);
    const group = report.stages[stage].rankings.findIndex(agrees);
    update({ ...freshState(stage), group: group < 0 ? null : group, perRun: state.perRun });
  }

  for (const button of document.querySelectorAll(".paper button")) {
    button.onclick = () => {
      const stage = report.stages.findIndex(({ name }) => (name ?? "") === button.dataset.stage);
      const { setting, ranking, key, runs } = report.stages[stage].settings[button.dataset.setting];
      update({ ...freshState(stage), group: ranking, chosen: setting, ticked: [key], left: runs[0].name });
      $("leaderboard").scrollIntoView();
    };
  }

  let typing;
  $("filter").onchange = () => update({ filter: $("filter").value });
  $("filter").oninput = () => {
    clearTimeout(typing);
    typing = setTimeout($("filter").onchange, 150);
  };
  $("stage").onchange = () => changeStage(Number($("stage").value));
  $("group").onchange = () => update({ group: $("group").value ? Number($("group").value) : null });
  $("per-run").onchange = () => update({ perRun: $("per-run").checked, sort: null });
  $("more").onclick = () => {
    const firstNew = state.shown;
    update({ shown: state.shown * 5 });
    $(`tick-${firstNew}`).focus();
  };
  part([], drawControls);
  part([], drawOut);
  part(["chosen"], drawChosen);
  part(["sort", "shown", "ticked"], drawRows);
})();
