// The tree of tenants, with what each is guaranteed, uses and borrows.

import { get, getAll, path } from "./api.js";
import { h } from "./dom.js";
import { amounts, entry, naturalOrder, selector } from "./format.js";
import { href } from "./links.js";
import { live } from "./live.js";
import { badge, card, command, empty, gauge, heading, table, wrapped } from "./parts.js";

export function tenantsPage({ signal, session }) {
  return [
    heading("Tenants", { about: "A tenant's use counts those below it. What it borrows beyond its guarantee can be reclaimed if it is preemptible." }),
    live(signal, () => load(session), tree, { seconds: 5 }),
  ];
}

const read = (name) => get(path`v1/tenants/${name}`);

/** A parent need not be described, and is then not in the list. */
async function load(session) {
  if (session.tenant) return [{ ...await read(session.tenant), parent: undefined }];
  const tenants = await getAll("v1/tenants");
  const names = new Set(tenants.map((each) => each.name));
  for (const name of new Set(tenants.map((each) => each.parent))) if (name && !names.has(name)) tenants.push(await read(name));
  return tenants;
}

/** Depth first, with a row for each class. */
function rowsOf(tenants) {
  const children = Map.groupBy(tenants, (each) => each.parent);
  const below = (parent, depth) => (children.get(parent) ?? []).toSorted((a, b) => naturalOrder(a.name, b.name)).flatMap((each) =>
    [{ ...each, depth }, ...(each.classes ?? []).map((own) => ({ ...own, depth: depth + 1 })), ...below(each.name, depth + 1)]);
  return below(undefined, 0);
}

function tree(tenants) {
  if (!tenants.length) {
    return card(null, empty("No tenant is described", "Any name is a tenant. Describe one to give it a parent, a guarantee or a quota.",
      command("ringyard tenant vision --parent research --guarantee gpu=8")));
  }
  return card(null, table(rowsOf(tenants), {
    Tenant: ({ name, where, depth }) => h("div.branch", { class: depth > 0 && "below", style: { "--depth": depth } },
      name ? h("a", { href: href("requests", { tenant: name }) }, name) : h("span.muted", `on ${selector(where)}`)),
    "Use of its guarantee": ({ used, guarantee_in_force: guarantee = {} }) =>
      Object.keys(guarantee).map((name) => gauge(name, entry(used, name, 0), guarantee[name], name, "accent")),
    Borrows: ({ borrowed }) => borrowed && badge(amounts(borrowed), "warn"),
    Uses: ({ used }) => wrapped(amounts(used)),
    Quota: ({ quota }) => wrapped(amounts(quota)),
    "Weight#": ({ weight }) => weight,
  }));
}
