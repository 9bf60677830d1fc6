// The small pieces that pages are made of.

import { otherReplicas } from "./api.js";
import { h } from "./dom.js";
import { amount, entry, inUsualOrder, moment, percent, secondsSince, sentence, span } from "./format.js";

const MOST_NARROW_COLUMNS = 3; // On a phone, a wider table shows each row as a block.
const TONES = {
  good: ["ready", "placed", "fits", "open", "met", "serving", "running", "succeeded", "active", "answered"],
  warn: ["pending", "cordoned", "draining", "loading", "undecided", "exhausted"],
  bad: ["lost", "silent", "closed", "broken", "preempted", "no_room", "never_fits", "no store", "failed"],
};

export function heading(title, { trail, about, badges, actions } = {}) {
  return h("header.heading",
    h("div",
      trail && h("a.trail", { href: trail.href }, trail.text),
      h("div.title", h("h1", title), badges),
      about && h("p.muted", about)),
    h("div.actions", actions));
}

export function card(title, ...content) {
  const [text, aside] = Array.isArray(title) ? title : [title];
  return h("section.card", text && h("header", h("h2", text), aside && h("div.aside", aside)), content);
}

export const padded = (...content) => h("div.padded", content);

export function badge(text, tone = Object.keys(TONES).find((each) => TONES[each].includes(text))) {
  return h("span.badge", { class: tone }, text.replaceAll("_", " "));
}

/** `columns` maps each header to a function of the row. A header that ends in # is for numbers. */
export function table(rows, columns) {
  const entries = Object.entries(columns).filter(([, cell]) => cell);
  const kind = (header) => (header.endsWith("#") ? "number" : null);
  const title = (header) => header.replace(/#$/, "");
  const cells = (row) => entries.map(([name, cell]) => h("td", { class: kind(name), "data-title": title(name) }, [cell(row)]));
  return h("div.scroller", h("table", { class: entries.length > MOST_NARROW_COLUMNS && "wide" },
    h("thead", h("tr", entries.map(([name]) => h("th", { scope: "col", class: kind(name) }, title(name))))),
    h("tbody", rows.map((row) => h("tr", { "data-key": row.uid ?? row.name }, cells(row))))));
}

export function facts(values) {
  const given = Object.entries(values).filter(([, value]) => value || value === 0);
  return h("dl.facts", given.map(([name, value]) => h("div", h("dt", name), h("dd", [value]))));
}

export function bar(share, tone = share >= 1 ? "bad" : share >= 0.85 ? "warn" : null) {
  return h("span.bar", h("span", { class: tone, style: { width: `${Math.min(share, 1) * 100}%` } }));
}

export function gauge(resource, used, capacity, label = resource, tone = undefined) {
  const share = capacity ? used / capacity : Number(used > 0);
  const figures = `${amount(resource, used, capacity)} of ${amount(resource, capacity)}`;
  return h("div.gauge", h("span.name", label), h("span.muted", figures), h("b", percent(share)), bar(share, tone));
}

export function gauges(used, capacity) {
  const one = (name) => gauge(name, entry(used, name, 0), capacity[name]);
  return h("div.gauges", inUsualOrder(Object.keys(capacity)).map(one));
}

export function stat(label, value, note, href) {
  return h(href ? "a.stat" : "div.stat", { href }, h("span.muted", label), h("b", value), h("small.muted", note));
}

export function ago(at) {
  const date = new Date(at);
  return h("time", { datetime: date.toISOString(), title: date.toLocaleString() }, `${span(secondsSince(date))} ago`);
}

export const period = (start, end) => (end ? `${moment(start)} to ${moment(end)}` : `from ${moment(start)}`);

/** A name that is cut short where it would push other columns off the screen. */
export const clipped = (text) => h("span.clipped", { title: text }, text);

/** A cell's text that may take several lines. */
export const wrapped = (text) => text && h("span.wrapped", text);

/** The foot of a list, with links to those of its first and next pages that there are. */
export function pager(note, first, next) {
  return h("div.foot", note, h("div.actions",
    first && h("a.button", { href: first }, "First page"), next && h("a.button", { href: next }, "Next page")));
}

/** Links to this page on the other replicas, if this one gave no answer. */
export function elsewhere(problem) {
  const links = [...otherReplicas].map(([name, url]) => [" ", h("a", { href: `${url}/${location.hash}` }, name)]);
  return problem.status === 0 && links.length > 0 && h("p", "Open this page on another replica:", links);
}

export function empty(title, text, ...more) {
  return h("div.empty", h("h3", title), h("p.muted", text), more);
}

export const command = (text) => h("pre.command", text);

export function notice(tone, title, ...content) {
  return h("div.notice", { class: tone, role: tone === "bad" ? "alert" : null }, h("b", title), h("div", content));
}

export function failure(problem) {
  const titles = { 0: "Cannot reach the cluster", 400: "Not understood", 403: "Not allowed", 404: "Not found" };
  const advice = problem.transient ? " This page keeps trying." : "";
  return card(null, h("div", { role: "alert" },
    empty(titles[problem.status] ?? "The cluster could not answer", sentence(problem.message) + advice, elsewhere(problem))));
}

export function field(label, control, hint) {
  return h("label.field", h("span", label), control, hint && h("small.muted", hint));
}

/** `options` are [value, text] pairs. */
export function select(options, chosen, onChoice, name) {
  const option = ([value, text]) => h("option", { value, selected: value === chosen }, text);
  return h("select", { name, onchange: onChoice && ((event) => onChoice(event.target.value)) }, options.map(option));
}

/** `options` are [text, href, current] triples. */
export function tabs(label, options) {
  const tab = ([text, href, current]) => h("a", { href, "aria-current": current && "true" }, text);
  return h("div.tabs", { role: "group", "aria-label": label }, options.map(tab));
}

export function source(summary, value) {
  return h("details.source", h("summary", summary), h("pre", JSON.stringify(value, null, 2)));
}
