import { get } from "./api.js";
import { h } from "./dom.js";
import { capitalised, number, secondsSince, sentence, span } from "./format.js";
import { href, requestLink } from "./links.js";
import { live } from "./live.js";
import { card, clipped, command, empty, heading, pager, table } from "./parts.js";
import { asks, causeTitle, releaseButton } from "./request_parts.js";

const PAGE = 100;

export function queuePage({ signal, session, query: { cursor } }) {
  return [
    heading("Queue", { about: "Requests that wait, in the order in which they are tried. Open one to see what would help." }),
    live(signal, () => get("v1/queue", { cursor, limit: PAGE }), (page) => listing(page, session, cursor)),
  ];
}

function listing({ items, next, total }, session, cursor) {
  if (!items.length && !cursor) {
    return card(null, empty("Nothing waits", "A request with a wait queues here when it cannot be placed at once.",
      command("ringyard submit --cpu 2 --memory 4Gi --wait 10m")));
  }
  return card(null,
    table(items, {
      Place: (each) => each.position && number(each.position),
      Request: requestLink,
      Tenant: (each) => clipped(each.tenant),
      "Priority#": (each) => each.priority ?? 0,
      "Waiting#": (each) => span(secondsSince(each.submitted_at)),
      Asks: (each) => asks(each.members),
      Why: (each) => h("div.why", h("b", capitalised(causeTitle(each.code))), each.detail && h("span.muted", sentence(each.detail))),
      "#": session.may_submit && ((each) => releaseButton(session, each)),
    }),
    (next || cursor) && pager(`${number(total)} in all`, cursor && href("queue"), next && href("queue", { cursor: next })));
}
