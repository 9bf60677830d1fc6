// Calls to the replica that served the page. The token lasts as long as the tab, and is never part of a link.

const TOKEN = "ringyard.token";
const CALL_MS = 45_000;
const LONGEST_PAGE = 500;

/** The other replicas' URLs by name, as they were when the tab signed in. */
export const otherReplicas = new Map();

export class Problem extends Error {
  /** `status` is 0 when no answer came. */
  constructor(status, document) {
    super(document.detail);
    this.status = status;
    this.code = document.code;
    this.document = document;
  }

  get transient() {
    return this.status === 0 || this.status === 429 || this.status >= 500;
  }
}

export const token = {
  get: () => sessionStorage.getItem(TOKEN),
  set: (value) => sessionStorage.setItem(TOKEN, value),
  forget: () => sessionStorage.removeItem(TOKEN),
};

/** A template tag that keeps each value within its own part of a path. */
export function path(literals, ...values) {
  return String.raw({ raw: literals }, ...values.map(encodeURIComponent));
}

export function withQuery(base, query = {}) {
  const given = new URLSearchParams(Object.entries(query).filter(([, value]) => value != null && value !== ""));
  return given.size ? `${base}?${given}` : base;
}

/** `body` is JSON text, so that what a user typed reaches the replica with every digit. */
export async function call(method, target, query, body) {
  const headers = {};
  if (token.get()) headers.Authorization = `Bearer ${token.get()}`;
  if (body !== undefined) headers["Content-Type"] = "application/json";
  let response, text;
  try {
    const signal = AbortSignal.timeout(CALL_MS);
    response = await fetch(withQuery(target, query), { method, headers, body, signal, cache: "no-store" });
    text = await response.text();
  } catch {
    throw new Problem(0, { code: "unreachable", detail: `${location.host} does not answer` });
  }
  const content = response.headers.get("Content-Type")?.includes("json") ? JSON.parse(text) : null;
  if (response.ok) return content;
  if (response.status === 401) dispatchEvent(new Event("ringyard:unauthenticated"));
  throw new Problem(response.status, content ?? { code: "http", detail: `the answer was HTTP ${response.status}` });
}

export const get = (target, query) => call("GET", target, query);

/** The items of every page of a list. */
export async function getAll(target, query) {
  const items = [];
  let cursor = null;
  do {
    const page = await get(target, { ...query, cursor, limit: LONGEST_PAGE });
    items.push(...page.items);
    cursor = page.next;
  } while (cursor);
  return items;
}

/** Null for what does not exist, or what this token may not read. */
export async function getIfAny(target, query) {
  try {
    return await get(target, query);
  } catch (problem) {
    if (problem.status === 403 || problem.status === 404) return null;
    throw problem;
  }
}
