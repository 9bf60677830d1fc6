import { get, path } from "./api.js";
import { h, update } from "./dom.js";
import { helpCard, roomCard, wishesCard } from "./explanation.js";
import { amounts, counted, number, plain, secondsSince, selector, sentence, span } from "./format.js";
import { hostLink, href } from "./links.js";
import { live } from "./live.js";
import { ago, badge, card, empty, facts, failure, heading, notice, padded, source, table } from "./parts.js";
import { causeTitle, placementCard, reasonList, releaseButton, routeCard } from "./request_parts.js";
import { topologyCard } from "./topology.js";

const EXPLAIN_BUDGET = "3s";
const MOST_ROWS = 200;
const NOT_ASKED_FOR = ["instances", "route", "uid", "state", "submitted_at", "placed_at", "ended_at", "cause", "code", "detail", "reasons", "jobs", "moves", "position", "expected_start", "reserved"];

export function requestPage({ signal, session, name, query: { tenant } }) {
  const [topology, placement, explanation, details] = Array.from({ length: 4 }, () => h("div.stack"));
  let explained = null, located = null;

  /** The hosts' labels are read once for each placement. */
  async function locate(request) {
    const hosts = request.instances.map((each) => each.host).join();
    if (hosts === located) return;
    located = hosts;
    const content = request.instances.length > 1 && await topologyCard(request).catch((problem) => card("Topology", padded(sentence(problem.message))));
    if (located === hosts) update(topology, content);
  }

  /** An explanation takes many dry runs, so it is asked for once for each state and cause, and again only on demand. */
  async function explain(request) {
    const key = (explained = explanationKey(request));
    const pending = request.state === "pending";
    update(explanation, pending && h("div.skeleton"));
    if (!pending && !(request.state === "placed" && hasWishes(request))) return;
    const again = h("button.small", { type: "button", onclick: () => explain(request) }, "Ask again");
    const content = await get(path`v1/requests/${name}/explain`, { tenant, budget: EXPLAIN_BUDGET }).then(
      (found) => (pending ? [helpCard(found, request.code, { aside: again, keepsId: true, replaces: request.uid }), isSet(request) && roomCard(found)] : wishesCard(found.wishes)),
      (problem) => card(["No explanation", again], padded(sentence(problem.message))));
    if (explained === key) update(explanation, content);
  }

  function render(request) {
    if (explained !== explanationKey(request)) explain(request);
    locate(request);
    const asked = Object.fromEntries(Object.entries(request).filter(([field]) => !NOT_ASKED_FOR.includes(field)));
    update(placement, jobCard(request.jobs), placementCard(request.instances));
    update(details, memberCard(request), card(null, source("The request as JSON", asked)));
    return [
      heading(request.id, {
        trail: request.state === "pending" ? { href: href("queue"), text: "Queue" } : { href: href("requests"), text: "Requests" },
        badges: badge(request.state),
        actions: releaseButton(session, request),
      }),
      h("div.stack", status(request)),
      card(null, padded(summary(request))),
      request.state === "placed" && routeCard(request.route),
      moveCard(request.moves),
    ];
  }

  function failed(problem) {
    explained = located = null;
    for (const part of [topology, placement, explanation, details]) update(part);
    if (problem.status !== 404) return failure(problem);
    return card(null, empty(`There is no request ${name}`, "It was released, or belongs to another tenant. A refused request is never stored.",
      h("a.button", { href: href("requests") }, "All requests")));
  }

  return [live(signal, () => get(path`v1/requests/${name}`, { tenant }), render, { failed }), topology, placement, explanation, details];
}

const explanationKey = ({ uid, state, code }) => `${uid} ${state} ${code}`;
const isSet = ({ members, constraints }) => members.length > 1 || Boolean(constraints);

function hasWishes({ members, constraints = [] }) {
  return members.some((each) => each.prefer || each.image) || constraints.some((each) => each.soft);
}

function status(request) {
  const { state, cause, code, reasons } = request;
  if (state === "pending") {
    // For identical instances, the one figure is that of the suggestion below.
    const detail = code === "no_room" && !isSet(request) && Object.keys(reasons ?? {}).length ? null : request.detail;
    return notice("warn", `Why it waits: ${causeTitle(code)}`, [cause, detail].map((text) => text && h("p", sentence(text))), reasonList(reasons));
  }
  return cause && notice(state === "succeeded" ? "good" : "warn", "Why it ended", sentence(cause));
}

function summary(request) {
  const length = (value) => value && (typeof value === "number" ? span(value) : value);
  const moment = (value) => value && ago(value);
  return facts({
    Tenant: h("a", { href: href("requests", { tenant: request.tenant }) }, request.tenant),
    Submitted: ago(request.submitted_at),
    Placed: moment(request.placed_at),
    Ended: moment(request.ended_at),
    "Place in the queue": request.position,
    "Expected to start": request.expected_start && `in ${span(-secondsSince(request.expected_start))}`,
    "Reserved for it": request.reserved && counted(request.reserved.length, "host"),
    Strategy: request.strategy,
    Priority: request.priority ?? 0,
    Preemptible: request.preemptible && "yes",
    "Waits at most": length(request.wait),
    "Expected to run": length(request.duration),
    "Runs at most": length(request.max_runtime),
    Lease: length(request.ttl),
  });
}

function jobCard(jobs) {
  return jobs && card("Jobs", table(jobs.slice(0, MOST_ROWS), {
    Instance: (each) => `${each.member} ${each.index}`,
    Host: (each) => hostLink(each.host),
    State: (each) => h("div.chips", badge(each.state), h("small.muted", plain(each.detail))),
    Started: (each) => ago(each.started_at),
    "Exit status#": (each) => each.exit_status,
  }));
}

function moveCard(moves) {
  return moves && card(["Moves under way", "Both places are booked"], table(moves.slice(0, MOST_ROWS), {
    Instance: (each) => `${each.member} ${each.index}`,
    From: (each) => hostLink(each.source),
    To: (each) => hostLink(each.target),
    Started: (each) => ago(each.started_at),
  }));
}

function memberCard({ members, constraints = [] }) {
  const ifAny = (field, text) => members.some((each) => each[field]) && ((each) => each[field] && text(each[field]));
  return card("What it asks for",
    table(members, {
      Member: (each) => each.name,
      "Instances#": (each) => number(each.count),
      Each: (each) => amounts(each.resources),
      "From pools": ifAny("shared", amounts),
      Where: ifAny("where", selector),
      Prefers: ifAny("prefer", selector),
      Image: ifAny("image", String),
    }),
    constraints.length > 0 && h("div.foot", h("div.chips", constraints.map((each) => h("span.chip", constraintText(each))))));
}

function constraintText({ type, by, size, members, between, max, max_skew: skew, soft, group }) {
  return [
    `${type} by ${[by].flat().join(" then ")}`, size && `in segments of ${size}`,
    members && `for ${members.join(", ")}`, between && `between ${between.join(" and ")}`,
    max > 1 && `at most ${max}`, skew > 1 && `skew ${skew}`, group && `in group ${group}`, soft && "(a wish)",
  ].filter(Boolean).join(" ");
}
