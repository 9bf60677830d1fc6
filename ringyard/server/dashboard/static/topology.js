// Where a request's instances are in the topology: its hosts, nested by the labels that its constraints name.

import { getAll } from "./api.js";
import { h } from "./dom.js";
import { counted, entry, naturalOrder, selector } from "./format.js";
import { hostHref, href } from "./links.js";
import { card, padded } from "./parts.js";

const USUAL_LEVELS = ["zone", "topology.kubernetes.io/zone", "block", "rack"];
const MOST_HOSTS = 500, HOSTS_IN_CALL = 16;

export async function topologyCard({ instances, constraints = [], members }) {
  const byHost = Map.groupBy(instances, (each) => each.host);
  const names = [...byHost.keys()].slice(0, MOST_HOSTS);
  const hosts = [];
  for (let first = 0; first < names.length; first += HOSTS_IN_CALL) {
    hosts.push(...await getAll("v1/hosts", { selector: selector({ host: names.slice(first, first + HOSTS_IN_CALL) }) }));
  }
  const valueOf = (level) => ({ labels }) => entry(labels, level, null);
  const spread = (level) => new Set(hosts.map(valueOf(level))).size;
  // A level with fewer values is further out.
  const levels = [...new Set([...USUAL_LEVELS, ...constraints.flatMap((each) => each.by)])]
    .filter((level) => hosts.some(valueOf(level))).sort((a, b) => spread(a) - spread(b));

  function hostChip({ name }) {
    const held = [...Map.groupBy(byHost.get(name), (each) => each.member)].map(([member, own]) =>
      `${members.length > 1 ? `${member} ` : ""}#${ranges(own.map((each) => each.index))}`);
    return h("a.chip", { href: hostHref(name) }, name, " ", h("small.muted", held.join("; ")));
  }

  function nested(some, [level, ...inner]) {
    if (!level) return h("div.chips", some.toSorted((a, b) => naturalOrder(a.name, b.name)).map(hostChip));
    return h("div.domains", [...Map.groupBy(some, valueOf(level))].sort(([a], [b]) => naturalOrder(a, b)).map(([value, own]) =>
      h("div.domain",
        value === null ? h("span.muted", `no ${level}`) : h("a", { href: href("hosts", { where: selector({ [level]: value }) }) }, `${level}=${value}`),
        nested(own, inner))));
  }

  return levels.length > 0 && card(["Topology", levels.map((level) => `${level}: ${spread(level)}`).join(", ")], padded(nested(hosts, levels)),
    byHost.size > MOST_HOSTS && h("div.foot", `The first ${MOST_HOSTS} of ${counted(byHost.size, "host")}.`));
}

/** 0, 1, 2 and 5 as "0–2, 5". */
function ranges(indexes) {
  const runs = [];
  for (const index of indexes.toSorted((a, b) => a - b)) {
    if (runs.at(-1)?.[1] === index - 1) runs.at(-1)[1] = index;
    else runs.push([index, index]);
  }
  return runs.map(([first, last]) => (first === last ? first : `${first}–${last}`)).join(", ");
}
