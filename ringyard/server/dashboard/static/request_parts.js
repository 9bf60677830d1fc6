// What several pages show of a request.

import { call, get, path } from "./api.js";
import { h } from "./dom.js";
import { amounts, cause, counted, entry, naturalOrder, number, sum } from "./format.js";
import { hostLink } from "./links.js";
import { action, ask } from "./overlays.js";
import { bar, card, padded, table, wrapped } from "./parts.js";

const MOST_ROWS = 200;

export const LIVE_STATES = ["placed", "pending"];

/** Only the request on show is released, and only in the state on show. Otherwise the problem's code is `changed`. */
export const releaseAsSeen = ({ id, tenant, uid, state }) => call("DELETE", path`dashboard/requests/${id}`, { tenant, uid, state });

const releaseWords = (state) => entry({
  placed: ["Release", "Its room goes to other requests at once. This cannot be undone.", "Released"],
  pending: ["Cancel", "It leaves the queue, and loses its place there.", "Cancelled"],
}, state, ["Delete", "It has ended. Its id can then be used again.", "Deleted"]);

async function release(request, news) {
  const { id, tenant, uid, state } = request;
  const [label, consequence, done] = releaseWords(state);
  if (!(await ask(`${label} ${id}?`, [news && h("p", h("b", news)), h("p", consequence)], label))) return null;
  try {
    await releaseAsSeen(request);
    return `${done} ${id}.`;
  } catch (problem) {
    if (problem.code !== "changed") throw problem;
    const now = await get(path`v1/requests/${id}`, { tenant });
    if (now.uid !== uid) throw problem;
    return release(now, `It is no longer ${state}: it is ${now.state} now.`);
  }
}

export function releaseButton(session, request) {
  return session.may_submit && action(releaseWords(request.state)[0], () => release(request));
}

export function asks(members) {
  if (members.length > 1) return `${counted(sum(members.map((each) => each.count)), "instance")} in ${members.length} members`;
  return wrapped(`${number(members[0].count)}\u00a0×\u00a0${amounts(members[0].resources) || "nothing"}`);
}

export function reasonList(reasons) {
  const counts = Object.entries(reasons ?? {}).filter(([, count]) => count).sort((a, b) => b[1] - a[1]);
  const total = sum(counts.map(([, count]) => count));
  return counts.length > 0 && h("div.reasons", counts.map(([code, count]) =>
    [h("b.number", number(count)), h("span", { title: code }, cause(code, count)), bar(count / total, "warn")]));
}

export function routeCard({ shards, coordinated }, verb = "placed it") {
  const step = (tone, name, what) => h("li", h("div", { class: tone }, h("b", name), h("small.muted", what)));
  const steps = shards.map((shard, index) => {
    if (index < shards.length - 1) return step("warn", shard, "passed it on");
    return coordinated ? step("warn", shard, "passed it up") : step("good", shard, verb);
  });
  if (coordinated) steps.push(step("good", "Coordinator", `${verb}, with all shards in view`));
  return steps.length > 0 && card("Route", padded(h("ol.steps", step(null, "Submitted", "to any replica"), steps)));
}

export function placementCard(instances, title = "Placement") {
  const rows = new Map();
  for (const instance of instances) {
    const key = `${instance.member} ${instance.host}`;
    if (!rows.has(key)) rows.set(key, []);
    rows.get(key).push(instance);
  }
  const sorted = [...rows.keys()].sort(naturalOrder).map((key) => rows.get(key));
  const listed = (values) => [...new Set(values)].sort(naturalOrder).join(", ");
  const ifAny = (field, values) => instances.some((each) => each[field]) && ((row) => listed(row.flatMap(values)));
  const hosts = new Set(instances.map((each) => each.host)).size;
  return instances.length > 0 && card([title, `${counted(instances.length, "instance")} on ${counted(hosts, "host")}`],
    table(sorted.slice(0, MOST_ROWS), {
      Host: ([first]) => hostLink(first.host),
      Member: ([first]) => first.member,
      "Instances#": (row) => number(row.length),
      Each: ([first]) => amounts(first.resources),
      GPUs: ifAny("gpus", (each) => each.gpus ?? []),
      Cells: ifAny("cells", (each) => each.cells ?? []),
      Pools: ifAny("pools", (each) => Object.values(each.pools ?? {})),
    }),
    sorted.length > MOST_ROWS && h("div.foot", `The first ${MOST_ROWS} of ${number(sorted.length)} rows.`));
}

export function causeTitle(code) {
  return entry({
    no_room: "no room",
    never_fits: "no host could ever hold it",
    undecided: "the search ran out of time",
    quota: "over its tenant's limit",
    gate_closed: "a gate is closed",
    dependency: "other requests must succeed first",
    policy_failed: "a plug-in has failed",
  }, code, code ?? "not tried yet");
}
