// The leaderboard: sorting, filtering, and ticking the settings whose curves are drawn.

const board = (() => {
  const FIRST_ROWS = 10;
  const FIRST_CURVES = 5;
  const state = { rows: [], ticked: new Set(), onFilter: [], onTick: [] };
  let sort = null;
  let shown = FIRST_ROWS;
  let hasChosen = false;

  function columns() {
    const perRun = $("per-run").checked;
    const rank = (row) => {
      const place = perRun ? data.settings[row.setting].rank : row.rank;
      return place && row.state === "done" ? [String(place), place] : [""];
    };
    const group = (row) => [String(data.settings[row.setting].group + 1)];
    return [
      { title: perRun ? "setting" : "#", cell: rank, isRank: true },
      ...(data.groups.length > 1 ? [{ title: "group", cell: group }] : []),
      ...(perRun ? data.runColumns : data.columns).map((title, i) => ({ title, cell: (row) => row.cells[i] })),
      ...data.metrics.map((title, i) => ({ title, cell: (row) => row.metrics[i], isMetric: true })),
      ...(perRun ? [] : [{ title: "n", cell: (row) => [String(row.n), row.n] }]),
      { title: "state", cell: (row) => [row.states], isState: true },
      ...(perRun ? [{ title: "name", cell: (row) => [row.name] }] : []),
    ];
  }

  // A term is a comparison with a column, such as lr<0.01, or else text to find in any cell.
  function matcher(term, all) {
    const [, name, operator, wanted] = term.match(/^(.+?)(<=|>=|!=|=|<|>)(.+)$/) ?? [];
    const title = (column) => column.title.toLowerCase();
    const column = all.find((c) => title(c) === name) ?? all.find((c) => title(c).endsWith(`.${name}`));
    if (!column) return (row) => all.some((c) => c.cell(row)[0].toLowerCase().includes(term));
    return (row) => {
      const [text, number] = column.cell(row);
      const bound = Number(wanted);
      const equal = number === bound || text.toLowerCase().replaceAll(" ", "") === wanted;
      return {
        "=": equal, "!=": !equal, "<": number < bound, ">": number > bound,
        "<=": number <= bound, ">=": number >= bound,
      }[operator];
    };
  }

  function select() {
    const all = columns();
    const text = $("filter").value.toLowerCase().replace(/\s*(<=|>=|!=|=|<|>)\s*/g, "$1");
    const tests = text.replaceAll(", ", ",").split(/\s+/).filter(Boolean).map((term) => matcher(term, all));
    const source = $("per-run").checked ? data.runs : data.settings;
    state.rows = source.filter((row) => tests.every((test) => test(row)));
    if (sort) {
      const { cell } = all[sort.column];
      // Rows without a number go last, whichever way the rest are sorted.
      state.rows.sort((a, b) => cell(b).length - cell(a).length || sort.way * compareCells(cell(a), cell(b)));
    }
    if (!hasChosen) {
      // One diverged curve would flatten all the others.
      const sound = state.rows.filter((row) => row.state !== "diverged");
      const leading = new Set((sound.length ? sound : state.rows).map((row) => row.setting));
      state.ticked = new Set([...leading].slice(0, FIRST_CURVES));
    }
    show();
    state.onTick.forEach((redraw) => redraw());
  }

  function heading(column, index) {
    const onclick = () => {
      sort = { column: index, way: sort?.column === index ? -sort.way : 1 };
      select();
      $("table").querySelectorAll("th button")[index].focus();
    };
    const node = element("th", {}, element("button", { onclick }, column.title));
    if (sort?.column === index) node.setAttribute("aria-sort", sort.way > 0 ? "ascending" : "descending");
    return node;
  }

  function cellOf(row, column) {
    const [text] = column.cell(row);
    if (column.isState) return element("td", {}, element("span", { className: `state ${row.state}` }, text));
    if (column.isRank && row.rival) {
      return element("td", { title: "Within seed noise of the winner" }, text, element("small", {}, " ≈"));
    }
    if (!column.isMetric) return element("td", { title: text }, text);
    const [mean, sd] = text.split(" ± ");
    const className = column.title === data.groups[data.settings[row.setting].group].monitor ? "monitor" : "";
    return element("td", { className }, mean, element("small", {}, sd ? ` ± ${sd}` : ""));
  }

  function tick(row) {
    const onchange = (event) => {
      hasChosen = true;
      state.ticked[event.target.checked ? "add" : "delete"](row.setting);
      if ($("per-run").checked) show();
      state.onTick.forEach((redraw) => redraw());
    };
    const checked = state.ticked.has(row.setting);
    return element("td", {}, element("input", { type: "checkbox", title: "Draw its curves", checked, onchange }));
  }

  function show() {
    const all = columns();
    const rows = state.rows.slice(0, shown);
    const line = (row) =>
      element("tr", { className: row.wins ? "wins" : "" }, tick(row), ...all.map((c) => cellOf(row, c)));
    $("table").tHead.replaceChildren(element("tr", {}, element("th"), ...all.map(heading)));
    $("table").tBodies[0].replaceChildren(...rows.map(line));
    $("more").hidden = rows.length === state.rows.length;
    const noun = $("per-run").checked ? "runs" : "settings";
    const note = rows.some((row) => row.rival) ? " ≈ marks those within seed noise of the winner." : "";
    $("count").textContent = state.rows.length
      ? `${rows.length} of ${state.rows.length} ${noun}.${note} The filter applies to the charts too.`
      : "Nothing matches the filter.";
  }

  function refresh() {
    select();
    state.onFilter.forEach((redraw) => redraw());
  }

  let typing;
  $("filter").oninput = () => {
    clearTimeout(typing);
    typing = setTimeout(refresh, 150);
  };
  $("per-run").onchange = () => {
    sort = null;
    refresh();
  };
  $("more").onclick = () => {
    shown *= 5;
    show();
  };
  addEventListener("DOMContentLoaded", refresh);
  return state;
})();
