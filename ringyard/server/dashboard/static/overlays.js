// Overlays: dialogs, toasts and the tooltip.

import { h, update } from "./dom.js";
import { sentence } from "./format.js";
import { refreshAll } from "./live.js";

const TOAST_MS = { good: 4000, bad: 12_000 };
const TIP_GAP = 14;
const busy = new WeakSet();

export function toast(tone, text) {
  const element = h("div.toast", { class: tone }, text);
  document.getElementById("toasts").append(element);
  setTimeout(() => element.remove(), TOAST_MS[tone]);
}

/** The second click of a double click was aimed at what the first one has replaced. */
const isRepeated = (click) => click.detail > 1;

export function dialog(title, content, buttons) {
  const form = h("form", { method: "dialog", onclick: (event) => void (isRepeated(event) && event.preventDefault()) }, h("h2", title), content, h("div.actions", buttons));
  const element = h("dialog", { "aria-label": title }, form);
  document.body.append(element);
  element.showModal();
  return new Promise((resolve) => {
    element.onclose = () => {
      element.remove();
      resolve(element.returnValue);
    };
  });
}

export function closeDialogs() {
  for (const element of document.querySelectorAll("dialog")) element.close("");
}

/** Whether the user agrees to something that cannot be undone. */
export async function ask(question, consequence, label) {
  return Boolean(await dialog(question, consequence, [h("button", { value: "" }, "Back"), h("button.danger", { value: "yes" }, label)]));
}

/** A button that changes the cluster. `work` returns what to say afterwards, if anything. */
export function action(label, work) {
  async function run(click) {
    const button = click.currentTarget;
    if (isRepeated(click) || busy.has(button)) return;
    busy.add(button);
    try {
      const message = await work();
      if (message) toast("good", message);
    } catch (problem) {
      toast("bad", `${label} failed. ${sentence(problem.message)}`);
    }
    busy.delete(button);
    refreshAll();
  }
  return h("button", { type: "button", "data-key": label, onclick: run }, label);
}

export function showTip(x, y, ...content) {
  const tip = document.getElementById("tip");
  update(tip, content);
  tip.hidden = false;
  const beside = (at, size, room) => Math.max(0, at + TIP_GAP + size > room ? at - TIP_GAP - size : at + TIP_GAP);
  tip.style.left = `${beside(x, tip.offsetWidth, document.documentElement.clientWidth)}px`;
  tip.style.top = `${beside(y, tip.offsetHeight, innerHeight)}px`;
}

export function hideTip() {
  document.getElementById("tip").hidden = true;
}
