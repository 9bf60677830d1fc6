// A line chart over time. A null value is a gap.

import { h, svg } from "./dom.js";
import { moment } from "./format.js";
import { hideTip, showTip } from "./overlays.js";

const SIZE = 100;
const LONGEST_UNDATED_SECONDS = 43_200;

export const dot = (colour) => h("span.dot", { style: { "--colour": `var(--${colour})` } });
export const key = (colour, text) => h("span.key", dot(colour), text);

/** `times` are in seconds. Each of `lines` has a name, a colour, values, and perhaps `filled`. */
export function chart(title, times, lines, format, leastTop) {
  const top = roundUp(Math.max(leastTop, ...lines.flatMap((line) => line.values.map((value) => value ?? 0))));
  const x = (index) => ((index / (times.length - 1)) * SIZE).toFixed(2);
  const y = (value) => (SIZE - (value / top) * SIZE).toFixed(2);
  const dated = times.at(-1) - times[0] > LONGEST_UNDATED_SECONDS;
  const clock = (index, timeStyle) => (dated ? moment(times[index] * 1000) : new Date(times[index] * 1000).toLocaleTimeString([], { timeStyle }));

  function drawn({ colour, values, filled }) {
    const runs = unbrokenRuns(values).map((run) => ({ run, d: run.map((at) => `${x(at)} ${y(values[at])}`).join("L") }));
    const area = ({ run, d }) => `M${d}V${SIZE}H${x(run[0])}z`;
    return svg("g", { style: { "--colour": `var(--${colour})` } },
      filled && svg("path.area", { d: runs.map(area).join("") }),
      svg("path.trace", { d: runs.map(({ d }) => `M${d}`).join("") }),
      svg("path.trace.lone", { d: runs.filter(({ run }) => run.length === 1).map(({ d }) => `M${d}h0`).join("") }));
  }

  function point(event) {
    const box = event.currentTarget.getBoundingClientRect();
    const index = Math.round(Math.min(Math.max((event.clientX - box.left) / box.width, 0), 1) * (times.length - 1));
    const reading = ({ name, colour, values }) => key(colour, `${name}: ${values[index] == null ? "none" : format(values[index])}`);
    showTip(event.clientX, event.clientY, h("b", clock(index, "medium")), lines.map(reading));
  }

  const peaks = lines.map(({ name, values }) => `${name} peaks at ${format(Math.max(0, ...values))}`).join(", ");
  return h("div.chart",
    h("div.scale", [top, top / 2, 0].map((value) => h("span", value ? format(value) : "0"))),
    svg("svg", { viewBox: `0 0 ${SIZE} ${SIZE}`, preserveAspectRatio: "none", role: "img",
      "aria-label": `${title}: ${peaks}`, onpointermove: point, onpointerleave: hideTip },
      [0, SIZE / 2, SIZE].map((at) => svg("line", { x1: 0, x2: SIZE, y1: at, y2: at })),
      lines.toReversed().map(drawn)),
    h("div.times", [0, times.length >> 1, times.length - 1].map((index) => h("span", clock(index, "short")))));
}

function roundUp(value) {
  const power = 10 ** Math.floor(Math.log10(value));
  return [1, 2, 3, 4, 6, 8, 10].find((factor) => factor * power >= value) * power;
}

function unbrokenRuns(values) {
  const runs = [];
  values.forEach((value, index) => {
    if (value == null) return;
    if (values[index - 1] == null) runs.push([]);
    runs.at(-1).push(index);
  });
  return runs;
}
