// The heat map as a control: one canvas the size of the window on it, moved over by scrolling, pointer or keys.

import { h } from "./dom.js";
import { counted } from "./format.js";
import { hostHref } from "./links.js";
import { NO_RESOURCE } from "./map_data.js";
import { cornerOf, fittingLayout, moved, placeAt, TITLE_HEIGHT } from "./map_layout.js";
import { meanUse, paint } from "./map_paint.js";
import { hideTip, showTip } from "./overlays.js";

const LEAST_HEIGHT = 360, HEIGHT_OF_THE_REST = 300; // As in figures.css.

export class HeatMap {
  #canvas = h("canvas");
  #spoken = h("div.unseen", { role: "status" });
  #groups = [];
  #layout = null;
  #cursor = null;
  #zoom = 0;
  #painting = false;

  /** `onGroup` hears of a click on a group's title. */
  constructor(hosts, onGroup, signal) {
    this.hosts = hosts;
    this.window = h("div.map", {
      tabindex: 0,
      role: "application",
      "aria-label": "Heat map of hosts. Arrow keys move, and Enter opens a host.",
      onscroll: () => this.repaint(),
      onpointermove: (event) => this.#point(event),
      onpointerleave: hideTip,
      onclick: (event) => this.#open(this.#placeUnder(event), onGroup),
      onkeydown: (event) => this.#press(event),
      onblur: () => this.#moveCursor(null),
    }, h("div", this.#canvas));
    this.element = h("div", this.window, this.#spoken);
    const observer = new ResizeObserver(() => requestAnimationFrame(() => this.#arrange()));
    observer.observe(this.window);
    signal.addEventListener("abort", () => observer.disconnect());
    addEventListener("ringyard:theme", () => this.repaint(), { signal });
  }

  show(groups) {
    this.#groups = groups;
    this.#cursor = null;
    this.element.hidden = !groups.length;
    this.#arrange();
  }

  zoomBy(steps) {
    this.#zoom += steps;
    this.#arrange();
  }

  repaint() {
    if (this.#painting) return;
    this.#painting = true;
    requestAnimationFrame(() => {
      this.#painting = false;
      const { clientWidth: width, clientHeight: height, scrollTop: top } = this.window;
      if (this.#layout) paint(this.#canvas, { width, height, top }, this.#layout, this.hosts, this.#cursor);
    });
  }

  #arrange() {
    const width = this.window.clientWidth;
    const height = Math.max(LEAST_HEIGHT, innerHeight - HEIGHT_OF_THE_REST);
    this.#layout = width && this.#groups.length ? fittingLayout(this.#groups, width, height, this.#zoom) : null;
    if (!this.#layout) return;
    this.#zoom = this.#layout.zoom;
    this.window.style.setProperty("--height", `${this.#layout.height}px`);
    this.repaint();
  }

  #placeUnder({ clientX, clientY }) {
    const box = this.window.getBoundingClientRect();
    return this.#layout && placeAt(this.#layout, clientX - box.left, clientY - box.top + this.window.scrollTop);
  }

  /** A title and some lines. */
  #describe({ tile, slot }) {
    const { hosts } = this, group = this.#groups[tile];
    const resource = hosts.resource || "the fullest resource";
    if (slot < 0) {
      const mean = meanUse(group, hosts);
      return [group.title, counted(group.hosts.length, "host"), mean === null ? `no ${resource}` : `on average ${mean}% of ${resource} in use`];
    }
    const host = group.hosts[slot];
    const use = hosts.use[host] === NO_RESOURCE ? `has no ${hosts.resource || "resources"}` : `${hosts.use[host]}% of ${resource} in use`;
    return [hosts.names[host], use, `${hosts.stateOf(host)}, owned by ${hosts.owners[host]}`];
  }

  #tell(place, x, y) {
    const [title, ...lines] = this.#describe(place);
    showTip(x, y, h("b", title), lines.map((line) => h("span.muted", line)));
  }

  #point(event) {
    const place = this.#placeUnder(event);
    this.window.classList.toggle("pointing", Boolean(place));
    if (place) this.#tell(place, event.clientX, event.clientY);
    else hideTip();
  }

  #open(place, onGroup) {
    if (!place) return;
    const group = this.#groups[place.tile];
    if (place.slot < 0) onGroup(group);
    else location.hash = hostHref(this.hosts.names[group.hosts[place.slot]]);
  }

  #press(event) {
    if (!this.#layout || event.altKey || event.ctrlKey || event.metaKey) return;
    if (event.key === "Enter") return this.#open(this.#cursor);
    const first = { tile: 0, slot: 0 };
    const next = moved(this.#layout, this.#cursor ?? first, event.key);
    if (!next) return;
    event.preventDefault();
    this.#moveCursor(this.#cursor || event.key === "End" ? next : first);
  }

  #moveCursor(place) {
    this.#cursor = place;
    this.repaint();
    if (!place) return hideTip();
    const [x, y] = cornerOf(this.#layout, place);
    const { pitch } = this.#layout, { scrollTop, clientHeight } = this.window;
    this.window.scrollTop = Math.max(Math.min(scrollTop, y - TITLE_HEIGHT), y + pitch - clientHeight);
    const box = this.window.getBoundingClientRect();
    this.#tell(place, box.left + x + pitch / 2, box.top + y + pitch / 2 - this.window.scrollTop);
    this.#spoken.textContent = this.#describe(place).join(", ");
  }
}
