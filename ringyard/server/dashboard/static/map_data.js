// The heat map's hosts, as columns. Names and groups come only when they change; use and state come every time.

import { get, Problem } from "./api.js";
import { naturalOrder } from "./format.js";

export const NO_RESOURCE = 255;
export const BY_REPLICA = "(replica)";
const DIGITS = 12;

function bytes(base64) {
  const text = atob(base64);
  const result = new Uint8Array(text.length);
  for (let index = 0; index < text.length; index++) result[index] = text.charCodeAt(index);
  return result;
}

export class HostColumns {
  /** Rises whenever the hosts or their groups change. */
  version = 0;
  names = [];
  #layouts = new Map();

  async load({ resource, by, where }) {
    const known = [...this.#layouts.keys()].join(",");
    const answer = await get("dashboard/map", { resource, by: by === BY_REPLICA ? null : by, where, known });
    if (!answer.shards.length) throw new Problem(503, { detail: "No replica has its hosts loaded" });
    const layouts = new Map(answer.shards.map(({ stamp, layout }) => [stamp, layout ?? this.#layouts.get(stamp)]));
    if ([...layouts.keys()].join(",") !== known || by !== this.by || !this.version) {
      this.#layouts = layouts;
      this.#arrange(answer.shards, by);
    }
    this.use = joined(answer.shards.map((shard) => bytes(shard.use)));
    this.state = joined(answer.shards.map((shard) => bytes(shard.state)));
    Object.assign(this, { by, resource, states: answer.states });
    return answer;
  }

  #arrange(shards, by) {
    const parts = shards.map(({ name, stamp }) => {
      const { names, values, codes } = this.#layouts.get(stamp);
      const hosts = names ? names.split("\n") : [];
      const groups = Array.from(new Int32Array(bytes(codes).buffer), (code) => values[code]);
      const owners = hosts.map(() => name);
      return { hosts, owners, groups: by === BY_REPLICA ? owners : groups };
    });
    this.names = parts.flatMap((part) => part.hosts);
    this.owners = parts.flatMap((part) => part.owners);
    this.groupOf = parts.flatMap((part) => part.groups);
    // Comparing padded keys is several times faster than a collator, which shows at 100,000 names.
    const keys = this.names.map((name) => name.replace(/\d+/g, (digits) => digits.padStart(DIGITS, "0")));
    this.order = Array.from(keys.keys()).sort((a, b) => (keys[a] < keys[b] ? -1 : 1));
    this.version++;
  }

  /** The hosts whose names have `text` in them, and that are in the `state` if one is given, by group. Those without the label come last. */
  groups(text, state) {
    const wanted = text.trim().toLowerCase();
    const members = new Map();
    for (const host of this.order) {
      if (wanted && !this.names[host].toLowerCase().includes(wanted)) continue;
      if (state && this.stateOf(host) !== state) continue;
      if (!members.has(this.groupOf[host])) members.set(this.groupOf[host], []);
      members.get(this.groupOf[host]).push(host);
    }
    const values = [...members.keys()].sort((a, b) => (a === null) - (b === null) || naturalOrder(a, b));
    return values.map((value) => ({ value, title: this.#title(value), hosts: members.get(value) }));
  }

  #title(value) {
    if (!this.by) return "All hosts";
    return value === null ? `no ${this.by}` : value || "(empty)";
  }

  stateOf(host) {
    return this.states[this.state[host]];
  }
}

function joined(arrays) {
  const result = new Uint8Array(arrays.reduce((total, array) => total + array.length, 0));
  arrays.reduce((offset, array) => (result.set(array, offset), offset + array.length), 0);
  return result;
}
