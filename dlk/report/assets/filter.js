// The filter's language: comparisons with a column, such as lr<0.01, and words to find in any cell.

const parseFilter = (() => {
  const COMPARISON = /^([^\s<>=!]*)\s*(<=|>=|!=|==|=|<|>)\s*/;
  // A word, which goes on after a comma and a space if a number follows: 0.01, 0.003.
  const LISTED = /^(?:\[[^\]]*\]|, (?=[-.\d][-+.\de]*(?:[,\s]|$))|\S)*/;
  const lower = (text) => text.toLowerCase();
  const squeezed = (text) => lower(text).replaceAll(" ", "");
  const firstWord = (text) => text.match(/^(?:\[[^\]]*\]|\S)*/)[0];
  const toNumber = (text) => (text.trim() ? Number(text.split("±")[0]) : NaN);

  function named(name, columns) {
    const names = (column) => [column.title, column.label ?? column.title].map(lower);
    const exact = columns.filter((column) => names(column).includes(name));
    return exact.length ? exact.slice(0, 1) : columns.filter((column) => names(column)[1].endsWith(`.${name}`));
  }

  // The numbers of a list, as `hidden` shows [64, 32], or the number of a plain cell.
  const numbersIn = ([text, number]) =>
    number !== undefined ? [number, toNumber(text)] : /^\[.*\]$/.test(text) ? text.slice(1, -1).split(",").map(toNumber) : [];
  const runNames = (row) => (row.runs ?? [row]).map((run) => lower(run.name));

  // A value may hold spaces, so the longest one that the column shows goes before a mere word.
  function readValue(text, column, rows) {
    const shown = rows.map((row) => lower(column.cell(row)[0]));
    const found = shown.filter((value) => text.startsWith(value) && /^,?(\s|$)/.test(text.slice(value.length)));
    return found.reduce((a, b) => (b.length > a.length ? b : a), text.match(LISTED)[0].replace(/,$/, ""));
  }

  // The values of `lr=0.01,0.003`. The commas inside a list are its own.
  const alternatives = (value) => value.match(/(?:\[[^\]]*\]|[^,])+/g) ?? [];

  function comparison(column, operator, value) {
    const bound = toNumber(value);
    const wanted = [value, ...alternatives(value)];
    return (row) => {
      const cell = column.cell(row);
      const numbers = numbersIn(cell);
      const number = cell[1] ?? (numbers.length === 1 ? numbers[0] : undefined);
      const equal = wanted.some(
        (each) =>
          squeezed(cell[0]) === squeezed(each) ||
          numbers.includes(toNumber(each)) ||
          (column.kind === "state" && cell[0].match(/[a-z]+/g).includes(each)),
      );
      const [less, more] = [!equal && number < bound, !equal && number > bound];
      return { "=": equal, "==": equal, "!=": !equal, "<": less, ">": more, "<=": less || equal, ">=": more || equal }[operator];
    };
  }

  // A word means the narrowest thing that it matches: a run, a searched number, a score, any text.
  function search(word, columns, rows) {
    const hasNumber = (kind) => (row) =>
      columns.some((column) => column.kind === kind && numbersIn(column.cell(row)).includes(toNumber(word)));
    const hasText = (row) => columns.some((column) => lower(column.cell(row)[0].split(" ± ")[0]).includes(word));
    const inName = (row) => runNames(row).some((name) => name.includes(word));
    const numeric = Number.isNaN(toNumber(word)) ? [] : [hasNumber("value"), hasNumber("metric")];
    const tests = [...numeric, (row) => runNames(row).includes(word), hasText, inName];
    return tests.find((test) => rows.some(test)) ?? null;
  }

  // The first term of the text: how long it is, and its test, a hint or both.
  function readTerm(text, columns, rows) {
    const word = firstWord(text);
    const [head, name, operator] = text.match(COMPARISON) ?? [];
    const found = () => search(word.replace(/(.),$/, "$1"), columns, rows);
    if (["and", "&&", "&"].includes(word)) return { length: word.length };
    if (["or", "||"].includes(word)) {
      return { length: word.length, hint: `"${word}" is left out, as every term must hold. For either of two values, write name=1,2.` };
    }
    if (!head) return { length: word.length, test: found() ?? (() => false) };
    const [column, ...others] = named(name, columns);
    const rest = text.slice(head.length);
    const value = column ? readValue(rest, column, rows) : firstWord(rest);
    const length = head.length + value.length;
    const mistake =
      (!column && `"${name}" is no column. The columns are ${columns.map((c) => c.title).join(", ")}.`) ||
      (others.length && `"${name}" may be ${[column, ...others].map((c) => c.title).join(" or ")}.`) ||
      (!value && `A value must follow "${name}${operator}".`) ||
      (/[<>]/.test(operator) && Number.isNaN(toNumber(value)) && `"${operator}" needs a number, not "${value}".`);
    const test = mistake ? null : comparison(column, operator, value);
    if (test && rows.some(test)) return { length, test };
    // A run's name, such as lr=0.1_seed=0, only looks like a comparison.
    const asWord = value && (mistake || value.includes("=")) && word.length >= length && found();
    if (asWord && (value.includes("=") || rows.some((row) => runNames(row).includes(word)))) return { length: word.length, test: asWord };
    if (mistake) return { length, hint: `Left out of the filter: ${mistake}` };
    const shown = [...new Set(rows.map((row) => column.cell(row)[0]))];
    return { length, test, hint: `No row has ${head}${value}. The values are ${shown.slice(0, 8).join(", ")}${shown.length > 8 ? " and more" : ""}.` };
  }

  return (filter, columns, rows) => {
    const terms = [];
    // The short form of a range, 1<a<3, is two comparisons.
    const spelled = lower(filter).replace(/(^|\s)([-+.\de]*\d)\s*<(=?)\s*([^\s<>=]+)\s*(?=<)/g, "$1$4>$3$2 $4");
    for (let text = spelled.trim(); text; text = text.slice(terms.at(-1).length).replace(/^,?\s*/, "")) {
      terms.push(readTerm(text, columns, rows));
    }
    return { tests: terms.map((t) => t.test).filter(Boolean), hints: terms.map((t) => t.hint).filter(Boolean) };
  };
})();
