// What floats above the page: questions, messages and the pointer's tip.

import { h, update } from "./dom.js";
import { sentence } from "./format.js";
import { refreshAll } from "./live.js";

const TOAST_MS = { good: 4000, bad: 12_000 };
const TIP_GAP = 14;

export function toast(tone, text) {
  const element = h("div.toast", { class: tone }, text);
  document.getElementById("toasts").append(element);
  setTimeout(() => element.remove(), TOAST_MS[tone]);
}

export function dialog(title, content, buttons) {
  const form = h("form", { method: "dialog" }, h("h2", title), content, h("div.actions", buttons));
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

/** A button that changes the cluster. With a `question` it asks first. `work` returns what to say afterwards. */
export function action(label, work, { question, consequence, danger } = {}) {
  async function run() {
    if (question) {
      const agree = h("button", { value: "yes", class: danger ? "danger" : "primary" }, label);
      if (!(await dialog(question, h("p", consequence), [h("button", { value: "" }, "Back"), agree]))) return;
    }
    try {
      toast("good", await work());
    } catch (problem) {
      toast("bad", `${label} failed. ${sentence(problem.message)}`);
    }
    refreshAll();
  }
  return h("button", { type: "button", onclick: run }, label);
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
