// The tree of tenants, with what each is guaranteed, uses and borrows.

import { get, getAll, path } from "./api.js";
import { h } from "./dom.js";
import { amounts, entry, naturalOrder, selector } from "./format.js";
import { href } from "./links.js";
import { live } from "./live.js";
import { badge, card, command, empty, gauge, heading, table } from "./parts.js";

export function tenantsPage({ signal, session }) {
  const load = async () => (session.tenant ? [await get(path`v1/tenants/${session.tenant}`)] : getAll("v1/tenants"));
  return [
    heading("Tenants", { about: "A tenant's use counts those below it. What it borrows beyond its guarantee can be reclaimed if it is preemptible." }),
    live(signal, load, tree, { seconds: 5 }),
  ];
}

/** Depth first, with a row for each class. A parent that is not described, or not for this token's eyes, has only a name. */
function rowsOf(tenants) {
  const names = new Set(tenants.map((each) => each.name));
  const implied = [...new Set(tenants.map((each) => each.parent))].filter((name) => name && !names.has(name));
  const children = Map.groupBy([...tenants, ...implied.map((name) => ({ name }))], (each) => each.parent);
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
    Uses: ({ used }) => h("span.wrapped", amounts(used)),
    Quota: ({ quota }) => h("span.wrapped", amounts(quota)),
    "Weight#": ({ weight }) => weight,
  }));
}
