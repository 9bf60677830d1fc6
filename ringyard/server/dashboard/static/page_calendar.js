// The calendar: each reservation on a timeline that starts now.

import { getAll } from "./api.js";
import { key } from "./chart.js";
import { h } from "./dom.js";
import { counted, entry, moment, selector, span } from "./format.js";
import { href } from "./links.js";
import { live } from "./live.js";
import { badge, card, command, empty, heading, period, tabs } from "./parts.js";

const DAYS = { "1d": 1, "7d": 7, "30d": 30, "90d": 90 };
const DAY_MS = 86_400_000;
const MOST_REPEATS = 200;

export function calendarPage({ signal, query }) {
  const days = entry(DAYS, query.span, 7);
  return [
    heading("Calendar", {
      about: "Maintenance windows, loans and advance reservations, in your local time.",
      actions: tabs("Time span", Object.keys(DAYS).map((each) => [each, href("calendar", { span: each }), DAYS[each] === days])),
    }),
    live(signal, () => getAll("v1/reservations"), (all) => timeline(all, Date.now(), days * DAY_MS), { seconds: 10 }),
  ];
}

function timeline(reservations, now, length) {
  if (!reservations.length) {
    return card(null, empty("No reservations", "A reservation keeps hosts for some tenants for a time, or for nobody.",
      command("ringyard reserve switch --where rack=b0 --start +2h --for 4h")));
  }
  const begins = (each) => (each.next_start ? Date.parse(each.next_start) : Infinity);
  return card(["Reservations", [key("warn-fill", "maintenance"), key("series-0", "for tenants")]],
    h("div.timeline",
      h("div.axis", h("span", "now"), [0.5, 1].map((share) => h("span", moment(now + share * length)))),
      reservations.toSorted((a, b) => begins(a) - begins(b)).map((each) => [
        description(each),
        h("div.track", { class: each.tenants.length ? "accent" : "warn" }, shares(each, now, length).map(([from, to]) =>
          h("span", { style: { left: `${from * 100}%`, width: `${(to - from) * 100}%` } }))),
      ])));
}

function description({ name, state, where, count, tenants, reason, every, ...times }) {
  const hosts = h("a", { href: href("hosts", { where: selector(where) }) }, selector(where) || "every host");
  return h("div.entry",
    h("div.chips", h("b", name), badge(state)),
    h("small", count && `${counted(count, "host")} of `, hosts, tenants.length ? ` for ${tenants.join(", ")}` : " for maintenance", reason && `: ${reason}`),
    h("small.muted", period(times.next_start ?? times.start, times.next_end ?? times.end), every && `, every ${span(every)}`));
}

/** Where each of its times begins and ends, as shares of the timeline. */
function shares({ next_start: start, next_end: end, every }, now, length) {
  if (!start) return [];
  const [from, to] = [Date.parse(start), end ? Date.parse(end) : Infinity].map((at) => (at - now) / length);
  const step = (every * 1000) / length;
  const count = every ? Math.ceil((1 - from) / step) : Number(from < 1);
  const times = count > MOST_REPEATS ? [[from, 1]] : Array.from({ length: count }, (_, index) => [from + index * step, to + index * step]);
  return times.map(([left, right]) => [Math.max(left, 0), Math.min(right, 1)]);
}
