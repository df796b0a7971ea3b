// The filter's language: comparisons with a column, such as lr<0.01, and words to find in any cell.

const parseFilter = (() => {
  const COMPARISON = /^([^\s<>=!]*)\s*(<=|>=|!=|==|=|<|>)\s*/;
  const lower = (text) => text.toLowerCase();
  const squeezed = (text) => lower(text).replaceAll(" ", "");
  const firstWord = (text) => text.match(/^(?:\[[^\]]*\]|\S)*/)[0];
  const toNumber = (text) => (text.trim() ? Number(text.split("±")[0]) : NaN);

  function named(name, columns) {
    const exact = columns.filter((column) => lower(column.title) === name);
    return exact.length ? exact.slice(0, 1) : columns.filter((column) => lower(column.title).endsWith(`.${name}`));
  }

  // A value may hold spaces, so the longest one that the column shows goes before a mere word.
  function readValue(text, column, rows) {
    const shown = rows.map((row) => lower(column.cell(row)[0]));
    const found = shown.filter((value) => text.startsWith(value) && /^,?(\s|$)/.test(text.slice(value.length)));
    return found.reduce((a, b) => (b.length > a.length ? b : a), firstWord(text).replace(/,$/, ""));
  }

  function comparison(column, operator, value) {
    const bound = toNumber(value);
    return (row) => {
      const [text, number] = column.cell(row);
      const equal =
        squeezed(text) === squeezed(value) ||
        (number !== undefined && [number, toNumber(text)].includes(bound)) ||
        (column.kind === "state" && text.match(/[a-z]+/g).includes(value));
      const [less, more] = [!equal && number < bound, !equal && number > bound];
      return { "=": equal, "==": equal, "!=": !equal, "<": less, ">": more, "<=": less || equal, ">=": more || equal }[operator];
    };
  }

  // The first term of the text: how long it is, and either its test or a hint.
  function readTerm(text, columns, rows) {
    const word = firstWord(text);
    const sought = word.replace(/(.),$/, "$1");
    const search = {
      length: word.length,
      test: (row) => columns.some((column) => lower(column.cell(row)[0]).includes(sought)),
    };
    const [head, name, operator] = text.match(COMPARISON) ?? [];
    if (!head) return search;
    const [column, ...others] = named(name, columns);
    const rest = text.slice(head.length);
    const value = column ? readValue(rest, column, rows) : firstWord(rest);
    const length = head.length + value.length;
    const hint =
      (!column && `"${name}" is no column. The columns are ${columns.map((c) => c.title).join(", ")}.`) ||
      (others.length && `"${name}" may be ${[column, ...others].map((c) => c.title).join(" or ")}.`) ||
      (!value && `A value must follow "${name}${operator}".`) ||
      (/[<>]/.test(operator) && Number.isNaN(toNumber(value)) && `"${operator}" needs a number, not "${value}".`);
    const test = hint ? null : comparison(column, operator, value);
    // A run's name, such as lr=0.1_seed=0, only looks like a comparison.
    if ((hint || (value.includes("=") && !rows.some(test))) && value && rows.some(search.test)) return search;
    return { length, test, hint };
  }

  return (filter, columns, rows) => {
    const terms = [];
    for (let text = lower(filter).trim(); text; text = text.slice(terms.at(-1).length).replace(/^,?\s*/, "")) {
      terms.push(readTerm(text, columns, rows));
    }
    return { tests: terms.map((t) => t.test).filter(Boolean), hints: terms.map((t) => t.hint).filter(Boolean) };
  };
})();
