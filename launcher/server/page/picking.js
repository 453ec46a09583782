// Decides which word's alternatives are open: the one that is pointed at, tapped, or at the caret.

import { byId, say } from "./dom.js";
import { spanAt } from "./mirror.js";
import { isModels, spansOf } from "./story.js";

const HOVER_MS = 450; // a pointer that only passes opens nothing
const LINE_SLACK_PIXELS = 4;

function modelsSpans(draft) {
  return spansOf(draft.story).filter((span) => isModels(span.piece));
}

export function openAtCaret({ draft, alternatives, editor }) {
  const caret = byId("text").selectionEnd;
  const span = modelsSpans(draft).find(({ start, end }) => start <= caret && caret <= end);
  if (!span) {
    say("Put the caret in a word that the model wrote, to see its alternatives.");
    return;
  }
  editor.reveal(span.end - 1);
  alternatives.open(span);
  alternatives.focus();
}

export function setUpPicking({ draft, alternatives }) {
  const area = byId("text");
  const menu = byId("alternatives");
  let timer = null;
  let isHovering = false; // a menu that opened so closes when the pointer leaves
  let isTouch = false;
  let wasOpen = null; // the index of the word whose menu the current press closed

  function spanUnder({ clientX, clientY }) {
    return spanAt(modelsSpans(draft), clientX, clientY, LINE_SLACK_PIXELS);
  }

  function hover(span) {
    if (alternatives.span && (!isHovering || span?.index === alternatives.span.index)) return;
    isHovering = true;
    if (span) alternatives.open(span);
    else alternatives.close();
  }

  document.addEventListener("pointermove", (event) => {
    clearTimeout(timer);
    if (event.pointerType === "touch" || event.buttons !== 0 || menu.contains(event.target)) return;
    timer = setTimeout(() => hover(event.target === area ? spanUnder(event) : null), HOVER_MS);
  });
  document.addEventListener("pointerdown", (event) => {
    clearTimeout(timer);
    if (menu.contains(event.target)) return;
    isTouch = event.pointerType === "touch";
    wasOpen = alternatives.span?.index ?? null;
    alternatives.close();
  });
  document.addEventListener("keydown", () => {
    clearTimeout(timer);
    isHovering = false;
  });
  area.addEventListener("keydown", ({ key }) => {
    if (key !== "Escape") alternatives.close();
  });

  // A first tap shows the menu and keeps a phone's keyboard down. A second tap on the word edits it.
  area.addEventListener("mousedown", (event) => {
    const span = isTouch ? spanUnder(event) : null;
    if (span && span.index !== wasOpen) event.preventDefault();
  });
  area.addEventListener("click", (event) => {
    const span = spanUnder(event);
    const isSelecting = !isTouch && area.selectionStart !== area.selectionEnd;
    if (!span || isSelecting || (isTouch && span.index === wasOpen)) return;
    isHovering = false;
    alternatives.open(span);
  });
}
