// The settings. Each field has the name of its parameter in the API, and an empty one is left to the model.

import { byId, say } from "./dom.js";
import { showPanel } from "./panels.js";
import { browserStore } from "./storage.js";

function labelOf(field) {
  return field.labels[0].querySelector("span").textContent;
}

function ruleOf(field) {
  const kind = field.step === "any" ? "a number" : "a whole number";
  const most = Number(field.max).toLocaleString("en");
  const range = field.max ? `from ${field.min} to ${most}` : `of at least ${field.min}`;
  return `${labelOf(field)} must be ${kind} ${range}.`;
}

/** Fires "change" when the writer changes one. */
export class Settings extends EventTarget {
  #numbers = [...byId("settings").querySelectorAll("[type=number]")];
  #length = byId("settings").querySelector("[name=max_tokens]");
  #shade = byId("settings").querySelector("[name=shade]");

  constructor() {
    super();
    const stored = browserStore.read("settings") ?? {};
    for (const field of this.#numbers) field.value = stored[field.name] ?? field.defaultValue;
    this.#shade.checked = stored.shade === true;
    byId("settings").addEventListener("input", ({ target }) => {
      const value = target === this.#shade ? target.checked : target.value;
      // Only this field, or it would undo what another tab has set.
      browserStore.write("settings", { ...browserStore.read("settings"), [target.name]: value });
      target.removeAttribute("aria-invalid");
      this.dispatchEvent(new Event("change"));
    });
  }

  get sampling() {
    const filled = this.#numbers.filter((field) => field.value !== "");
    return Object.fromEntries(filled.map((field) => [field.name, field.valueAsNumber]));
  }

  get length() {
    return Number(this.#length.validity.valid ? this.#length.value : this.#length.defaultValue);
  }

  get shadesBySurprise() {
    return this.#shade.checked;
  }

  /** Says whether the settings can be used, and if not, leads the writer to the one at fault. */
  validate() {
    const field = this.#numbers.find((each) => !each.validity.valid);
    if (!field) return true;
    say(ruleOf(field), { isError: true });
    showPanel("settings");
    field.closest("details")?.setAttribute("open", "");
    field.setAttribute("aria-invalid", "true");
    field.focus();
    return false;
  }

  /** A message of the server's as a sentence, with the page's names for things. */
  inPageTerms(message) {
    let sentence = message.replace(/\bprompt\b/g, "story");
    for (const field of this.#numbers) {
      sentence = sentence.replace(new RegExp(`\\b${field.name}\\b`, "g"), labelOf(field));
    }
    return sentence.charAt(0).toUpperCase() + sentence.slice(1);
  }
}
