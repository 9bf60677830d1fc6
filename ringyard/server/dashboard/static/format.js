// Amounts, times and causes as people read them.

const SIZES = [["Pi", 2 ** 50], ["Ti", 2 ** 40], ["Gi", 2 ** 30], ["Mi", 2 ** 20], ["Ki", 2 ** 10]];
const BYTE_RESOURCES = ["memory", "disk", "gpu_memory"];
const USUAL_RESOURCES = ["cpu", "memory", "disk", "gpu", "gpu_memory"];
const SPANS = [["d", 86_400], ["h", 3600], ["m", 60], ["s", 1]];
const NUMBER = new Intl.NumberFormat("en", { maximumFractionDigits: 3 });
const ROUGH = new Intl.NumberFormat("en", { maximumSignificantDigits: 3 });
const EXACT = new Intl.NumberFormat("en", { maximumSignificantDigits: 21 });

export const naturalOrder = new Intl.Collator("en", { numeric: true }).compare;
export const number = (value) => NUMBER.format(value);
export const rough = (value) => ROUGH.format(value);
export const counted = (count, noun) => `${number(count)} ${noun}${count === 1 ? "" : "s"}`;
export const capitalised = (text) => text[0].toUpperCase() + text.slice(1);
export const sum = (values) => values.reduce((total, value) => total + value, 0);

/** A replica's text, with its codes in words and its backticks as quotation marks. */
export function plain(text = "") {
  const inWords = (list) => list.replace(/(\d+) by ([^\s,)]+)/g, (_, count, code) => `${count} ${cause(code, Number(count))}`);
  return text.replace(/hosts (ruled out[^)]*)/g, (_, list) => inWords(list)).replace(/`([^`]*)`/g, "“$1”");
}

/** A detail may start with a name, whose case must stay. So only common words get a capital. */
export function sentence(text) {
  const opening = /^(a|an|fits|host|it|its|no|not|only|replica|room|tenant|the|there|this|unknown) /;
  return plain(text).replace(opening, capitalised).replace(/([^.?])$/, "$1.");
}

/** Any whole number of Mi from 16 is taken for a size, as in the command line. */
export function amount(resource, value, like = value) {
  if (BYTE_RESOURCES.includes(resource) || (like >= 2 ** 24 && like % 2 ** 20 === 0)) {
    const [suffix, size] = SIZES.find(([, size]) => value >= size) ?? [];
    if (suffix) return `${number(Math.round((value / size) * 100) / 100)} ${suffix}`;
  }
  return number(value);
}

export function inUsualOrder(resources) {
  const rank = (name) => (USUAL_RESOURCES.includes(name) ? USUAL_RESOURCES.indexOf(name) : USUAL_RESOURCES.length);
  return [...new Set(resources)].sort((a, b) => rank(a) - rank(b) || naturalOrder(a, b));
}

/** A line may break only between two amounts. */
export function amounts(values = {}) {
  return inUsualOrder(Object.keys(values)).map((name) => `${amount(name, values[name])} ${name}`.replaceAll(" ", "\u00a0")).join(", ");
}

/** A key that the cluster's users chose, and so may be "constructor". */
export function entry(object, key, otherwise) {
  return object && Object.hasOwn(object, key) ? object[key] : otherwise;
}

/** 0% and 100% are shown only when they are exact. */
export function percent(share) {
  const whole = Math.round(share * 100);
  if (share > 0 && whole === 0) return "<1%";
  return `${share < 1 ? Math.min(whole, 99) : whole}%`;
}

export function span(seconds) {
  let rest = Math.max(0, Math.round(seconds));
  const parts = SPANS.map(([unit, size]) => {
    const count = Math.floor(rest / size);
    rest -= count * size;
    return count ? `${count}${unit}` : "";
  });
  const first = parts.findIndex(Boolean);
  return first < 0 ? "0s" : parts.slice(first, first + 2).join(" ").trim();
}

export const latency = (seconds) => (seconds >= 1 ? `${rough(seconds)} s` : `${rough(seconds * 1000)} ms`);
export const moment = (at) => new Date(at).toLocaleString([], { month: "short", day: "numeric", hour: "numeric", minute: "2-digit" });
export const rate = (value) => `${rough(value)}/s`;
export const secondsSince = (moment) => (Date.now() - new Date(moment)) / 1000;

const spelled = (value) => (/^["']|[\s,()=!<>]/.test(value) ? `"${value.replace(/["\\]/g, "\\$&")}"` : value);

export function selector(where) {
  if (typeof where === "string") return where;
  const term = (key, values) => (values.length === 1 ? `${key}=${values}` : `${key} in (${values})`);
  return Object.entries(where ?? {}).map(([key, values]) => term(key, [values].flat().map(spelled))).join(", ");
}

/** What follows a number of hosts. */
export function cause(code, hosts) {
  const [kind, name] = code.split(/:(.*)/);
  const phrases = {
    where: "outside its selector",
    tenant: "with a worker for other tenants",
    taint: "with a taint that it does not ask for",
    quota: "with devices that would take it past its quota",
    cordoned: "cordoned",
    draining: "draining",
    lost: "lost",
    reserved: "reserved for a waiting request",
    reservation: `kept by the reservation ${name}`,
    exclusive: "in exclusive use, or not empty for it",
    numa: "without room in a NUMA cell",
    resource: `short of ${name}`,
    policy: `held back by the policy ${name}`,
    pool: `without a pool that has ${name} left`,
    label: `without the label ${name}`,
  };
  return `${hosts === 1 ? "host" : "hosts"} ${entry(phrases, kind, `ruled out by ${code}`)}`;
}

/** With every digit, since rounding could take it across a gate's threshold. */
export const reading = (value) => (typeof value === "number" ? EXACT.format(value) : String(value));
