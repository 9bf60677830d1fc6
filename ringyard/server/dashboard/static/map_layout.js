// Where each host's square goes: groups are tiles in a grid, and hosts fill a tile row by row.

export const TITLE_HEIGHT = 24;
const TILE_GAP = 20;
const LEAST_TILE_WIDTH = 132;
const PITCHES = [56, 44, 36, 30, 24, 20, 16, 13, 10, 8, 6, 5, 4, 3, 2];
const SCROLLING_PITCH = 8;

/** The largest squares with which all fit `height`; if none do, squares that are easy to point at. */
export function fittingLayout(groups, width, height, zoom) {
  const fitting = PITCHES.findIndex((pitch) => layOut(groups, width, pitch).height <= height);
  const usual = fitting < 0 ? PITCHES.indexOf(SCROLLING_PITCH) : fitting;
  const chosen = Math.min(Math.max(usual - zoom, 0), PITCHES.length - 1);
  return { ...layOut(groups, width, PITCHES[chosen]), zoom: usual - chosen };
}

function layOut(groups, width, pitch) {
  const largest = groups.reduce((most, group) => Math.max(most, group.hosts.length), 1);
  const wantedWidth = Math.max(LEAST_TILE_WIDTH, Math.ceil(Math.sqrt(largest * 1.5)) * pitch);
  const most = Math.max(1, Math.floor((width + TILE_GAP) / (wantedWidth + TILE_GAP)));
  const across = Math.ceil(groups.length / Math.ceil(groups.length / most)); // So that the last row is not nearly empty.
  const stride = Math.floor((width + TILE_GAP) / across);
  const room = Math.max(1, Math.floor((stride - TILE_GAP) / pitch));
  const columns = Math.ceil(largest / Math.ceil(largest / room));
  let top = 0, bottom = 0;
  const tiles = groups.map((group, index) => {
    if (index && index % across === 0) top = bottom + TILE_GAP;
    const height = TITLE_HEIGHT + Math.ceil(group.hosts.length / columns) * pitch;
    bottom = Math.max(bottom, top + height);
    return { group, x: (index % across) * stride, y: top, height };
  });
  return { tiles, across, columns, pitch, tileWidth: room * pitch, height: bottom };
}

/** A place is {tile, slot}: the indices of a group, and of a host in it. A title has the slot -1. */
export function placeAt({ tiles, columns, pitch, tileWidth }, x, y) {
  const tile = tiles.findIndex((each) => x >= each.x && x < each.x + tileWidth && y >= each.y && y < each.y + each.height);
  if (tile < 0) return null;
  const row = Math.floor((y - tiles[tile].y - TITLE_HEIGHT) / pitch);
  const slot = row < 0 ? -1 : row * columns + Math.floor((x - tiles[tile].x) / pitch);
  const inRow = row < 0 || x - tiles[tile].x < columns * pitch;
  return inRow && slot < tiles[tile].group.hosts.length ? { tile, slot } : null;
}

export function cornerOf({ tiles, columns, pitch }, { tile, slot }) {
  return [tiles[tile].x + (slot % columns) * pitch, tiles[tile].y + TITLE_HEIGHT + Math.floor(slot / columns) * pitch];
}

/** Where a key leads from a place; null for a key that does not move. */
export function moved({ tiles, columns, across }, { tile, slot }, key) {
  const last = (index) => tiles[index].group.hosts.length - 1;
  const step = { ArrowLeft: -1, ArrowRight: 1, ArrowUp: -columns, ArrowDown: columns }[key];
  if (key === "Home") return { tile: 0, slot: 0 };
  if (key === "End") return { tile: tiles.length - 1, slot: last(tiles.length - 1) };
  if (!step) return null;
  if (slot + step >= 0 && slot + step <= last(tile)) return { tile, slot: slot + step };
  const next = tile + Math.sign(step) * (key === "ArrowUp" || key === "ArrowDown" ? across : 1);
  return tiles[next] ? { tile: next, slot: step < 0 ? last(next) : 0 } : { tile, slot };
}
