// The page around the plots. Names and completions only ever become text nodes.
"use strict";

const GROUPS_PER_PAGE = 10;
const byId = (id) => document.getElementById(id);
const report = JSON.parse(byId("data").textContent);
const runs = report.runs;
const sum = (values) => values.reduce((total, value) => total + value, 0);
const figure = (value) => (typeof value === "number" ? String(Number(value.toPrecision(3))) : "–");
const count = (number, noun) => `${number.toLocaleString("en")} ${noun}${number === 1 ? "" : "s"}`;

function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

function groupBy(items, keyOf) {
  const groups = new Map();
  for (const item of items) groups.set(keyOf(item), [...(groups.get(keyOf(item)) ?? []), item]);
  return groups;
}

function swatch(run) {
  const made = element("span", { className: "swatch" });
  made.style.background = colourOf(run);
  return made;
}

function addChart(parent, title) {
  const plot = element("div", { className: "plot" });
  parent.append(element("div", {}, element("h3", {}, title), plot));
  return plot;
}

function cost(some) {
  const seconds = sum(some.map((run) => run.seconds));
  const time = seconds >= 3600 ? `${figure(seconds / 3600)} h` : seconds >= 60 ? `${figure(seconds / 60)} min` : `${figure(seconds)} s`;
  const known = some.filter((run) => run.gpuHours !== null);
  return known.length ? `${time}, ${figure(sum(known.map((run) => run.gpuHours)))} GPU hours` : time;
}

function showHeader() {
  document.title = byId("title").textContent = runs.length === 1 ? runs[0].name : `${count(runs.length, "run")} by ${report.objective}`;
  const parts = [count(sum(runs.map((run) => run.step)), "step"), runs.some((run) => run.seconds) && cost(runs)];
  byId("totals").textContent = [...parts, `rl-launch report of ${report.created.slice(0, 16).replace("T", " ")}`].filter(Boolean).join(" · ");
}

// Returns a function that gives the runs whose rows are ticked.
function showRanking(onChange) {
  const [header, ...rows] = report.table;
  const used = (_, column) => rows.some((row) => row[column]);
  const boxes = rows.map((row) => element("input", { type: "checkbox", checked: true, onchange: onChange, ariaLabel: `Plot ${row[1]}` }));
  const cells = (tag, row) => row.filter(used).map((cell) => element(tag, {}, cell));
  byId("caption").textContent = report.caption;
  byId("ranking").append(
    element("tr", {}, element("th", {}), ...cells("th", header)),
    ...rows.map((row, place) => element("tr", {}, element("td", {}, boxes[place], swatch({ row: place })), ...cells("td", row))),
  );
  byId("plot-all").textContent = `all ${rows.length}`;
  byId("choose").hidden = rows.length <= FEW;
  for (const [id, most] of [["plot-all", Infinity], ["plot-best", FEW], ["plot-none", 0]]) {
    byId(id).onclick = () => {
      boxes.forEach((box, place) => (box.checked = place < most));
      onChange();
    };
  }
  return () => runs.filter((run) => boxes[run.row].checked);
}

function showDiagnosis() {
  const all = runs.flatMap((run) => run.findings.map((finding) => ({ run, ...finding })));
  const className = (finding) => (finding.advice ? "finding alarm" : "finding");
  const line = ({ run, evidence }) => [runs.length > 1 ? element("b", {}, `${run.label}: `) : "", evidence];
  const advice = (text) => element("p", { className: "note" }, text ?? "");
  if (!all.length) byId("diagnosis").append(advice("Nothing stands out, or too few steps are logged to tell."));
  if (runs.length <= FEW) {
    byId("diagnosis").append(...all.map((one) => element("div", { className: className(one) }, ...line(one), advice(one.advice))));
    return;
  }
  for (const [label, alike] of groupBy(all, (one) => one.label.replace(/^\d+% /, "completions "))) {
    const summary = element("summary", {}, `${label}: ${count(alike.length, "run")}`);
    const byAdvice = [...groupBy(alike, (one) => one.advice)];
    const lines = byAdvice.flatMap(([text, some]) => [advice(text), ...some.map((one) => element("p", {}, ...line(one)))]);
    byId("diagnosis").append(element("details", { className: className(alike[0]) }, summary, ...lines));
  }
}

function showCurves() {
  const plots = new Map(report.leading.map((metric) => [metric, addChart(byId("curves"), metric)]));
  const chosen = showRanking(redraw);

  function redraw() {
    const options = { smoothing: Number(byId("smoothing").value), logScale: byId("log-scale").checked };
    const shown = chosen();
    const named = [...groupBy(shown, (run) => run.row).values()].filter(([run]) => colourOf(run) !== GREY);
    const entry = ([run, ...seeds]) => element(
      "span",
      {},
      swatch(run),
      seeds.length ? report.table[run.row + 1][1] : run.label,
      element("span", { className: "note" }, ` ${(run.values ?? "").replace(seeds.length ? /\bseed=\d+ ?/ : "", "")}`),
    );
    const others = shown.length - named.flat().length;
    byId("legend").replaceChildren(...(runs.length > 1 ? named.map(entry) : []), others ? entry([{ label: count(others, "other") }]) : "");
    byId("smoothing-value").value = options.smoothing.toFixed(2);
    for (const [metric, plot] of plots) drawCurves(plot, metric, shown, options);
  }

  const metrics = [...new Set(runs.flatMap((run) => Object.keys(run.curves)))].filter((name) => !name.includes("/ci_"));
  byId("add-metric").append(new Option("a metric", ""), ...metrics.sort().map((name) => new Option(name, name)));
  byId("add-metric").onchange = ({ target }) => {
    if (target.value && !plots.has(target.value)) plots.set(target.value, addChart(byId("curves"), target.value));
    redraw();
    plots.get(target.value)?.scrollIntoView({ block: "nearest" });
  };
  byId("smoothing").onchange = byId("log-scale").onchange = redraw;
  byId("thinned").hidden = !runs.some((run) => Object.values(run.curves).some((curve) => curve.thinned));
  redraw();
}

function showSettings() {
  byId("settings-section").hidden = !report.keys.length;
  const plots = report.keys.map((key) => addChart(byId("settings"), key));
  report.keys.forEach((key, index) => drawSetting(plots[index], key, runs, report.objective));
}

function showTime() {
  const timed = runs.filter((run) => run.seconds);
  byId("time-section").hidden = !timed.length;
  if (timed.length) drawTime(byId("time"), timed, (run) => cost([run]));
}

function marked(text, pattern) {
  const pieces = pattern ? text.split(pattern) : [text];
  return element("pre", {}, ...pieces.map((piece, index) => (index % 2 ? element("mark", {}, piece) : piece)));
}

function pictures(text, images = {}) {
  const shown = Object.entries(images).filter(([mark]) => text.includes(mark));
  shown.sort(([a], [b]) => text.indexOf(a) - text.indexOf(b));
  return shown.map(([mark, src]) => element("img", { src, alt: mark, title: mark }));
}

function transcript(answer, pattern, images) {
  if (!answer.turns) return [marked(answer.text, pattern)];
  return answer.turns.map(([role, text, note]) => element(
    "div",
    { className: role === "assistant" ? "turn" : "turn observation" },
    element("div", { className: "role" }, note ? `${role} · ${note}` : role),
    marked(text, pattern),
    ...pictures(text, images),
  ));
}

function groupCard({ run, group }, pattern) {
  const parts = [...new Set(group.answers.flatMap((answer) => Object.keys(answer.rewards ?? {})))];
  const columns = [
    ["reward", (answer) => answer.reward],
    ...(group.heldOut ? [] : [["advantage", (answer) => answer.advantage]]),
    ...parts.map((name) => [name, (answer) => answer.rewards?.[name]]),
  ];
  const flags = (answer) => [answer.truncated && "cut off", answer.error].filter(Boolean).join("; ");
  const rows = group.answers.toSorted((a, b) => (b.reward ?? -1e308) - (a.reward ?? -1e308)).map((answer) => element(
    "tr",
    {},
    ...columns.map(([, value]) => element("td", {}, figure(value(answer)))),
    element("td", {}, ...transcript(answer, pattern, group.images), element("div", { className: "flag" }, flags(answer))),
  ));
  const where = [runs.length > 1 && run.label, `step ${group.step}`, group.heldOut ? "held out" : `group ${group.group}`, group.source];
  const ending = element("summary", {}, `Prompt: ${group.prompt.length > 150 ? "…" : ""}${group.prompt.slice(-150)}`);
  return element(
    "div",
    { className: "group" },
    element("h3", {}, where.filter(Boolean).join(" · ")),
    element("details", { open: Boolean(pattern?.test(group.prompt)) }, ending, marked(group.prompt, pattern)),
    element(
      "div",
      { className: "beside" },
      ...pictures(group.prompt, group.images),
      element("table", {}, element("tr", {}, ...[...columns, ["completion"]].map(([name]) => element("th", {}, name))), ...rows),
    ),
  );
}

function showCompletions() {
  const all = runs.flatMap((run, index) => run.groups.map((group) => ({ run, index, group })));
  const kinds = {
    all: () => true,
    training: (group) => !group.heldOut,
    heldOut: (group) => group.heldOut,
    varied: (group) => new Set(group.answers.map((answer) => answer.reward)).size > 1,
    truncated: (group) => group.answers.some((answer) => answer.truncated),
    error: (group) => group.answers.some((answer) => answer.error),
  };

  function list(most) {
    const words = byId("search").value.trim();
    const pattern = words ? new RegExp(`(${words.replace(/[\\^$.*+?()[\]{}|]/g, "\\$&")})`, "i") : null;
    const texts = (group) => [group.prompt, ...group.answers.flatMap((answer) => [answer.text, answer.error ?? "", ...(answer.turns ?? []).map(([, text]) => text)])];
    const found = all
      .filter(({ index, group }) => ["", String(index)].includes(byId("run").value) && kinds[byId("kind").value](group))
      .filter(({ group }) => !pattern || texts(group).some((text) => pattern.test(text)))
      .sort((a, b) => a.index - b.index || (byId("oldest").checked ? 1 : -1) * (a.group.step - b.group.step));
    const sampled = runs.every((run) => run.hasAllGroups) ? "" : " This page holds a sample from along each run; completions.jsonl has the rest.";
    byId("found").textContent = `${found.length.toLocaleString("en")} of ${count(all.length, "group")}.${sampled}`;
    byId("groups").replaceChildren(...found.slice(0, most).map((one) => groupCard(one, pattern)));
    byId("more").hidden = found.length <= most;
    byId("more").onclick = () => list(most + GROUPS_PER_PAGE);
  }

  byId("completions-section").hidden = !all.length && runs.every((run) => run.hasAllGroups);
  byId("run").append(new Option("all", ""), ...runs.flatMap((run, index) => (run.groups.length ? new Option(run.label, index) : [])));
  for (const id of ["search", "run", "kind", "oldest"]) byId(id).oninput = () => list(GROUPS_PER_PAGE);
  list(GROUPS_PER_PAGE);
}

for (const namesakes of groupBy(runs, (run) => run.name).values()) {
  for (const run of namesakes) {
    run.label = namesakes.length > 1 ? `${run.name} ${run.id ?? ""}` : run.name;
    const values = Object.entries(run.settings).map(([key, value]) => `${key.split(".").at(-1)}=${typeof value === "string" ? value : JSON.stringify(value)}`).join(" ");
    run.values = values.length <= 48 ? values : "";
    run.seconds = sum(Object.values(run.phases));
  }
}
showHeader();
showDiagnosis();
showCurves();
showSettings();
showTime();
showCompletions();
