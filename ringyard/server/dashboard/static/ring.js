// The ring: each replica's slice and state, and what has happened to the membership.

import { dot } from "./chart.js";
import { h, svg } from "./dom.js";
import { amount, counted, entry, inUsualOrder, number, percent, sum } from "./format.js";
import { href } from "./links.js";
import { ago, badge, bar, card, notice, table } from "./parts.js";

const COLOURS = 6;
const RADIUS = 74, THICKNESS = 24, GAP = 0.8;
const LEAST_LABELLED_SHARE = 0.06, LONGEST_LABEL = 4;
const RECENT_SECONDS = 60;

/** The share in use of the replica's fullest resource, and that resource. */
function fullest({ capacity, used }) {
  const shares = inUsualOrder(Object.keys(capacity)).map((name) => [capacity[name] ? entry(used, name, 0) / capacity[name] : 0, name]);
  return shares.reduce((most, each) => (each[0] > most[0] ? each : most), shares[0] ?? [0, ""]);
}

function figure(replicas) {
  const hosts = sum(replicas.map((each) => each.hosts));
  let start = 0;
  const slices = replicas.map((replica) => {
    const share = hosts ? replica.hosts / hosts : 1 / replicas.length;
    const length = Math.max(share * 100 - (replicas.length > 1 ? GAP : 0), 0);
    const arc = (kind, part) => svg(`circle.${kind}`, { r: RADIUS, pathLength: 100, "stroke-width": THICKNESS, transform: "rotate(-90)",
      class: replica.state !== "serving" && "degraded", "stroke-dasharray": `${part} ${100 - part}`, "stroke-dashoffset": -start * 100 });
    const angle = (start + share / 2) * 2 * Math.PI, reach = RADIUS + THICKNESS;
    const slice = svg("g", { style: { "--colour": `var(--${replica.colour})` } },
      svg("title", `${replica.name}: ${counted(replica.hosts, "host")}`),
      arc("slice", length), arc("filled", length * Math.min(fullest(replica)[0], 1)),
      share >= LEAST_LABELLED_SHARE && replica.name.length <= LONGEST_LABEL &&
        svg("text", { x: Math.sin(angle) * reach, y: -Math.cos(angle) * reach }, replica.name));
    start += share;
    return slice;
  });
  return svg("svg.ring", { viewBox: "-112 -112 224 224", role: "img", "aria-label": "Each replica's share of the hosts, and how full it is" },
    svg("text.total", { y: -7 }, number(hosts)), svg("text.caption", { y: 15 }, hosts === 1 ? "host" : "hosts"), slices);
}

function state(replica) {
  if (replica.state !== "serving") return badge(replica.state);
  if (!replica.hosts) return badge("no hosts");
  if (!entry(replica.states, "ready", 0)) return [badge("exhausted"), h("small.muted", "no ready host")];
  const exhausted = inUsualOrder(Object.keys(replica.largest)).filter((name) => replica.capacity[name] && !replica.largest[name]);
  return exhausted.length ? [badge("exhausted"), h("small.muted", `for ${exhausted.join(", ")}`)] : badge("serving");
}

function largest(replica) {
  const names = inUsualOrder(Object.keys(replica.largest)).slice(0, 2);
  return h("span.muted", names.map((name) => `${amount(name, replica.largest[name])} ${name}`).join(", "));
}

export function ringCard(status) {
  const replicas = status.replicas.map((each, index) =>
    ({ ...each, colour: each.state === "silent" ? "bad-fill" : `series-${index % COLOURS}` }));
  const change = status.changes.at(-1);
  return card(["Ring", `epoch ${status.epoch}`],
    h("div.ring-card", figure(replicas), table(replicas, {
      Replica: (each) => h("div.chips", h("span.key", { title: each.url }, dot(each.colour), h("b", each.name)),
        each.name === status.coordinator && badge("coordinator", "accent")),
      State: (each) => h("div.chips", state(each)),
      "Hosts#": (each) => h("a", { href: href("hosts", { by: "(replica)" }) }, number(each.hosts)),
      "Bookings#": (each) => each.state !== "silent" && number(each.instances),
      "Fullest resource": (each) => {
        const [share, name] = fullest(each);
        return name && h("div.share", bar(share), h("span", percent(share)), h("span.muted", name));
      },
      "Largest free": largest,
    })),
    change && h("div.foot", h("span", changeText(change)), ago(change.at * 1000)));
}

function changeText({ epoch, joined, left, coordinator }) {
  const parts = [
    left.length && `${left.join(", ")} left`,
    joined.length && `${joined.join(", ")} joined`,
    coordinator && `${coordinator} became the coordinator`,
  ];
  return `Epoch ${epoch}: ${parts.filter(Boolean).join("; ") || "the ring was written anew"}`;
}

/** A takeover, stage by stage. */
export function ringNotices(status) {
  const named = (wanted) => status.replicas.filter((each) => each.state === wanted).map((each) => each.name).join(", ");
  const [silent, cutOff, loading] = ["silent", "no store", "loading"].map(named);
  const departure = status.changes.findLast((each) => each.left.length && status.now - each.at < RECENT_SECONDS);
  return [
    cutOff && notice("bad", `No connection to the store: ${cutOff}`, "Nothing can be placed or released there until it is back."),
    silent && notice("bad", `No answer from ${silent}`, "Its hosts pass to the other replicas when its session ends. Until then the totals leave them out."),
    loading && notice("warn", "Takeover under way", `Still reading their new hosts: ${loading}.`),
    departure && !silent && !loading && !cutOff && notice("good", "Takeover complete", `${changeText(departure)}. Every host has an owner again.`),
  ];
}
