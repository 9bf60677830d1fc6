// Addresses within the dashboard. All that a page shows follows from its address, so any can be shared.

import { path, withQuery } from "./api.js";
import { h } from "./dom.js";

export const href = (page, query) => withQuery(`#/${page}`, query);
export const hostHref = (name) => href(path`hosts/${name}`);
export const requestHref = ({ id, tenant }) => href(path`requests/${id}`, { tenant });
export const hostLink = (name) => h("a", { href: hostHref(name) }, name);
export const requestLink = (request) => h("a", { href: requestHref(request), title: request.id }, request.id);

export function address() {
  const [, page, query] = location.hash.match(/^#?\/?([^?]*)\??(.*)$/s);
  return { parts: page.split("/").filter(Boolean).map(decoded), query: Object.fromEntries(new URLSearchParams(query)) };
}

/** Note a change of view in the address, without opening the page anew. */
export function remember(changes) {
  const [page] = (location.hash || "#/").split("?");
  history.replaceState(null, "", withQuery(page, { ...address().query, ...changes }));
}

function decoded(part) {
  try {
    return decodeURIComponent(part);
  } catch {
    return part;
  }
}
