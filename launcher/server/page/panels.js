// On a narrow screen, the attempts and the settings open one at a time. On a wide one this has no effect.

import { byId } from "./dom.js";

const toggles = document.querySelectorAll(".panel-toggle");

/** Opens the panel with this id and closes the other. Null closes both. */
export function showPanel(id) {
  for (const toggle of toggles) {
    const panel = byId(toggle.getAttribute("aria-controls"));
    toggle.setAttribute("aria-expanded", String(panel.id === id));
    panel.classList.toggle("open", panel.id === id);
  }
}

export function setUpPanels() {
  for (const toggle of toggles) {
    toggle.addEventListener("click", () => {
      const isOpen = toggle.getAttribute("aria-expanded") === "true";
      showPanel(isOpen ? null : toggle.getAttribute("aria-controls"));
    });
  }
}
