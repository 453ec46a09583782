// The buttons under the story, and their keys.

import { byId, say, setEnabled } from "./dom.js";
import { showPanel } from "./panels.js";
import { openAtCaret } from "./picking.js";

/** The name of the command that a key asks for, or null. */
function commandOf(event) {
  if (event.isComposing) return null;
  if (event.key === "Escape") return "escape";
  if (event.key === "Enter" && event.altKey) return "alternatives";
  if (!(event.ctrlKey || event.metaKey) || event.altKey) return null;
  if (event.key === "Enter") return event.shiftKey ? "retry" : "continue";
  if (event.target.matches("input")) return null; // a field has its own undo
  const isLatin = /^[ -~]$/.test(event.key);
  const letter = isLatin ? event.key.toUpperCase() : event.code.replace("Key", "");
  if (letter === "Z") return event.shiftKey ? "redo" : "undo";
  return letter === "Y" && event.ctrlKey ? "redo" : null;
}

export function setUpCommands({ draft, writer, editor, alternatives }) {
  const commands = {
    continue() {
      showPanel(null);
      writer.continue();
    },
    stop() {
      writer.stop();
    },
    retry() {
      writer.retry();
    },
    undo() {
      if (!writer.isWriting && !draft.canUndo) return;
      editor.showingChange(() => writer.undo());
      say("Undone.");
    },
    redo() {
      if (writer.isWriting || !draft.canRedo) return;
      editor.showingChange(() => draft.redo());
      say("Redone.");
    },
    alternatives() {
      openAtCaret({ draft, alternatives, editor });
    },
    escape() {
      if (alternatives.span) alternatives.close();
      else writer.stop();
    },
  };

  function showAvailable() {
    setEnabled(byId("continue"), !writer.isWriting);
    setEnabled(byId("stop"), writer.isWriting);
    setEnabled(byId("retry"), writer.canRetry);
    setEnabled(byId("undo"), draft.canUndo);
    setEnabled(byId("redo"), draft.canRedo && !writer.isWriting);
  }

  for (const button of byId("actions").children) {
    button.addEventListener("click", (event) => {
      const isMouse = event.pointerType === "mouse" && event.detail > 0;
      if (isMouse) editor.focus(); // for a tap, that would raise the keyboard
      commands[button.id]();
    });
  }
  document.addEventListener("keydown", (event) => {
    const name = byId("stories").open ? null : commandOf(event);
    if (name === null) return;
    event.preventDefault();
    commands[name]();
  });
  draft.addEventListener("change", showAvailable);
  writer.addEventListener("state", showAvailable);
}
