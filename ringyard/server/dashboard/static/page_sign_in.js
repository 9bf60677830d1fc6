import { token } from "./api.js";
import { h } from "./dom.js";
import { sentence } from "./format.js";
import { card, field, notice, padded } from "./parts.js";

export function signInPage(rejection, retry) {
  const input = h("input", { type: "password", required: true, autocomplete: "off", pattern: "\\s*[!-~]+\\s*" });
  function signIn(event) {
    event.preventDefault();
    token.set(input.value.trim());
    retry();
  }
  return h("form.sign-in", { onsubmit: signIn }, card(null, padded(
    h("h1", "Sign in"),
    h("p.muted", "This cluster asks for a token. An administrator makes one with ", h("code", "ringyard token"), "."),
    rejection && notice("bad", "That token was not accepted", sentence(rejection)),
    field("Token", input, "It is kept until you close this tab."),
    h("button.primary", "Sign in"))));
}
