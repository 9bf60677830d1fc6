import { call, get, getIfAny, path } from "./api.js";
import { h } from "./dom.js";
import { amount, amounts, counted, naturalOrder, number, percent, plain, reading, selector, sentence, span } from "./format.js";
import { hostLink, href, requestLink } from "./links.js";
import { live } from "./live.js";
import { action, ask, dialog } from "./overlays.js";
import { badge, bar, card, command, empty, facts, gauge, gauges, heading, notice, padded, period, table } from "./parts.js";

const MOST_INSTANCES = 200, MOST_PLAN_LINES = 8;
const CONSEQUENCES = {
  cordoned: "It takes no new instances. Those that it has stay.",
  draining: "It takes no new instances. Those that it has stay until they are moved.",
  lost: "Its heartbeats have stopped, so it takes no new instances.",
};

export function hostPage({ signal, session, name }) {
  // These come from the coordinator, and the rest of the page is worth having without them.
  const part = (target, query) => getIfAny(target, query).catch((problem) => ({ problem }));
  async function load() {
    const [host, instances, expected, state] = await Promise.all([
      get(path`dashboard/hosts/${name}`),
      part(path`v1/hosts/${name}/instances`, { limit: MOST_INSTANCES }),
      part(path`dashboard/hosts/${name}/expected`),
      part("v1/state", { hosts: name }),
    ]);
    return { host, instances, expected, state };
  }
  return live(signal, load, ({ host, instances, expected, state }) => [
    heading(host.name, {
      trail: { href: href("hosts"), text: "Hosts" },
      badges: badge(host.state),
      actions: session.may_administer && buttons(host),
    }),
    h("div.stack", stateNotice(host), reservationNotices(host, expected)),
    card("In use", padded(gauges(host.used, host.capacity))),
    h("div.columns", description(host), readings(state)),
    h("div.columns", devices(host, [...instances?.items ?? [], ...expected?.moves ?? []]), cells(host)),
    moveCard(expected),
    instanceCard(host, instances, expected?.moves?.length ?? 0, session),
  ], { seconds: 3 });
}

function buttons({ name, state, resumes, instances }) {
  const intended = resumes ?? state;
  const change = (verb, done) => async () => {
    await call("POST", path`v1/hosts/${name}/${verb}`);
    return `${name} ${done}.`;
  };
  return [
    intended === "ready" ? action("Cordon", change("cordon", "is cordoned")) : action("Uncordon", change("uncordon", "is uncordoned")),
    intended === "draining" ? action("Show the plan", () => showPlan(name, { dry_run: true })) : action("Drain", () => drain(name, instances)),
  ];
}

async function drain(name, instances) {
  const consequence = `It will take no new work. You get a plan for moving what it holds (${counted(instances, "instance")}).`;
  if (!(await ask(`Drain ${name}?`, h("p", consequence), "Drain"))) return null;
  await showPlan(name);
  return `${name} is draining.`;
}

/** Only whoever runs the work can move it, so the page shows the plan and the command that carries it out. */
async function showPlan(name, query) {
  const { steps, stuck } = await call("POST", path`v1/hosts/${name}/drain`, query);
  const targets = (step) => [...new Set(step.moves.map((move) => move.target))].join(", ");
  const lines = [
    ...stuck.map((each) => [each.id, `has nowhere to go: ${plain(each.detail)}`]),
    ...steps.map((each) => [each.id, `can move to ${targets(each)}`]),
  ];
  dialog(`The plan for ${name}`, lines.length ? [
    lines.slice(0, MOST_PLAN_LINES).map(([id, text]) => h("p", h("b", id), ` ${text}`)),
    lines.length > MOST_PLAN_LINES && h("p.muted", `And ${number(lines.length - MOST_PLAN_LINES)} more.`),
    h("p.muted", "This page moves nothing. To claim the targets:"), command(`ringyard drain ${name}`),
    h("p.muted", "Then move each request's work, and confirm it:"), command("ringyard move ID --confirm"),
  ] : h("p", "Nothing is left to move."), h("button", "Close"));
}

function stateNotice({ state, cordon }) {
  return CONSEQUENCES[state] && notice(state === "lost" ? "bad" : "warn", `This host is ${state}`, CONSEQUENCES[state],
    cordon?.reason && h("p", `Reason: ${cordon.reason}`, cordon.by && ` (${cordon.by})`));
}

const requestOrOther = (request) => (request.id ? [requestLink(request), ` of ${request.tenant}`] : "another tenant's request");

function reservationNotices({ reservations = [] }, expected) {
  return [
    reservations.map(({ name, start, end, active, tenants, reason }) =>
      notice("warn", `${active ? "Reserved" : "Will be reserved"} for ${tenants.join(", ") || "maintenance"}`,
        h("p", h("a", { href: href("calendar") }, name), `, ${period(start, end)}`, reason && `: ${reason}`))),
    expected?.waiters?.map((waiter) => notice("warn", "Reserved for a waiter", h("p", "Room here is kept for ", requestOrOther(waiter), "."))),
  ];
}

function moveCard(expected) {
  if (expected?.problem) return card("Moves and waiters", unavailable(expected.problem));
  return expected?.moves.length > 0 && card(["Moving here", "Their room is booked already"], table(expected.moves.slice(0, MOST_INSTANCES), {
    Request: requestOrOther,
    Instance: (each) => each.id && `${each.member} ${each.index}`,
    From: (each) => each.id && hostLink(each.source),
  }));
}

function description({ owner, labels, images, reserved, overcommit, grace }) {
  const label = ([key, value]) => h("a.chip", { href: href("hosts", { where: selector({ [key]: value }) }) }, `${key}=${value}`);
  return card("Description", padded(
    facts({
      "Owned by": owner,
      "Lost if silent for": grace && span(grace),
      Reserved: amounts(reserved),
      Overcommit: Object.entries(overcommit).map(([name, ratio]) => `${name} × ${ratio}`).join(", "),
      Images: images.join(", "),
    }),
    h("div.chips", Object.keys(labels).length ? Object.entries(labels).map(label) : h("span.muted", "No labels"))));
}

export function readingList(values) {
  return padded(h("dl.facts.readings", Object.keys(values).sort(naturalOrder).map((name) =>
    h("div", h("dt", name), h("dd", h("b", reading(values[name])))))));
}

const unavailable = (problem) => padded(h("p.muted", `Not available now. ${sentence(problem.message)}`));

function readings(state) {
  const values = state?.hosts?.[0]?.metrics ?? {};
  if (state?.problem) return card("Readings", unavailable(state.problem));
  return card("Readings", Object.keys(values).length ? readingList(values)
    : padded(h("p.muted", "None. Run ", h("code", "ringyard agent"), " on this host to report its load.")));
}

function devices(host, instances) {
  function holders({ index }) {
    const own = instances.filter((each) => each.gpus?.includes(index)).map((each) => ({ id: each.request ?? each.id, tenant: each.tenant }));
    return h("div.chips", [...new Map(own.map((each) => [`${each.tenant} ${each.id}`, each])).values()].map(requestLink));
  }
  return host.devices.length > 0 && card("GPUs", table(host.devices.map((device, index) => ({ ...device, index })), {
    Device: ({ index }) => index,
    Cell: host.cells.length > 0 && (({ cell }) => cell),
    Booked: ({ share }) => h("div.share", bar(share, "accent"), percent(share)),
    "Held by": holders,
    Memory: host.capacity.gpu_memory > 0 && (({ memory, memory_used: used }) => [used > 0 && `${amount("memory", used)} of `, amount("memory", memory)]),
  }));
}

function cells(host) {
  const cell = (sizes, index) => ["cpu", "memory"].filter((name) => sizes[name]).map((name) =>
    gauge(name, host.cells_used[index][name], sizes[name] * (host.overcommit[name] ?? 1), `Cell ${index} ${name}`));
  return host.cells.length > 0 && card("NUMA cells", padded(h("div.gauges", host.cells.map(cell))));
}

function instanceCard(host, page, arriving, session) {
  const title = ["Instances", number(Math.max(0, host.instances - arriving))];
  if (page?.problem) return card(title, unavailable(page.problem));
  const items = page?.items ?? [];
  if (!items.length && arriving) return null;
  if (!items.length) return card(title, empty("No instances", session.tenant ? `Tenant ${session.tenant} has none here.` : "Nothing is placed on this host."));
  return card(title,
    table(items, {
      Request: (each) => requestLink({ id: each.request, tenant: each.tenant }),
      Tenant: (each) => each.tenant,
      Instance: (each) => `${each.member} ${each.index}`,
      Resources: (each) => amounts(each.resources),
      GPUs: host.devices.length > 0 && ((each) => each.gpus?.join(", ")),
    }),
    page.next && h("div.foot", `The first ${number(items.length)}.`));
}
