import { get } from "./api.js";
import { h } from "./dom.js";
import { entry, plain } from "./format.js";
import { live } from "./live.js";
import { readingList } from "./page_host.js";
import { ago, badge, card, empty, heading, padded, table } from "./parts.js";

const KINDS = { filter: "filter", score: "score", gate: "gate", url: "plug-in", command: "plug-in" };

export function policiesPage({ signal }) {
  async function load() {
    const [policies, state, status] = await Promise.all([get("v1/policies", { limit: 1000 }), get("v1/state"), get("dashboard/status")]);
    return { policies: policies.items.toSorted((a, b) => a.priority - b.priority), site: state.site, calls: status.plugins };
  }
  return [
    heading("Policies", { about: "Gates hold requests back. Filters, scores and plug-ins choose among hosts, lowest priority first." }),
    live(signal, load, ({ policies, site, calls }) => [
      gateCard(policies.filter((each) => each.gate)),
      chainCard(policies.filter((each) => !each.gate), calls),
      card("Site readings", Object.keys(site).length ? readingList(site) : padded(h("p.muted", "None has been reported."))),
    ]),
  ];
}

const code = (text) => h("code.rule", [text].flat().join(" "));
const appliesTo = ({ when }) => (when ? code(when) : h("span.muted", "every request"));

function gateCard(gates) {
  return card("Gates", gates.length ? table(gates, {
    Gate: (each) => h("b", each.name),
    State: ({ status }) => status && h("div.chips", badge(status.state), h("small.muted", plain(status.detail))),
    "Open while": (each) => code(each.gate),
    "Applies to": appliesTo,
  }) : empty("No gates", "A gate holds requests back while a reading says that the site cannot take more."));
}

function health({ name, status, url, command }, calls) {
  if (status) return [badge(status.state), h("small.muted", plain(status.detail))];
  if (!url && !command) return badge("active");
  const last = entry(calls, name);
  if (!last) return badge("not called yet");
  return [badge(last.failure ? "failed" : "answered"), h("small.muted", ago(last.at * 1000), last.failure && `: it ${plain(last.failure)}`)];
}

function chainCard(steps, calls) {
  const field = (policy) => Object.keys(KINDS).find((each) => policy[each]);
  return card("Chain", steps.length ? table(steps, {
    Policy: (each) => h("b", each.name),
    Kind: (each) => badge(KINDS[field(each)], "accent"),
    "Priority#": (each) => each.priority,
    State: (each) => h("div.chips", health(each, calls)),
    Rule: (each) => code(each[field(each)]),
    "Applies to": appliesTo,
  }) : empty("No filters, scores or plug-ins", "Hosts are chosen by their room and labels alone."));
}
