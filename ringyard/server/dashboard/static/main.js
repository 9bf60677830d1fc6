// The shell: sign in, choose the page that the address names, and keep the side bar current.

import { get, otherReplicas, token } from "./api.js";
import { h, svg, update } from "./dom.js";
import { address, href } from "./links.js";
import { closeDialogs, dialog, hideTip } from "./overlays.js";
import { calendarPage } from "./page_calendar.js";
import { historyPage } from "./page_history.js";
import { hostPage } from "./page_host.js";
import { hostsPage } from "./page_hosts.js";
import { overviewPage } from "./page_overview.js";
import { policiesPage } from "./page_policies.js";
import { poolsPage, quotasPage } from "./page_pools.js";
import { queuePage } from "./page_queue.js";
import { requestPage } from "./page_request.js";
import { requestsPage } from "./page_requests.js";
import { signInPage } from "./page_sign_in.js";
import { submitPage } from "./page_submit.js";
import { tenantsPage } from "./page_tenants.js";
import { card, empty, facts, failure } from "./parts.js";
import { chooseTheme, nextTheme, theme } from "./theme.js";

const RETRY_MS = 3000;
const PAGES = [
  { path: "", title: "Overview", key: "o", list: overviewPage, icon: "M8 2a6 6 0 1 0 6 6H8zM10.5 1.5v4h4a5 5 0 0 0-4-4z" },
  { path: "hosts", title: "Hosts", key: "h", list: hostsPage, one: hostPage, icon: "M2 2.5h12v4.5H2zM2 9h12v4.5H2zM4.5 4.75h1M4.5 11.25h1" },
  { path: "requests", title: "Requests", key: "r", list: requestsPage, one: requestPage, icon: "M8 1.5l6 3v7l-6 3-6-3v-7zM2 4.5l6 3 6-3M8 7.5v7" },
  { path: "queue", title: "Queue", key: "q", list: queuePage, icon: "M8 2a6 6 0 1 0 0 12A6 6 0 0 0 8 2zM8 4.5V8l2.5 1.5" },
  { path: "pools", title: "Pools", key: "p", list: poolsPage, icon: "M8 1.5l6.5 3.5L8 8.5 1.5 5zM1.5 8L8 11.5 14.5 8M1.5 11L8 14.5l6.5-3.5" },
  { path: "tenants", title: "Tenants", key: "t", list: tenantsPage, icon: "M6 2h4v3H6zM1.5 11h4v3h-4zM10.5 11h4v3h-4zM8 5v3M3.5 11V8h9v3" },
  { path: "quotas", title: "Quotas", key: "u", list: quotasPage, icon: "M2.8 12.5a6.2 6.2 0 1 1 10.4 0zM8 9.5l2.5-3.5" },
  { path: "calendar", title: "Calendar", key: "c", list: calendarPage, icon: "M2 3.5h12V14H2zM2 7h12M5 2v3M11 2v3" },
  { path: "history", title: "History", key: "y", list: historyPage, icon: "M2 2v12h12M4.5 10.5l3-4 2.5 2 3.5-4.5" },
  { path: "policies", title: "Policies", key: "g", list: policiesPage, icon: "M2 2.5h12L9.5 8v4.5l-3 1.5V8z" },
  { path: "new", title: "New request", key: "n", list: submitPage, icon: "M8 3v10M3 8h10" },
];

const main = document.querySelector("main");
let session = null;
let opened = new AbortController();

function show(title, build) {
  opened.abort();
  opened = new AbortController();
  hideTip();
  closeDialogs();
  document.title = `${title} · Ringyard`;
  main.replaceChildren(h("div.stack", build(opened.signal)));
  drawSideBar();
}

function openPage() {
  if (!session) return;
  const { parts: [first = "", name], query } = address();
  const page = PAGES.find((each) => each.path === first);
  const build = (name === undefined ? page?.list : page?.one) ?? noSuchPage;
  show(name ?? page?.title ?? "Not found", (signal) => build({ signal, session, name, query }));
}

function noSuchPage() {
  return card(null, empty("There is no such page", "The link may be cut short.", h("a.button", { href: href("") }, "Overview")));
}

async function start() {
  session = null;
  try {
    session = await get("dashboard/session");
    otherReplicas.clear();
    for (const [name, url] of Object.entries(session.urls)) if (name !== session.replica && /^https?:/.test(url)) otherReplicas.set(name, url);
    openPage();
  } catch (problem) {
    if (problem.status === 401 || (problem.status === 403 && token.get())) {
      const rejection = token.get() && problem.message;
      token.forget();
      show("Sign in", () => signInPage(rejection, start));
      main.querySelector("input").focus();
    } else {
      show("Unavailable", () => failure(problem));
      if (problem.transient) setTimeout(start, RETRY_MS);
    }
  }
}

function drawSideBar() {
  const [current = ""] = address().parts;
  const link = ({ path, title, icon }) =>
    h("a", { href: href(path), "aria-current": path === current && "page" },
      svg("svg", { viewBox: "0 0 16 16", "aria-hidden": "true" }, svg("path", { d: icon })), title);
  const button = (text, onclick) => h("button", { type: "button", onclick }, text);
  update(document.querySelector("nav"), session && PAGES.map(link));
  update(document.querySelector("aside footer"),
    session && h("p", session.name ? [h("b", session.name), session.role, session.tenant && ` of ${session.tenant}`]
      : [h("b", `Replica ${session.replica}`), "No tokens in use"]),
    h("div",
      button(`Theme: ${theme()}`, () => (chooseTheme(nextTheme()), drawSideBar())),
      session && button("Keys", showKeys),
      session?.name && button("Sign out", () => (token.forget(), start()))));
}

function showKeys() {
  const keys = [...PAGES.map((page) => [page.title, `g ${page.key}`]), ["Search", "/"], ["Heat map", "← ↑ → ↓ Enter"]];
  const shown = Object.fromEntries(keys.map(([name, key]) => [name, key.split(" ").map((each) => h("kbd", each))]));
  dialog("Keys", facts(shown), h("button", "Close"));
}

let afterG = false;
addEventListener("keydown", (event) => {
  if (event.ctrlKey || event.metaKey || event.altKey || event.target.closest("input, textarea, select, dialog")) return;
  const page = afterG && PAGES.find((each) => each.key === event.key);
  afterG = !page && event.key === "g";
  if (page) location.hash = href(page.path);
  else if (event.key === "?") showKeys();
  else if (event.key === "/" && main.querySelector("[type=search]")) {
    event.preventDefault();
    main.querySelector("[type=search]").focus();
  }
});
addEventListener("hashchange", () => {
  openPage();
  main.focus({ preventScroll: true });
  scrollTo(0, 0);
});
addEventListener("ringyard:unauthenticated", () => session && start());
document.getElementById("skip").onclick = () => main.focus();
start();
