// Keep a part of the page current, at a pace that the cluster does not feel.

import { h, update } from "./dom.js";
import { elsewhere, failure, notice } from "./parts.js";

const REST_PER_CALL = 20; // A call that took 200 ms is followed by 4 s of rest.

/** Have everything on the page load again now. */
export function refreshAll() {
  dispatchEvent(new Event("ringyard:changed"));
}

/** Run `step` again and again until `signal` aborts, but not while the tab is hidden. It may return its rest. */
export async function repeat(signal, step, { seconds = 2, longestRest = 30 } = {}) {
  let wake = () => {};
  let woken = false;
  const rouse = () => {
    woken = true;
    wake();
  };
  addEventListener("ringyard:changed", rouse, { signal });
  document.addEventListener("visibilitychange", rouse, { signal });
  while (!signal.aborted) {
    woken = false;
    const began = performance.now();
    const asked = (document.hidden ? null : await step()) ?? seconds;
    const rest = Math.max(asked * 1000, Math.min((performance.now() - began) * REST_PER_CALL, longestRest * 1000));
    if (!woken) await new Promise((resolve) => setTimeout((wake = resolve), rest));
  }
}

/** An element that shows `render(await load())`. Through a passing failure it keeps the last answer, and says so. */
export function live(signal, load, render, { failed = failure, ...pace } = {}) {
  const trouble = h("div.stack");
  const content = h("div.stack", h("div.skeleton", { role: "status", "aria-label": "Loading" }));
  let shownAt = null;
  repeat(signal, async () => {
    try {
      const loaded = await load();
      if (signal.aborted) return;
      update(content, render(loaded));
      update(trouble);
      shownAt = new Date();
    } catch (problem) {
      if (problem.status === undefined) reportError(problem);
      if (!problem.passing) shownAt = null;
      update(trouble, shownAt && staleNotice(problem, shownAt));
      if (!shownAt) update(content, failed(problem));
    }
  }, pace);
  return h("div.stack", trouble, content);
}

export function staleNotice(problem, shownAt) {
  return notice("warn", `Not updated since ${shownAt.toLocaleTimeString()}`, `${problem.message}. Trying again.`, elsewhere(problem));
}
