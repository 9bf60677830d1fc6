// Pools and quotas: both are amounts that many requests draw on.

import { get, path } from "./api.js";
import { h } from "./dom.js";
import { amounts, selector } from "./format.js";
import { href } from "./links.js";
import { live } from "./live.js";
import { card, command, empty, gauges, heading, padded } from "./parts.js";

const PAGE = 120;

function tiles(signal, page, load, cursor, tile, nothing) {
  return live(signal, () => load({ cursor, limit: PAGE }), ({ items, next }) => [
    items.length ? h("div.tiles", items.map(tile)) : card(null, nothing()),
    h("div.actions",
      cursor && h("a.button", { href: href(page) }, "First page"),
      next && h("a.button", { href: href(page, { cursor: next }) }, "Next page")),
  ], { seconds: 3 });
}

function example(target, body) {
  return command(`curl -X PUT ${location.origin}/${target} \\\n  -H 'Content-Type: application/json' -d '${JSON.stringify(body)}'`);
}

export function poolsPage({ signal, query }) {
  function tile({ name, where, used, capacity }) {
    const reach = selector(where);
    return card([name, h("a", { href: href("hosts", { where: reach }) }, reach || "every host")], padded(gauges(used, capacity)));
  }
  const nothing = () => empty("No pools", "Describe one, and requests can ask for its resources.",
    example("v1/pools/net-a", { resources: { ip: 254 } }));
  return [
    heading("Pools", { about: "Resources that hosts share, such as addresses, volume space and licences." }),
    tiles(signal, "pools", (page) => get("v1/pools", page), query.cursor, tile, nothing),
  ];
}

export function quotasPage({ signal, session, query }) {
  // The list has only tenants that are described, and a token's own need not be.
  const load = async (page) => (session.tenant ? { items: [await get(path`v1/tenants/${session.tenant}`)] } : get("v1/tenants", page));
  function tile({ name, quota, used = {}, weight }) {
    const uncapped = Object.fromEntries(Object.entries(used).filter(([resource, amount]) => amount && !Object.hasOwn(quota, resource)));
    return card([name, [weight && weight !== 1 && h("span", `weight ${weight}`), h("a", { href: href("requests", { tenant: name }) }, "Requests")]],
      padded(Object.keys(quota).length ? gauges(used, quota) : h("p.muted", "No quota."),
        Object.keys(uncapped).length > 0 && h("small.muted", `Without a cap: ${amounts(uncapped)}`)));
  }
  const nothing = () => empty("No quotas", "Every tenant may use as much as is free. To set a cap:",
    example("v1/tenants/research", { quota: { cpu: 100 } }));
  return [
    heading("Quotas", { about: "The most that each tenant's placed requests may hold together." }),
    tiles(signal, "quotas", load, query.cursor, tile, nothing),
  ];
}
