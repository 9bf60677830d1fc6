// Plan and submit a draft. Each gives what to show. `replaces` is the uid of a waiter that the draft is to replace.

import { call, getIfAny, path } from "./api.js";
import { h } from "./dom.js";
import { forgetId, parsed, withId } from "./draft.js";
import { helpCard, whyNotCard, wishesCard } from "./explanation.js";
import { counted, sentence } from "./format.js";
import { requestHref, requestLink } from "./links.js";
import { ask, toast } from "./overlays.js";
import { notice } from "./parts.js";
import { LIVE_STATES, placementCard, releaseAsSeen, routeCard } from "./request_parts.js";

const MOST_VICTIMS = 20;

export async function plan(text, replaces) {
  const holder = await holderOfId(text);
  if (holder && !isWaiter(holder, replaces)) return idTaken(holder);
  const found = await planned(text);
  if (found.refusal) return whyNot(text, found.refusal, replaces);
  const caveat = h("p", "The hosts are an example. Nothing is held, and a submit chooses anew.");
  return [
    found.evicts.length ? notice("warn", `It fits only by evicting ${counted(found.evicts.length, "request")}`, victimList(found.evicts), caveat)
      : notice("good", "It fits", caveat),
    placementCard(found.instances, "It could get"), routeCard(found.route, "would place it"), wishesCard(found.wishes),
  ];
}

/** `open` is called with the request once it is stored. */
export async function submit(draft, replaces, open) {
  const text = withId(draft);
  const holder = await holderOfId(text);
  if (holder && text !== draft) return done(holder, `${holder.id} had arrived already, and is ${holder.state}.`);
  if (holder && !isWaiter(holder, replaces)) return idTaken(holder);

  const { refusal, evicts = [] } = await planned(text);
  const { wait, after } = parsed(text);
  const mayQueue = (wait || after?.length > 0) && !(holder && refusal?.code === "never_fits"); // No waiter is given up for that.
  if (refusal && !mayQueue) return refused(refusal);
  if ((holder || evicts.length) && !(await agreed(holder, evicts))) return notice("warn", "Not submitted", "Nothing has changed.");
  if (holder) await releaseAsSeen(holder);
  try {
    const request = await call("POST", "v1/requests", {}, text);
    const evicted = request.evicts?.length ? ` It evicted ${counted(request.evicts.length, "request")}.` : "";
    return LIVE_STATES.includes(request.state) ? done(request, `${request.id} is ${request.state}.${evicted}`) : idTaken(request);
  } catch (problem) {
    if (holder) toast("bad", `The waiter ${holder.id} was cancelled, but this draft has not taken its place.`);
    if (!["no_room", "never_fits"].includes(problem.code)) throw problem;
    return refused(problem);
  }

  function done(request, message) {
    forgetId(draft);
    toast(LIVE_STATES.includes(request.state) ? "good" : "bad", message);
    open(request);
  }

  async function refused(problem) {
    const advice = problem.code === "never_fits" ? "" : " With a wait, it would queue instead.";
    return [notice("bad", "Refused", `Nothing was stored.${advice}`), await whyNot(draft, problem, replaces)];
  }
}

const isWaiter = (request, uid) => request.uid === uid && request.state === "pending";

function holderOfId(text) {
  const { id, tenant } = parsed(text);
  return typeof id === "string" && id ? getIfAny(path`v1/requests/${id}`, { tenant }) : null;
}

async function planned(text) {
  try {
    return await call("POST", "v1/plan", {}, text);
  } catch (refusal) {
    if (refusal.status !== 409) throw refusal;
    return { refusal };
  }
}

async function whyNot(text, refusal, replaces) {
  const found = await call("POST", "v1/explain", {}, text);
  return [whyNotCard(refusal, found), helpCard(found, refusal.code, { keepsId: "id" in parsed(text), replaces })];
}

function idTaken(holder) {
  const [title, remedy] = LIVE_STATES.includes(holder.state) ? ["is in use", "release"] : ["belongs to a request that has ended", "delete"];
  return notice("bad", `The id ${holder.id} ${title}`,
    h("p", sentence(`its state is ${holder.state}, and nothing was sent. Choose another id, or ${remedy} that request first`)),
    h("p", h("a", { href: requestHref(holder) }, "Open it")));
}

function agreed(waiter, victims) {
  return ask(victims.length ? `Evict ${counted(victims.length, "request")}?` : `Replace the waiter ${waiter.id}?`, [
    waiter && h("p", `The waiter ${waiter.id} is cancelled, and this request takes its id. It does not keep its place in the queue.`),
    victims.length > 0 && [h("p", "As things stand, this work is stopped to make room:"), victimList(victims)],
  ], victims.length ? "Evict and submit" : "Replace");
}

function victimList(victims) {
  const named = victims.filter((each) => each.id).slice(0, MOST_VICTIMS);
  const others = victims.length - named.length;
  return h("ul.victims", named.map((each) => h("li", requestLink(each), ` of ${each.tenant}`)),
    others > 0 && h("li", victims.every((each) => each.id) ? `and ${others} more` : `${counted(others, "request")} of other tenants`));
}
