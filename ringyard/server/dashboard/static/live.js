// Polling: keep a part of the page current, and call less often while the calls are slow.

import { h, update } from "./dom.js";
import { elsewhere, failure, notice } from "./parts.js";

const PAUSE_PER_CALL = 20; // A call that took 200 ms is followed by a pause of 4 s.
const RETRY_SECONDS = 3;

/** Have everything on the page load again now. */
export function refreshAll() {
  dispatchEvent(new Event("ringyard:changed"));
}

/** Run `step` again and again until `signal` aborts, but not while the tab is hidden. It may return the seconds to pause. */
export async function repeat(signal, step, { seconds = 2, longestPause = 30 } = {}) {
  let wake = () => {};
  let woken = false;
  const loadNow = () => {
    woken = true;
    wake();
  };
  addEventListener("ringyard:changed", loadNow, { signal });
  document.addEventListener("visibilitychange", loadNow, { signal });
  while (!signal.aborted) {
    woken = false;
    const began = performance.now();
    const asked = (document.hidden ? null : await step()) ?? seconds;
    const pause = Math.max(asked * 1000, Math.min((performance.now() - began) * PAUSE_PER_CALL, longestPause * 1000));
    if (!woken) await new Promise((resolve) => setTimeout((wake = resolve), pause));
  }
}

/** An element that shows `render(await load())`. Through a transient failure it keeps the last answer, and says so. */
export function live(signal, load, render, { failed = failure, ...timing } = {}) {
  const notices = h("div.stack");
  const content = h("div.stack", h("div.skeleton", { role: "status", "aria-label": "Loading" }));
  let shownAt = null;
  repeat(signal, async () => {
    try {
      const loaded = await load();
      if (signal.aborted) return;
      update(content, render(loaded));
      update(notices);
      shownAt = new Date();
    } catch (problem) {
      if (problem.status === undefined) reportError(problem);
      if (!problem.transient) shownAt = null;
      update(notices, shownAt && staleNotice(problem, shownAt));
      if (!shownAt) update(content, failed(problem));
      if (problem.transient) return RETRY_SECONDS;
    }
  }, timing);
  return h("div.stack", notices, content);
}

export function staleNotice(problem, shownAt) {
  return notice("warn", `Not updated since ${shownAt.toLocaleTimeString()}`, `${problem.message}. Trying again.`, elsewhere(problem));
}
