import { dot, key } from "./chart.js";
import { h, update } from "./dom.js";
import { counted, inUsualOrder, naturalOrder, number, selector, sentence, sum } from "./format.js";
import { hostLink, href, remember } from "./links.js";
import { refreshAll, repeat, staleNotice } from "./live.js";
import { BY_REPLICA, HostColumns, NO_RESOURCE } from "./map_data.js";
import { HEAT_STEPS, STATE_COLOURS } from "./map_paint.js";
import { HeatMap } from "./map_view.js";
import { noHosts } from "./page_overview.js";
import { badge, bar, card, empty, failure, field, heading, notice, padded, select, table } from "./parts.js";

const LISTED = 15;
const TYPING_MS = 300;
const STATES = ["ready", ...Object.keys(STATE_COLOURS)];
const UNGROUPED = "(none)";
const WIDE_GROUPS = ["zone", "topology.kubernetes.io/zone", "partition"];
const MOST_HOSTS_BY_RACK = 2000;

export function hostsPage({ signal, query }) {
  const view = { resource: query.resource ?? "", by: query.by, where: query.where ?? "", name: query.name ?? "", state: query.state ?? "" };
  const hosts = new HostColumns();
  const map = new HeatMap(hosts, narrowTo, signal);
  const [notices, nothing, legend, list] = [h("div.stack"), h("div"), h("div"), h("div.stack")];
  const [resourceChoice, groupChoice] = [h("div"), h("div")];
  let groups = [], grouped = 0, shownAt = null, typing = null;
  let page = Math.max(0, Number.parseInt(query.page) || 0);

  function change(changes) {
    Object.assign(view, changes);
    page = 0;
    remember({ ...changes, page: null });
    clearTimeout(typing);
    if (("name" in changes || "state" in changes) && shownAt) draw(true);
    else typing = setTimeout(refreshAll, "where" in changes ? TYPING_MS : 0);
  }

  function turnTo(wanted) {
    remember({ page: (page = wanted) || null });
    draw(false);
  }

  function narrowTo({ value }) {
    if (!hosts.by || hosts.by === BY_REPLICA) return;
    const term = value === null ? `!${hosts.by}` : selector({ [hosts.by]: value });
    location.hash = href("hosts", { ...view, where: view.where && view.where !== term ? `${view.where}, ${term}` : term });
  }

  function draw(regroup) {
    if (regroup || view.state) map.show((groups = hosts.groups(view.name, view.state)));
    map.repaint();
    const count = sum(groups.map((group) => group.hosts.length));
    const filtered = view.where || view.name || view.state;
    update(nothing, !count && (filtered ? empty("No host matches", "Try a shorter name, or fewer labels.") : noHosts()));
    update(legend, count > 0 && legendOf(count, hosts, map));
    update(list, count > 0 && listOf(groups, count, hosts, Math.min(page, Math.ceil(count / LISTED) - 1), turnTo));
  }

  function drawChoices({ resources, labels }) {
    const pairs = (names) => names.filter((name) => name && !name.startsWith("(")).map((name) => [name, name]);
    const colours = [["", "Fullest resource"], ...pairs(inUsualOrder([...resources, view.resource]))];
    const groupings = [[UNGROUPED, "Nothing"], [BY_REPLICA, "Replica"], ...pairs([...new Set([...labels, view.by])].sort(naturalOrder))];
    update(resourceChoice, field("Colour by", select(colours, view.resource, (resource) => change({ resource }))));
    update(groupChoice, field("Group by", select(groupings, view.by ?? UNGROUPED, (by) => change({ by }))));
  }

  async function step() {
    try {
      const answer = await hosts.load({ ...view, by: view.by === UNGROUPED ? undefined : view.by });
      if (view.by === undefined) {
        const usual = hosts.names.length > MOST_HOSTS_BY_RACK ? [...WIDE_GROUPS, "rack"] : ["rack", ...WIDE_GROUPS];
        view.by = usual.find((label) => answer.labels.includes(label)) ?? UNGROUPED;
        if (!signal.aborted) remember({ by: view.by }); // Or a link to a filtered map would choose again, among fewer hosts.
        if (view.by !== UNGROUPED) return step();
      }
      shownAt = new Date();
      drawChoices(answer);
      update(notices,
        answer.old && notice("warn", "This map is old", "The store cannot be reached, so this is what the replicas last knew."),
        answer.missing.length > 0 &&
        notice("warn", "Some hosts are missing", `These replicas are silent, or still loading: ${answer.missing.join(", ")}.`));
      draw(grouped !== hosts.version);
      grouped = hosts.version;
      return answer.interval_seconds;
    } catch (problem) {
      if (problem.status === undefined) reportError(problem);
      if (problem.status === 400) update(notices, notice("bad", "The filter was not understood", sentence(problem.message), shownAt && " The map below is of the last one that was."));
      else update(notices, shownAt ? staleNotice(problem, shownAt) : failure(problem));
    }
  }

  const input = (name, placeholder) =>
    h("input", { type: "search", value: view[name], placeholder, spellcheck: "false", oninput: ({ target }) => change({ [name]: target.value }) });
  drawChoices({ resources: [], labels: [] });
  map.show([]);
  repeat(signal, step, { longestPause: 10 });
  return [
    heading("Hosts"),
    notices,
    card(null,
      h("div.controls", padded(h("div.fields",
        field("Name", input("name", "Any part of it")),
        field("Labels", input("where", "zone=a, !spot")),
        field("State", select([["", "Any"], ...STATES.map((each) => [each, each])], view.state, (state) => change({ state }))),
        resourceChoice, groupChoice))),
      map.element, nothing, legend),
    list,
  ];
}

function legendOf(count, hosts, map) {
  const zoom = (text, label, steps) => h("button", { type: "button", "aria-label": label, onclick: () => map.zoomBy(steps) }, text);
  return h("div.foot",
    h("div.aside",
      h("span.ramp", "idle", Array.from({ length: HEAT_STEPS }, (_, step) => dot(`heat-${step}`)), "full"),
      Object.entries(STATE_COLOURS).map(([state, colour]) => key(colour, state)),
      hosts.resource && h("span", `blank: no ${hosts.resource}`)),
    h("div.actions", h("span", counted(count, "host")), zoom("−", "Zoom out", -1), zoom("+", "Zoom in", 1)));
}

/** Hosts that are out of service, then the fullest. Counting into ranks avoids sorting them all. */
function listOf(groups, count, hosts, page, turnTo) {
  const [first, end] = [page * LISTED, Math.min((page + 1) * LISTED, count)];
  const ranks = [];
  for (const group of groups) {
    for (const host of group.hosts) {
      const use = hosts.use[host];
      const rank = (ranks[hosts.state[host] ? 0 : use === NO_RESOURCE ? NO_RESOURCE + 1 : NO_RESOURCE - use] ??= []);
      if (rank.length < end) rank.push({ host, group, name: hosts.names[host] });
    }
  }
  const note = count > LISTED && "Those out of service, then the fullest";
  const turn = (text, wanted, disabled) => h("button", { type: "button", disabled, onclick: () => turnTo(wanted) }, text);
  return card(["Hosts in the map", note], table(ranks.flat().slice(first, end), {
    Host: ({ host }) => hostLink(hosts.names[host]),
    State: ({ host }) => badge(hosts.stateOf(host)),
    Group: hosts.by && hosts.by !== BY_REPLICA && (({ group }) => group.title),
    Replica: ({ host }) => hosts.owners[host],
    "In use": ({ host }) => hosts.use[host] !== NO_RESOURCE && h("div.share", bar(hosts.use[host] / 100, "accent"), `${hosts.use[host]}%`),
  }), count > LISTED && h("div.foot", `${number(first + 1)} to ${number(end)} of ${number(count)}`,
    h("div.actions", turn("Previous", page - 1, !page), turn("Next", page + 1, end === count))));
}
