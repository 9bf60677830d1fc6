import { get } from "./api.js";
import { h } from "./dom.js";
import { capitalised, counted } from "./format.js";
import { href, requestLink } from "./links.js";
import { live } from "./live.js";
import { ago, badge, card, clipped, empty, heading, pager, table, tabs } from "./parts.js";
import { asks, releaseButton } from "./request_parts.js";

const PAGE = 100;

export function requestsPage({ signal, session, query }) {
  const { state, tenant, find, cursor } = query;
  const choices = ["", ...session.request_states].map((each) =>
    [each ? capitalised(each) : "All", href("requests", { state: each, tenant, find }), each === (state ?? "")]);

  function search(event) {
    event.preventDefault();
    const [find, tenant] = [...new FormData(event.target).values()].map((text) => text.trim());
    location.hash = href("requests", { state, tenant, find });
  }

  return [
    heading("Requests", { actions: h("a.button.primary", { href: href("new") }, "New request") }),
    h("div.toolbar", tabs("State", choices), h("form", { onsubmit: search },
      h("input", { type: "search", name: "id", placeholder: "Part of an id", "aria-label": "Id", value: find }),
      !session.tenant && h("input", { name: "tenant", placeholder: "Tenant", "aria-label": "Tenant", value: tenant }),
      h("button", "Find"))),
    live(signal, () => get("dashboard/requests", { state, tenant, find, cursor, limit: PAGE }), (page) => listing(page, session, query), { seconds: 3 }),
  ];
}

function listing({ items, next, total }, session, { cursor, ...view }) {
  return card(null,
    items.length ? table(items, {
      Request: requestLink,
      Tenant: (request) => clipped(request.tenant),
      State: (request) => badge(request.state),
      Asks: (request) => asks(request.members),
      Route: route,
      Submitted: (request) => ago(request.submitted_at),
      "#": session.may_submit && ((request) => releaseButton(session, request)),
    }) : nothing(view, cursor),
    total > 0 && pager(`${counted(total, "request")}, newest first`, cursor && href("requests", view), next && href("requests", { ...view, cursor: next })));
}

function route({ route: { shards, coordinated } }) {
  return h("span.muted", [...shards, ...(coordinated ? ["coordinator"] : [])].join(" → "));
}

function nothing({ state, tenant, find }, cursor) {
  if (cursor) return empty("None on this page", "Earlier pages may have some.");
  if (find) return empty(`No id has “${find}” in it`, "Others may show under another state or tenant. A released request is in the history.");
  if (state || tenant) return empty(`No ${state ?? ""} requests${tenant ? ` of ${tenant}` : ""}`, "Others may show under another state or tenant.");
  return empty("No requests yet", "A request asks for some instances, and is placed whole or not at all.",
    h("a.button", { href: href("new") }, "Make one"));
}
