// The page's one state. Controls change it through update(), and every part is drawn from it.

const report = JSON.parse($("data").textContent);
// A row's key names it in the state: "s3" is a setting, and "r3" a run.
for (const stage of report.stages) {
  stage.settings.forEach((setting, index) => {
    Object.assign(setting, { setting: index, key: `s${index}`, runs: [], curves: stage.curves[index] });
  });
  stage.runs.forEach((run, index) => {
    run.key = `r${index}`;
    stage.settings[run.setting].runs.push(run);
  });
}
const rowOf = (key) => (key[0] === "s" ? data.settings : data.runs)[Number(key.slice(1))];
const shortName = (label) => (Object.hasOwn(data.short, label) ? data.short[label] : label);

const FIRST_ROWS = 10;
const SELECTION = ["stage", "group", "filter", "perRun"];

// A null leaves the choice to the part that draws it.
const freshState = (stage) => ({
  stage, group: null, filter: "", perRun: false, sort: null, shown: FIRST_ROWS,
  chosen: null, ticked: null, wholeRange: false, curveX: null, panels: [], heatX: null, heatY: null, left: null, right: null,
});

let state = {};
let data; // the stage on show
let selection; // what its SELECTION leaves of it
const parts = [];

// Have `draw` called whenever the selection, or one of these other keys of the state, changes.
const part = (keys, draw) => parts.push({ keys: [...SELECTION, ...keys], draw });

function update(change) {
  const changed = Object.keys(change).filter((key) => change[key] !== state[key]);
  const isAffected = (keys) => keys.some((key) => changed.includes(key));
  state = { ...state, ...change };
  data = report.stages[state.stage];
  if (isAffected(SELECTION)) selection = select();
  const focused = document.activeElement.id;
  for (const { keys, draw } of parts) if (isAffected(keys)) draw();
  if (focused) $(focused)?.focus({ preventScroll: true });
  remember();
}

function select() {
  const columns = tableColumns();
  const every = state.perRun ? data.runs : data.settings;
  const { tests, hints } = parseFilter(state.filter, columns, every);
  const isInGroup = (row) => state.group === null || data.settings[row.setting].ranking === state.group;
  const rows = every.filter((row) => isInGroup(row) && tests.every((test) => test(row)));
  const passed = new Set(rows.map((row) => row.setting));
  const settings = data.settings.filter((setting) => passed.has(setting.setting));
  const runs = state.perRun ? rows : data.runs.filter((run) => passed.has(run.setting));
  const hidesRuns = runs.length < data.runs.filter((run) => passed.has(run.setting)).length;
  // Scores are comparable within one ranking only, so the charts of scores show one.
  const ranking = data.rankings[settings[0]?.ranking ?? 0];
  const comparable = settings.filter((setting) => data.rankings[setting.ranking] === ranking);
  return { columns, hints, rows, settings, runs, hidesRuns, ranking, comparable };
}

// Back and Reload return to the same view. A report written anew has other rows, and starts afresh.
const remember = () => history.replaceState({ written: report.written, state }, "");
addEventListener("hashchange", remember);
addEventListener("popstate", remember);
addEventListener("DOMContentLoaded", () => {
  const isKnown = history.state?.written === report.written;
  update(isKnown ? history.state.state : freshState(report.stages.length - 1));
});
