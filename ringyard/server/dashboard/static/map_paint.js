// Paint the visible part of the heat map.

import { counted } from "./format.js";
import { NO_RESOURCE } from "./map_data.js";
import { cornerOf, TITLE_HEIGHT } from "./map_layout.js";

export const HEAT_STEPS = 7;
export const STATE_COLOURS = { cordoned: "warn-fill", draining: "series-3", lost: "bad-fill" };
const LEAST_ROUNDED_PITCH = 13, LEAST_MARKED_PITCH = 10, LEAST_NUMBERED_PITCH = 30;
const PALEST_STRONG_SHADE = 4;

/** Idle and full hosts have shades of their own, and five more share the rest. */
const shade = (use) => (use === 0 ? 0 : use >= 100 ? HEAT_STEPS - 1 : 1 + Math.floor(use / 20));

export function paint(canvas, { width, height, top }, layout, hosts, cursor) {
  const style = getComputedStyle(canvas);
  const colour = (name) => style.getPropertyValue(`--${name}`);
  const palette = {
    heat: Array.from({ length: HEAT_STEPS }, (_, step) => colour(`heat-${step}`)),
    states: hosts.states.map((state) => state !== "ready" && colour(STATE_COLOURS[state] ?? "muted")),
    ...Object.fromEntries(["text", "muted", "edge", "sunken", "card"].map((name) => [name, colour(name)])),
    font: style.fontFamily,
  };
  [canvas.width, canvas.height] = [width * devicePixelRatio, height * devicePixelRatio];
  Object.assign(canvas.style, { width: `${width}px`, height: `${height}px` });
  const pen = canvas.getContext("2d");
  pen.scale(devicePixelRatio, devicePixelRatio);
  pen.translate(0, -top);
  layout.tiles.forEach(({ y, height: tileHeight, group }, tile) => {
    if (y > top + height || y + tileHeight < top) return;
    paintTitle(pen, layout, tile, hosts, palette);
    const firstSlot = (at) => Math.floor((at - y - TITLE_HEIGHT) / layout.pitch) * layout.columns;
    const end = Math.min(group.hosts.length, firstSlot(top + height) + layout.columns);
    for (let slot = Math.max(0, firstSlot(top)); slot < end; slot++) {
      const host = group.hosts[slot];
      paintHost(pen, cornerOf(layout, { tile, slot }), layout.pitch, hosts.use[host], palette.states[hosts.state[host]], palette);
    }
  });
  if (cursor) {
    Object.assign(pen, { strokeStyle: palette.text, lineWidth: 2 });
    pen.strokeRect(...cornerOf(layout, cursor), side(layout.pitch), side(layout.pitch));
  }
}

const side = (pitch) => pitch - (pitch >= 24 ? 3 : pitch >= 10 ? 2 : pitch >= 4 ? 1 : 0);

function paintHost(pen, [x, y], pitch, use, stateColour, palette) {
  const size = side(pitch);
  pen.fillStyle = stateColour || (use === NO_RESOURCE ? palette.sunken : palette.heat[shade(use)]);
  if (pitch < LEAST_ROUNDED_PITCH) pen.fillRect(x, y, size, size);
  else {
    pen.beginPath();
    pen.roundRect(x, y, size, size, pitch / 8);
    pen.fill();
  }
  if (pitch < LEAST_MARKED_PITCH) return;
  // Marks, so that colour is not the only sign.
  if (stateColour) {
    Object.assign(pen, { strokeStyle: palette.sunken, lineWidth: pitch / 12 });
    pen.beginPath();
    pen.moveTo(x + size * 0.25, y + size * 0.75);
    pen.lineTo(x + size * 0.75, y + size * 0.25);
    pen.stroke();
  } else if (use === NO_RESOURCE) {
    pen.fillStyle = palette.edge;
    pen.fillRect(x + size / 2 - 1, y + size / 2 - 1, 2, 2);
  } else if (use && pitch >= LEAST_NUMBERED_PITCH) {
    const fillStyle = shade(use) >= PALEST_STRONG_SHADE ? palette.card : palette.text;
    Object.assign(pen, { fillStyle, font: `500 11px ${palette.font}`, textAlign: "center" });
    pen.fillText(use, x + size / 2, y + size / 2 + 4);
    pen.textAlign = "start";
  }
}

export function meanUse(group, hosts) {
  let total = 0, count = 0;
  for (const host of group.hosts) {
    if (hosts.use[host] !== NO_RESOURCE) [total, count] = [total + hosts.use[host], count + 1];
  }
  return count ? Math.round(total / count) : null;
}

function paintTitle(pen, { tiles, tileWidth }, tile, hosts, palette) {
  const { x, y, group } = tiles[tile];
  const mean = meanUse(group, hosts);
  const parts = [counted(group.hosts.length, "host"), ...(mean === null ? [] : [`${mean}%`])];
  const baseline = y + TITLE_HEIGHT - 9;
  pen.font = `600 13px ${palette.font}`;
  let title = group.title;
  while (title.length > 2 && pen.measureText(title).width > tileWidth) title = `${title.slice(0, -2)}…`;
  const titleWidth = pen.measureText(title).width;
  pen.fillStyle = palette.text;
  pen.fillText(title, x, baseline);
  Object.assign(pen, { font: `12px ${palette.font}`, fillStyle: palette.muted });
  const note = [parts.join(" · "), parts.at(-1)].find((each) => titleWidth + 8 + pen.measureText(each).width <= tileWidth);
  if (note) pen.fillText(note, x + titleWidth + 8, baseline);
}
