// Why a request does not fit, and what would help.

import { h } from "./dom.js";
import { entry, number, plain, sentence } from "./format.js";
import { hostLink, href } from "./links.js";
import { badge, card, padded, table, wrapped } from "./parts.js";
import { causeTitle, reasonList } from "./request_parts.js";

const MOST_MEMBERS = 12;

/** What others can do about each kind of refusal, and the page to do it from. */
const REMEDIES = {
  no_room: ["Other requests are released, or hosts are added.", "hosts", "Hosts"],
  never_fits: ["A host that can hold it is added.", "hosts", "Hosts"],
  quota: ["The tenant releases something, or its quota or guarantee is raised.", "tenants", "Tenants"],
  gate_closed: ["The gate opens, when its reading allows.", "policies", "Gates"],
  policy_failed: ["The plug-in answers again.", "policies", "Policies"],
};

/** For identical instances, the count that a dry run confirmed is the only figure: the others leave out what may be evicted. */
export function whyNotCard(refusal, found) {
  const title = `Why not: ${causeTitle(refusal.code)}`;
  const isSet = found.members.length > 1 || found.conflict?.constraints.length > 0;
  const counted = refusal.code === "no_room" && !isSet && found.suggestions.some((each) => each.kind === "count");
  return [
    card(title, padded(h("p", counted ? "There is room for only some of its instances." : sentence(refusal.message)), reasonList(refusal.document.reasons))),
    isSet && roomCard(found),
  ];
}

export function roomCard({ conflict, members }) {
  const shortFirst = members.toSorted((a, b) => (b.fits < b.count) - (a.fits < a.count)).slice(0, MOST_MEMBERS);
  return card("Room for each member alone", padded(
    conflict && (conflict.members.length > 1 || conflict.constraints.length > 0) && h("p", h("b", "Conflict: "), `${conflict.text}.`),
    shortFirst.map((member) => [
      h("p.muted", h("b", member.name), ` wants ${number(member.count)}, and hosts have room for ${number(member.fits)}.`),
      reasonList(member.reasons),
    ])));
}

/** `replaces` is the uid of the waiter that the suggestions are for. */
export function helpCard({ suggestions, cut_short: cutShort }, code, { aside, ...trial }) {
  const [remedy, page, label] = entry(REMEDIES, code, []);
  const note = [suggestions.length && "A dry run confirmed each suggested change.", cutShort && "The search ran out of time, so there may be more."];
  return card(["What would help", aside],
    h("ul.rows", suggestions.map((each) => suggestion(each, trial)),
      remedy && h("li", h("span", remedy), h("a.button", { href: href(page) }, label)),
      !remedy && !suggestions.length && h("li.muted", "No change to the request was found to help.")),
    note.some(Boolean) && h("div.foot", note.filter(Boolean).join(" ")));
}

function suggestion({ text, request, uncordon }, { keepsId, replaces }) {
  const changed = { ...request, id: keepsId ? request.id : undefined };
  return h("li", h("span", sentence(text)),
    uncordon.length > 0
      ? h("span.chips", uncordon.slice(0, 3).map(hostLink))
      : h("a.button", { href: href("new", { document: JSON.stringify(changed), replaces }) }, "Try it"));
}

export function wishesCard(wishes) {
  return wishes?.length > 0 && card("Wishes", table(wishes, {
    Wish: (wish) => wrapped(wish.text),
    Result: (wish) => badge(wish.met ? "met" : "broken"),
    Detail: (wish) => wrapped(plain(wish.detail)),
  }));
}
