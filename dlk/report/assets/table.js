// The leaderboard, and the controls that choose its rows.

// The state and the score come first, so that no screen is too narrow for them.
function tableColumns() {
  const { perRun } = state;
  const rank = (row) => {
    const place = data.settings[row.setting].rank;
    return place && row.state === "done" ? [String(place), place] : [""];
  };
  const ranking = (row) => [data.rankings[data.settings[row.setting].ranking].label];
  const [monitor, ...metrics] = data.metrics.map((title, i) => ({ title, cell: (row) => row.metrics[i], kind: "metric" }));
  return [
    { title: perRun ? "setting" : "#", cell: rank, kind: "rank" },
    { title: "state", cell: (row) => [row.states], kind: "state" },
    monitor,
    ...(data.rankedApart ? [{ title: "ranking", cell: ranking }] : []),
    ...(perRun ? data.runColumns : data.columns).map((title, i) => ({ title, cell: (row) => row.cells[i] })),
    ...(perRun ? [] : [{ title: "n", cell: (row) => [String(row.n), row.n] }]),
    ...metrics,
    ...(perRun ? [{ title: "name", cell: (row) => [row.name] }] : []),
  ];
}

(() => {
  function sortedRows() {
    if (!state.sort) return selection.rows;
    const { cell } = selection.columns[state.sort.column];
    // Rows without a number go last, whichever way the rest are sorted.
    const order = (a, b) => cell(b).length - cell(a).length || state.sort.way * compareCells(cell(a), cell(b));
    return [...selection.rows].sort(order);
  }

  function heading({ title }, column) {
    const way = state.sort?.column === column ? state.sort.way : 0;
    const onclick = () => update({ sort: { column, way: -way || 1 } });
    const node = element("th", {}, element("button", { id: `sort-${column}`, onclick }, title));
    if (way) node.setAttribute("aria-sort", way > 0 ? "ascending" : "descending");
    return node;
  }

  function cellOf(row, { title, cell, kind }) {
    const [text] = cell(row);
    if (kind === "state") {
      const className = `state ${row.state}${row.doubtful ? " doubtful" : ""}`;
      return element("td", { className: "states" }, element("span", { className }, text));
    }
    if (kind === "rank" && row.rival) {
      return element("td", { title: "Within noise of the winner" }, text, element("small", {}, " ≈"));
    }
    if (kind !== "metric") return element("td", { title: text }, text);
    const [mean, sd] = text.split(" ± ");
    const className = title === data.rankings[data.settings[row.setting].ranking].monitor ? "monitor" : "";
    return element("td", { className }, mean, element("small", {}, sd ? ` ± ${sd}` : ""));
  }

  function drawRows() {
    const { columns } = selection;
    const rows = sortedRows().slice(0, state.shown);
    const ticked = tickedSettings();
    const line = (row, index) => {
      const box = element("input", {
        id: `tick-${index}`, type: "checkbox", title: "Draw its curves",
        checked: ticked.includes(row.setting), onchange: () => toggleTick(row.setting),
      });
      const cells = columns.map((column) => cellOf(row, column));
      return element("tr", { className: row.wins ? "wins" : "" }, element("td", {}, box), ...cells);
    };
    $("table").tHead.replaceChildren(element("tr", {}, element("th"), ...columns.map(heading)));
    $("table").tBodies[0].replaceChildren(...rows.map(line));
    $("more").hidden = rows.length === selection.rows.length;
    const total = counted(selection.rows.length, state.perRun ? "run" : "setting");
    const note = rows.some((row) => row.rival) ? " ≈ marks those within noise of the winner." : "";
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
    $("hint").textContent = `Left out of the filter: ${selection.hints.join(" ")}`;
    $("score-note").textContent = data.scoreNote;
  }

  let typing;
  $("filter").onchange = () => update({ filter: $("filter").value });
  $("filter").oninput = () => {
    clearTimeout(typing);
    typing = setTimeout($("filter").onchange, 150);
  };
  $("stage").onchange = () => update(freshState(Number($("stage").value)));
  $("group").onchange = () => update({ group: $("group").value ? Number($("group").value) : null });
  $("per-run").onchange = () => update({ perRun: $("per-run").checked, sort: null });
  $("more").onclick = () => {
    const firstNew = state.shown;
    update({ shown: state.shown * 5 });
    $(`tick-${firstNew}`).focus();
  };
  part([], drawControls);
  part(["sort", "shown", "ticked"], drawRows);
})();
