// History: each tenant's use over time, and the requests that have ended.

import { get, getAll } from "./api.js";
import { chart, key } from "./chart.js";
import { h } from "./dom.js";
import { amount, entry, inUsualOrder, plain, sentence, span, sum } from "./format.js";
import { href } from "./links.js";
import { live } from "./live.js";
import { ago, badge, card, clipped, empty, failure, heading, notice, pager, period, table, tabs, wrapped } from "./parts.js";
import { causeTitle } from "./request_parts.js";

const SPANS = { "1h": 3600, "1d": 86_400, "7d": 604_800, "30d": 2_592_000 };
const STEPS = 12, MOST_LINES = 6, PAGE = 50;
const LONGEST_PAUSE = 600; // Each step of the chart makes the database sum every request that ran in it.

export function historyPage({ signal, query }) {
  const { tenant, cursor } = query;
  const seconds = entry(SPANS, query.span, SPANS["1d"]);
  const link = (changes) => href("history", { ...query, cursor: null, ...changes });
  const ended = () => get("v1/history", { tenant, cursor, since: stamp(Date.now() / 1000 - seconds), limit: PAGE });
  const failed = (problem) => (problem.status === 404 ? card(null, empty("History is off", sentence(problem.message))) : failure(problem));
  return [
    heading(tenant ? `History of ${tenant}` : "History", {
      trail: tenant && { href: link({ tenant: null }), text: "All tenants" },
      actions: tabs("Time span", Object.keys(SPANS).map((each) => [each, link({ span: each }), SPANS[each] === seconds])),
    }),
    live(signal, () => meanUse(tenant, seconds), (use) => useCard(use, query.resource, link), { seconds: Math.min(seconds / 60, LONGEST_PAUSE), longestPause: LONGEST_PAUSE, failed }),
    live(signal, ended, (page) => [gaps(page.coverage), endedCard(page, cursor, link)], { seconds: 10, failed: (problem) => problem.status !== 404 && failure(problem) }),
  ];
}

const stamp = (seconds) => new Date(seconds * 1000).toISOString();

/** The accounts of each step of the span. They are asked for in turn, to spare the database. */
async function meanUse(tenant, seconds) {
  const [now, step] = [Date.now() / 1000, seconds / STEPS];
  const times = Array.from({ length: STEPS }, (_, index) => now - (STEPS - 1 - index) * step);
  const accounts = [];
  for (const end of times) {
    const found = await getAll("v1/accounting", { tenant, since: stamp(end - step), until: stamp(end) });
    accounts.push(new Map(found.map((each) => [each.tenant, each.seconds])));
  }
  return { times, step, accounts };
}

function useCard({ times, step, accounts }, chosen, link) {
  const resources = inUsualOrder(accounts.flatMap((each) => [...each.values()].flatMap(Object.keys)));
  if (!resources.length) return card("Use", empty("No use", "Nothing was held in this span."));
  const resource = resources.includes(chosen) ? chosen : resources[0];
  const tenants = [...new Set(accounts.flatMap((each) => [...each.keys()]))]
    .map((name) => ({ name, values: accounts.map((each) => entry(each.get(name), resource, 0) / step) }))
    .sort((a, b) => sum(b.values) - sum(a.values));
  const lines = tenants.slice(0, MOST_LINES).map((each, index) => ({ ...each, colour: `series-${index}` }));
  const format = (value) => amount(resource, value < 100 ? Number(value.toPrecision(3)) : Math.round(value));
  return card([`Use of ${resource}`, tabs("Resource", resources.map((each) => [each, link({ resource: each }), each === resource]))],
    chart(`Use of ${resource}`, times, lines, format, 0.002),
    table([...lines, ...tenants.slice(MOST_LINES)], {
      Tenant: ({ name, colour }) => key(colour ?? "edge", h("a", { href: link({ tenant: name }) }, name)),
      "Mean#": ({ values }) => format(sum(values) / STEPS),
      [`${resource} × hours#`]: ({ values }) => format((sum(values) * step) / 3600),
    }),
    h("div.foot", `Each point is the mean of the ${span(step)} before it.`, tenants.length > MOST_LINES && ` The ${MOST_LINES} largest are drawn.`));
}

function gaps({ gaps: found }) {
  return found.length > 0 && notice("warn", "Requests and use may be missing", found.map((gap) => h("p", period(gap.since, gap.until), `: ${plain(gap.cause)}`)));
}

function endedCard({ items, next }, cursor, link) {
  const waits = ({ waited }) => Object.entries(waited).map(([code, seconds]) => `${span(seconds)} (${causeTitle(code)})`).join(", ");
  return card("Requests that have ended",
    items.length ? table(items, {
      Request: (each) => clipped(each.id),
      Tenant: (each) => clipped(each.tenant),
      Outcome: (each) => h("div.chips", badge(each.outcome), h("small.muted", plain(each.cause))),
      Waited: (each) => wrapped(waits(each)),
      "Ran#": ({ runs }) => runs.length > 0 && span(sum(runs.map((run) => Date.parse(run.ended_at) - Date.parse(run.placed_at))) / 1000),
      Ended: (each) => ago(each.ended_at),
    }) : empty("None", "No request ended in this span."),
    pager("Newest first", cursor && link({}), next && link({ cursor: next })));
}
