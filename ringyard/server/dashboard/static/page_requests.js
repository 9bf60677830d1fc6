import { get } from "./api.js";
import { h } from "./dom.js";
import { capitalised, counted } from "./format.js";
import { href, requestHref, requestLink } from "./links.js";
import { live } from "./live.js";
import { ago, badge, card, empty, heading, table, tabs } from "./parts.js";
import { asks, releaseButton } from "./request_parts.js";

const PAGE = 100;

export function requestsPage({ signal, session, query }) {
  const { state, tenant, cursor } = query;
  const choices = ["", ...session.request_states].map((each) =>
    [each ? capitalised(each) : "All", href("requests", { state: each, tenant }), each === (state ?? "")]);

  function find(event) {
    event.preventDefault();
    const [id, tenant] = [...new FormData(event.target).values()].map((text) => text.trim());
    location.hash = id ? requestHref({ id, tenant }) : href("requests", { state, tenant });
  }

  return [
    heading("Requests", { actions: h("a.button.primary", { href: href("new") }, "New request") }),
    h("div.toolbar", tabs("State", choices), h("form", { onsubmit: find },
      h("input", { type: "search", name: "id", placeholder: "Id", "aria-label": "Id" }),
      !session.tenant && h("input", { name: "tenant", placeholder: "Tenant", "aria-label": "Tenant", value: tenant }),
      h("button", "Find"))),
    live(signal, () => get("dashboard/requests", { state, tenant, cursor, limit: PAGE }), (page) => listing(page, session, query), { seconds: 3 }),
  ];
}

function listing({ items, next }, session, { state, tenant, cursor }) {
  const newestFirst = items.toSorted((a, b) => new Date(b.submitted_at) - new Date(a.submitted_at));
  const paged = Boolean(next || cursor);
  return card(null,
    items.length ? table(newestFirst, {
      Request: requestLink,
      Tenant: (request) => request.tenant,
      State: (request) => badge(request.state),
      Asks: (request) => asks(request.members),
      Route: route,
      Submitted: (request) => ago(request.submitted_at),
      "#": session.may_submit && ((request) => releaseButton(session, request)),
    }) : nothing(state, tenant, paged),
    paged && h("div.foot", `${counted(items.length, "request")} on this page. Pages follow the store's order.`,
      h("div.actions",
        cursor && h("a.button", { href: href("requests", { state, tenant }) }, "First page"),
        next && h("a.button", { href: href("requests", { state, tenant, cursor: next }) }, "Next page"))));
}

function route({ route: { shards, coordinated } }) {
  return h("span.muted", [...shards, ...(coordinated ? ["coordinator"] : [])].join(" → "));
}

function nothing(state, tenant, paged) {
  if (paged) return empty("None on this page", "Other pages may have some.");
  if (state || tenant) return empty(`No ${state ?? ""} requests${tenant ? ` of ${tenant}` : ""}`, "Others may show under another state or tenant.");
  return empty("No requests yet", "A request asks for some instances, and is placed whole or not at all.",
    h("a.button", { href: href("new") }, "Make one"));
}
