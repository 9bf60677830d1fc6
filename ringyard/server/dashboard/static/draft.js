// A draft of a request: as the form's fields, as a document, and the id that is made up for it.

import { selector } from "./format.js";

const PLAIN_RESOURCES = ["cpu", "memory", "gpu"];

/** The draft's fields, or none if it is no JSON object. The replica judges it either way. */
export function parsed(text) {
  try {
    const given = JSON.parse(text);
    return given?.constructor === Object ? given : {};
  } catch {
    return {};
  }
}

const storageKey = (text) => `ringyard.draft ${JSON.stringify(parsed(text))}`;
const newId = () => `web-${crypto.getRandomValues(new Uint32Array(2)).reduce((text, part) => text + part.toString(36), "")}`;

/** Add an id to a draft without one. The tab keeps it until `forgetId`, so a draft that is sent twice is placed once. */
export function withId(text) {
  const given = parsed(text);
  if ("id" in given || !Object.keys(given).length) return text;
  const id = sessionStorage.getItem(storageKey(text)) ?? newId();
  sessionStorage.setItem(storageKey(text), id);
  return text.replace("{", `{"id": "${id}",`);
}

export const forgetId = (text) => sessionStorage.removeItem(storageKey(text));

/** The form's fields for a document. Throws if they cannot hold all of it. */
export function fieldsOf(text) {
  const { members, ...request } = JSON.parse(text);
  const { name = "main", ...member } = members?.[0] ?? {};
  const { id, tenant, count, resources = {}, shared = {}, where, constraints = [], wait, priority, strategy, ...others } = { ...request, ...member };
  const [{ type = "apart", by, ...terms } = {}] = constraints;
  const lost = [
    ...Object.keys(others),
    (members?.length > 1 || name !== "main") && "members",
    (constraints.length > 1 || type !== "apart" || Object.keys(terms).length > 0) && "these constraints",
  ].filter(Boolean);
  if (lost.length) throw new Error(`The form has no field for ${lost.join(", ")}. Take that out, or go on in JSON`);
  const listed = (entries) => entries.map((pair) => pair.join("=")).join(", ");
  return {
    id, tenant, count, wait, priority, strategy,
    ...Object.fromEntries(PLAIN_RESOURCES.map((each) => [each, resources[each] ?? " "])), // The address keeps a space, but drops an empty value.
    resources: listed(Object.entries(resources).filter(([each]) => !PLAIN_RESOURCES.includes(each))),
    shared: listed(Object.entries(shared)),
    where: selector(where),
    apart: by,
  };
}

export function requestOf(typed) {
  const given = Object.fromEntries(Object.entries(typed).map(([name, text]) => [name, text.trim()]).filter(([, text]) => text));
  const { id, tenant, where, wait, strategy } = given;
  const plain = PLAIN_RESOURCES.filter((name) => given[name]).map((name) => [name, given[name]]);
  const request = {
    id, tenant, where, strategy,
    wait: /^[\d.]+$/.test(wait) ? `${wait}s` : wait,
    count: wholeNumber(given.count, "Instances"),
    priority: wholeNumber(given.priority, "Priority"),
    resources: amountsOf([...plain, ...pairs(given.resources, "Other resources")]),
    shared: given.shared && amountsOf(pairs(given.shared, "From pools")),
    constraints: given.apart && [{ type: "apart", by: given.apart }],
  };
  return Object.fromEntries(Object.entries(request).filter(([, value]) => value !== undefined));
}

function wholeNumber(text, label) {
  if (text !== undefined && !/^[-+]?\d{1,15}$/.test(text)) throw new Error(`${label}: "${text}" is not a whole number`);
  return text && Number(text);
}

function pairs(text, label) {
  return (text ?? "").split(",").filter((part) => part.trim()).map((part) => {
    const pair = part.split("=").map((side) => side.trim());
    if (pair.length !== 2 || pair.includes("")) throw new Error(`${label}: "${part.trim()}" is not NAME=AMOUNT`);
    return pair;
  });
}

function amountsOf(entries) {
  const twice = entries.find(([name], index) => entries.findIndex(([other]) => other === name) < index);
  if (twice) throw new Error(`The resource ${twice[0]} is given twice`);
  return Object.fromEntries(entries);
}
