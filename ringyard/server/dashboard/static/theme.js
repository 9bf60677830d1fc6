// Light, dark, or as the system has it. The choice stays in this browser.

const STORED = "ringyard.theme";
const THEMES = ["auto", "light", "dark"];
const systemIsDark = matchMedia("(prefers-color-scheme: dark)");

export const theme = () => THEMES.find((each) => each === localStorage.getItem(STORED)) ?? "auto";
export const nextTheme = () => THEMES[(THEMES.indexOf(theme()) + 1) % THEMES.length];

export function chooseTheme(chosen) {
  localStorage.setItem(STORED, chosen);
  apply();
}

function apply() {
  const dark = theme() === "auto" ? systemIsDark.matches : theme() === "dark";
  document.documentElement.dataset.theme = dark ? "dark" : "light";
  dispatchEvent(new Event("ringyard:theme"));
}

systemIsDark.onchange = apply;
apply();
