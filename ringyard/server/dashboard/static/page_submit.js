// A form to plan and submit. Its fields are in the address, so a draft can be shared; opening one sends nothing.

import { h, update } from "./dom.js";
import { fieldsOf, requestOf } from "./draft.js";
import { sentence } from "./format.js";
import { href, remember, requestHref } from "./links.js";
import { card, empty, field, heading, notice, padded, select } from "./parts.js";
import { reasonList } from "./request_parts.js";
import { plan, submit } from "./submission.js";

const FIRST_VALUES = { count: "1", cpu: "1", memory: "1Gi" };

export function submitPage({ signal, session, query }) {
  const asDocument = "document" in query;
  const values = { ...FIRST_VALUES, tenant: session.tenant, ...query };
  const result = h("div.stack", { "aria-live": "polite" },
    card(null, empty("Plan first, if you like", "A plan shows where the request would go, or why it does not fit. It changes nothing.")));
  const { replaces } = query;
  let edits = 0, answered = false;

  const typed = () => Object.fromEntries(new FormData(form));
  const open = (request) => !signal.aborted && (location.hash = requestHref(request));
  const outdated = () => notice("warn", "The request has changed", "Plan again to see what it would get now.");

  async function send(event) {
    event.preventDefault();
    if (form.ariaBusy) return;
    form.ariaBusy = "true";
    update(result, h("div.skeleton"));
    const [submits, editsBefore] = [event.submitter?.value === "submit", edits];
    let answer;
    try {
      const text = asDocument ? typed().document : JSON.stringify(requestOf(typed()));
      answer = await (submits ? submit(text, replaces, open) : plan(text, replaces));
    } catch (problem) {
      answer = refusal(problem);
    }
    update(result, edits !== editsBefore && outdated(), (submits || edits === editsBefore) && answer);
    answered = true;
    form.ariaBusy = null;
    result.scrollIntoView({ block: "nearest" });
  }

  function edited({ target }) {
    edits++;
    if (answered && !form.ariaBusy) update(result, outdated());
    remember({ [target.name]: target.value || " " });
  }

  function switchEditor() {
    try {
      const draft = asDocument ? fieldsOf(typed().document) : { document: JSON.stringify(requestOf(typed())) };
      location.hash = href("new", { ...draft, replaces });
    } catch (problem) {
      update(result, refusal(problem));
      answered = true;
    }
  }

  const form = h("form", { onsubmit: send, oninput: edited }, padded(
    asDocument ? documentEditor(query.document) : fieldEditor(values, session),
    h("div.toolbar",
      h("div.actions",
        h("button", { value: "plan" }, "Plan"),
        session.may_submit ? h("button.primary", { value: "submit" }, "Submit") : h("span.muted", "Your token may plan, but not submit.")),
      h("button", { type: "button", onclick: switchEditor }, asDocument ? "Back to the form" : "Edit as JSON"))));
  const about = replaces ? "It replaces the waiter that has its id, if that still waits." : "A request is placed whole or not at all.";
  return [heading("New request", { about }), h("div.columns.top", card(null, form), result)];
}

function refusal(problem) {
  const title = problem.transient ? "No answer; it is safe to send this again" : problem.status === 409 ? "Refused" : "Not accepted";
  return [notice("bad", title, sentence(problem.message), reasonList(problem.document?.reasons))];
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
