import { get } from "./api.js";
import { h } from "./dom.js";
import { live } from "./live.js";
import { readingList } from "./page_host.js";
import { badge, card, empty, heading, padded, table } from "./parts.js";

const KINDS = { filter: "filter", score: "score", gate: "gate", url: "plug-in", command: "plug-in" };

export function policiesPage({ signal }) {
  async function load() {
    const [policies, state] = await Promise.all([get("v1/policies", { limit: 1000 }), get("v1/state")]);
    return { policies: policies.items.toSorted((a, b) => a.priority - b.priority), site: state.site };
  }
  return [
    heading("Policies", { about: "Gates hold requests back. Filters, scores and plug-ins choose among hosts, lowest priority first." }),
    live(signal, load, ({ policies, site }) => [
      gateCard(policies.filter((each) => each.gate)),
      chainCard(policies.filter((each) => !each.gate)),
      card("Site readings", Object.keys(site).length ? readingList(site) : padded(h("p.muted", "None has been reported."))),
    ]),
  ];
}

const code = (text) => h("code.rule", [text].flat().join(" "));
const appliesTo = ({ when }) => (when ? code(when) : h("span.muted", "every request"));

function gateCard(gates) {
  return card("Gates", gates.length ? table(gates, {
    Gate: (each) => h("b", each.name),
    State: ({ status }) => status && h("div.chips", badge(status.state), h("small.muted", status.detail)),
    "Open while": (each) => code(each.gate),
    "Applies to": appliesTo,
  }) : empty("No gates", "A gate holds requests back while a reading says that the site cannot take more."));
}

function chainCard(steps) {
  const field = (policy) => Object.keys(KINDS).find((each) => policy[each]);
  return card("Chain", steps.length ? table(steps, {
    Policy: (each) => h("b", each.name),
    Kind: (each) => badge(KINDS[field(each)], "accent"),
    "Priority#": (each) => each.priority,
    Rule: (each) => h("div.chips", code(each[field(each)]), each.status ? h("small.muted", each.status.detail) : ""),
    "Applies to": appliesTo,
  }) : empty("No filters, scores or plug-ins", "Hosts are chosen by their room and labels alone."));
}
