import { get } from "./api.js";
import { chart, key } from "./chart.js";
import { h } from "./dom.js";
import { counted, entry, latency, number, rate, span, sum } from "./format.js";
import { href } from "./links.js";
import { live } from "./live.js";
import { card, command, empty, gauges, heading, padded, stat, tabs } from "./parts.js";
import { ringCard, ringNotices } from "./ring.js";

const SPANS = ["5m", "15m", "1h"];

export function overviewPage({ signal, query }) {
  const chosen = SPANS.includes(query.span) ? query.span : SPANS[0];
  const choices = tabs("Time span", SPANS.map((each) => [each, href("", { span: each }), each === chosen]));
  async function load() {
    const [status, history] = await Promise.all([get("dashboard/status"), get("dashboard/history", { span: chosen })]);
    return { status, history };
  }
  return [
    heading("Overview", { actions: choices }),
    live(signal, load, overview, { longestPause: 4 }),
  ];
}

export function noHosts() {
  return empty("No hosts yet", "Load an inventory: a CSV file or a spreadsheet with a row for each host will do.",
    command(`ringyard import hosts.csv --url ${location.origin}`));
}

function overview({ status, history }) {
  const { capacity, used, states } = totals(status.replicas);
  const hosts = sum(Object.values(states));
  return [
    h("div.stack", ringNotices(status)),
    figures(status, history, states),
    ringCard(status),
    h("div.columns", rateCard(history), latencyCard(history)),
    card(["Capacity in use", hosts > 0 && h("a", { href: href("hosts") }, "Heat map")],
      hosts ? padded(gauges(used, capacity)) : noHosts()),
  ];
}

function totals(replicas) {
  function added(field) {
    const total = new Map();
    for (const [name, value] of replicas.flatMap((each) => Object.entries(each[field]))) {
      total.set(name, (total.get(name) ?? 0) + value);
    }
    return Object.fromEntries(total);
  }
  return { capacity: added("capacity"), used: added("used"), states: added("states") };
}

function figures({ replicas, queue, moving }, { last_minute: recent }, states) {
  const unready = Object.entries(states).filter(([state, count]) => state !== "ready" && count);
  return h("div.stats",
    stat("Ready hosts", number(entry(states, "ready", 0)),
      unready.map(([state, count]) => `${number(count)} ${state}`).join(", ") || `on ${counted(replicas.length, "replica")}`, href("hosts")),
    stat("Instances", number(Math.max(0, sum(replicas.map((each) => each.instances)) - moving)),
      moving ? `${number(moving)} of them moving` : "booked on hosts", href("requests")),
    stat("Waiting", queue ? number(queue.depth) : "–",
      queue ? (queue.depth ? `the oldest for ${span(queue.oldest_seconds)}` : "the queue is empty") : "the coordinator is silent", href("queue")),
    stat("Requests placed", rate(recent.placed), "over the last minute"),
    stat("Median latency", recent.p50 == null ? "–" : latency(recent.p50),
      recent.p99 == null ? "no request in the last minute" : `99% within ${latency(recent.p99)}`));
}

function chartCard(title, history, lines, format, leastTop) {
  const drawn = lines.map(([name, field, colour], index) => ({ name, colour, values: history[field], filled: !index }));
  return card([title, drawn.map(({ colour, name }) => key(colour, name))], chart(title, history.times, drawn, format, leastTop));
}

function rateCard(history) {
  const lines = [["placed", "placed", "series-0"], ["refused", "refused", "bad-fill"], ["kicks", "kicks", "series-2"], ["escalations", "escalations", "series-1"]];
  return chartCard("Requests a second", history, lines, rate, 1);
}

function latencyCard(history) {
  return chartCard("Latency", history, [["median", "p50", "series-0"], ["99th percentile", "p99", "series-3"]], latency, 0.002);
}
