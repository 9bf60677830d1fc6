// A form to plan and submit. Its fields are in the address, so a draft can be shared; opening one sends nothing.

import { call } from "./api.js";
import { h, update } from "./dom.js";
import { helpCard, roomCard, wishesCard } from "./explanation.js";
import { sentence } from "./format.js";
import { address, href, remember, requestHref } from "./links.js";
import { toast } from "./overlays.js";
import { card, empty, field, heading, notice, padded, select } from "./parts.js";
import { placementCard, reasonList, routeCard } from "./request_parts.js";

const FIRST_VALUES = { count: "1", cpu: "1", memory: "1Gi" };
const PLAIN_RESOURCES = ["cpu", "memory", "gpu"];

export function submitPage({ signal, session, query }) {
  const asDocument = "document" in query;
  const values = { ...FIRST_VALUES, tenant: session.tenant, ...query };
  const result = h("div.stack", { "aria-live": "polite" },
    card(null, empty("Plan first, if you like", "A plan shows where the request would go, or why it does not fit. It changes nothing.")));
  // One id for each draft, so that sending it again after a lost answer places it once.
  let madeUpId = newId();

  const typed = () => Object.fromEntries(new FormData(form));
  const body = () => (asDocument ? withId(typed().document, madeUpId) : JSON.stringify({ id: madeUpId, ...requestOf(typed()) }));

  async function send(event) {
    event.preventDefault();
    if (form.ariaBusy) return;
    form.ariaBusy = "true";
    update(result, h("div.skeleton"));
    try {
      update(result, await (event.submitter?.value === "submit" ? submit : plan)(body()));
    } catch (problem) {
      update(result, refusal(problem));
    }
    form.ariaBusy = null;
    result.scrollIntoView({ block: "nearest" });
  }

  async function submit(text) {
    try {
      const request = await call("POST", "v1/requests", {}, text);
      toast("good", `${request.id} is ${request.state}.`);
      if (!signal.aborted) location.hash = requestHref(request);
      return null;
    } catch (problem) {
      if (!["no_room", "never_fits"].includes(problem.code)) throw problem;
      return [notice("bad", "Refused", "Nothing was stored. With a wait, it would queue instead."), await plan(text)];
    }
  }

  function edited({ target }) {
    madeUpId = newId();
    remember({ [target.name]: target.value || " " });
  }

  function switchEditor() {
    const { document: _, ...fields } = address().query;
    try {
      location.hash = href("new", asDocument ? fields : { ...fields, document: JSON.stringify(requestOf(typed())) });
    } catch (problem) {
      update(result, refusal(problem));
    }
  }

  const form = h("form", { onsubmit: send, oninput: edited }, padded(
    asDocument ? documentEditor(query.document) : fieldEditor(values, session),
    h("div.toolbar",
      h("div.actions",
        h("button", { value: "plan" }, "Plan"),
        session.may_submit ? h("button.primary", { value: "submit" }, "Submit") : h("span.muted", "Your token may plan, but not submit.")),
      h("button", { type: "button", onclick: switchEditor }, asDocument ? "Back to the form" : "Edit as JSON"))));
  return [heading("New request", { about: "A request is placed whole or not at all." }), h("div.columns.top", card(null, form), result)];
}

async function plan(text) {
  const found = await call("POST", "v1/explain", {}, text);
  if (found.outcome !== "fits") return [roomCard(found, "Why not", found.detail), helpCard(found, found.outcome)];
  return [
    notice("good", "It fits", "Nothing is held: other requests may take the room first."),
    placementCard(found.instances, "It would get"), routeCard(found.route, "would place it"), wishesCard(found.wishes),
  ];
}

function refusal(problem) {
  const title = problem.passing ? "No answer; it is safe to send this again" : problem.status === 409 ? "Refused" : "Not accepted";
  return [notice("bad", title, sentence(problem.message), reasonList(problem.document?.reasons))];
}

const newId = () => `web-${crypto.getRandomValues(new Uint32Array(2)).reduce((text, part) => text + part.toString(36), "")}`;

/** Add an id to a document without one. The text is otherwise untouched, and the replica judges it. */
function withId(text, id) {
  try {
    const given = JSON.parse(text);
    return "id" in given || !Object.keys(given).length ? text : text.replace("{", `{"id": "${id}",`);
  } catch {
    return text;
  }
}

function documentEditor(text) {
  let shown = text;
  try {
    if (!text.includes("\n") && JSON.stringify(JSON.parse(text)) === text) shown = JSON.stringify(JSON.parse(text), null, 2);
  } catch {
    // A draft that is not JSON yet is shown as it was typed.
  }
  return field("Request", h("textarea", { name: "document", rows: 20, spellcheck: "false" }, shown),
    "Any field of POST /v1/requests, such as members and constraints.");
}

function fieldEditor(values, session) {
  const input = (label, name, placeholder, hint) => field(label, h("input", {
    name, placeholder, value: values[name]?.trim(), spellcheck: "false", autocomplete: "off", readonly: name === "tenant" && Boolean(session.tenant),
  }), hint);
  const row = (...fields) => h("div.fields", fields);
  return [
    row(input("Id", "id", "made up if empty"), input("Tenant", "tenant", "default"), input("Instances", "count", "1")),
    row(input("CPU each", "cpu", "2 or 500m"), input("Memory each", "memory", "4Gi"), input("GPU each", "gpu", "1 or 0.25")),
    row(input("Other resources", "resources", "disk=100Gi, iops=500"), input("From pools", "shared", "ip=1")),
    row(input("Only on hosts with", "where", "zone in (a,b), !spot"), input("One for each", "apart", "rack")),
    row(input("Wait for room", "wait", "10m or forever"), input("Priority", "priority", "0"),
      field("Strategy", select([["pack", "Pack"], ["spread", "Spread"]], values.strategy, null, "strategy"))),
  ];
}

function requestOf(typed) {
  const given = Object.fromEntries(Object.entries(typed).map(([name, text]) => [name, text.trim()]).filter(([, text]) => text));
  const { id, tenant, where, wait, strategy } = given;
  const plain = PLAIN_RESOURCES.filter((name) => given[name]).map((name) => [name, given[name]]);
  const request = {
    id, tenant, where, strategy,
    wait: /^[\d.]+$/.test(wait) ? `${wait}s` : wait,
    count: wholeNumber(given.count, "Instances"),
    priority: wholeNumber(given.priority, "Priority"),
    resources: amountsOf([...plain, ...pairs(given.resources, "Other resources")]),
    shared: given.shared && amountsOf(pairs(given.shared, "From pools")),
    constraints: given.apart && [{ type: "apart", by: given.apart }],
  };
  return Object.fromEntries(Object.entries(request).filter(([, value]) => value !== undefined));
}

function wholeNumber(text, label) {
  if (text !== undefined && !/^[-+]?\d{1,15}$/.test(text)) throw new Error(`${label}: "${text}" is not a whole number`);
  return text && Number(text);
}

function pairs(text, label) {
  return (text ?? "").split(",").filter((part) => part.trim()).map((part) => {
    const pair = part.split("=").map((side) => side.trim());
    if (pair.length !== 2 || pair.includes("")) throw new Error(`${label}: "${part.trim()}" is not NAME=AMOUNT`);
    return pair;
  });
}

function amountsOf(entries) {
  const twice = entries.find(([name], index) => entries.findIndex(([other]) => other === name) < index);
  if (twice) throw new Error(`The resource ${twice[0]} is given twice`);
  return Object.fromEntries(entries);
}
