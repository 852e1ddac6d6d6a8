// The plots. Each function fills one element with Plotly.
"use strict";

const PALETTE = ["#2563c9", "#e0711a", "#2e9160", "#cf3a4a", "#8456c4", "#8b5e46", "#d257a5", "#139bb0", "#9a9a1e", "#44505f"];
const GREY = "#b4bcc7";
const FEW = 5; // up to this many runs, a plot has room for raw values and intervals

const colourOf = (run) => PALETTE[run.row] ?? GREY;

// Plotly reads a little HTML and %{...} in labels.
const literal = (text) => String(text).replace(/[&<>%]/g, (character) => `&#${character.charCodeAt(0)};`);

function draw(target, traces, { xaxis, yaxis, ...layout }) {
  const axis = { gridcolor: "#edf0f3", zeroline: false, automargin: true, exponentformat: "e" };
  const common = { margin: { l: 44, r: 8, t: 8, b: 30 }, showlegend: false, hovermode: "closest" };
  const font = { family: "system-ui, sans-serif", size: 11 };
  const buttons = [["zoom2d", "pan2d", "resetScale2d", "toImage"]]; // none that would send data anywhere
  Plotly.react(
    target,
    traces,
    { ...common, font, xaxis: { ...axis, ...xaxis }, yaxis: { ...axis, ...yaxis }, ...layout },
    { responsive: true, displaylogo: false, modeBarButtons: buttons },
  );
}

// An exponential moving average, corrected so that it does not start at zero.
function smoothed(values, weight) {
  let total = 0;
  let count = 0;
  return values.map((value) => (total = total * weight + value) / (count = count * weight + 1));
}

function drawCurves(target, metric, runs, { smoothing, logScale }) {
  const logged = runs.filter((run) => Object.hasOwn(run.curves, metric));
  const traces = logged.toReversed().flatMap((run) => { // the best is drawn last, on top
    const { axis, values } = run.curves[metric];
    const color = colourOf(run);
    const sparse = metric.startsWith("eval_") && values.length < 30;
    const weight = sparse ? 0 : smoothing;
    const line = {
      x: run.axes[axis],
      y: smoothed(values, weight),
      mode: sparse || values.length === 1 ? "lines+markers" : "lines",
      line: { color, width: color === GREY ? 1 : 2 },
      marker: { size: color === GREY ? 3 : 6 },
      hovertemplate: `${literal(`${run.label} ${run.values}`)}<br>step %{x}: %{y:.4g}<extra></extra>`,
    };
    if (logged.length > FEW) return [line];
    const [low, high] = ["low", "high"].map((end) => run.curves[`${metric}/ci_${end}`]);
    if (sparse && low?.axis === axis && high?.axis === axis) {
      const [arrayminus, array] = [low, high].map((end) => values.map((value, at) => Math.abs(end.values[at] - value)));
      line.error_y = { array, arrayminus, color, thickness: 1, width: 3 };
    }
    const raw = { x: line.x, y: values, mode: "lines", line: { color, width: 1 }, opacity: 0.25, hoverinfo: "skip" };
    return weight ? [raw, line] : [line];
  });
  draw(target, traces, { xaxis: { title: { text: "step", standoff: 4 } }, yaxis: { type: logScale ? "log" : "linear" } });
}

function drawSetting(target, key, runs, objective) {
  const scored = runs.filter((run) => run.score !== null && Object.hasOwn(run.settings, key));
  const values = scored.map((run) => run.settings[key]);
  const numeric = values.every((value) => typeof value === "number");
  const wide = numeric && Math.min(...values) > 0 && Math.max(...values) >= 20 * Math.min(...values);
  const labels = numeric ? values : values.map((value) => (typeof value === "string" ? value : JSON.stringify(value)));
  const trace = {
    x: numeric ? values : labels.map(literal),
    y: scored.map((run) => run.score),
    text: scored.map((run) => `${literal(run.label)}, step ${run.step}`),
    mode: "markers",
    marker: {
      size: 9,
      color: scored.map(colourOf),
      symbol: scored.map((run) => (run.stopped ? "circle-open" : "circle")),
      line: { width: scored.map((run) => (run.stopped ? 2 : 0)) },
    },
    hovertemplate: "%{text}<br>%{y:.4g}<extra></extra>",
  };
  const xaxis = { type: wide ? "log" : numeric ? "linear" : "category" };
  const distinct = [...new Set(labels)];
  if (!numeric) {
    xaxis.tickvals = distinct.map(literal);
    xaxis.ticktext = distinct.map((label) => literal(label.length > 20 ? `…${label.slice(-19)}` : label));
  } else if (distinct.length <= 6) {
    Object.assign(xaxis, { tickvals: distinct, ticktext: distinct.map(String) });
  } else if (wide) {
    Object.assign(xaxis, { dtick: 1, tickformat: "~g" });
  }
  draw(target, [trace], { xaxis, yaxis: { title: { text: literal(objective) } } });
}

function drawTime(target, runs, describe) {
  const longest = Math.max(...runs.map((run) => run.seconds));
  const [unit, size] = longest > 7200 ? ["hours", 3600] : longest > 300 ? ["minutes", 60] : ["seconds", 1];
  const phases = [...new Set(runs.flatMap((run) => Object.keys(run.phases)))];
  const places = runs.map((_, place) => place);
  const traces = phases.map((phase, index) => ({
    type: "bar",
    orientation: "h",
    name: literal(phase),
    y: places,
    x: runs.map((run) => (run.phases[phase] ?? 0) / size),
    marker: { color: phase === "other" ? GREY : PALETTE[index % PALETTE.length] },
    hovertemplate: `${literal(phase)}: %{x:.3g} ${unit}<extra></extra>`,
  }));
  const annotations = runs.map((run, y) => (
    { x: run.seconds / size, y, text: describe(run), showarrow: false, xanchor: "left", xshift: 4 }
  ));
  target.style.height = `${120 + 18 * runs.length}px`;
  draw(target, traces, {
    barmode: "stack",
    annotations,
    showlegend: true,
    legend: { orientation: "h", traceorder: "normal", x: 0, y: 1, yanchor: "bottom" },
    margin: { l: 44, r: 8, t: 40, b: 40 },
    xaxis: { title: { text: unit }, range: [0, (1.25 * longest) / size] },
    yaxis: { tickvals: places, ticktext: runs.map((run) => literal(run.label)), range: [runs.length - 0.4, -0.6], ticklabelstandoff: 6 },
  });
}
