// The menu beside one of the model's words: what else it might have written there.

import { byId, create } from "./dom.js";
import { boxesOf, highlight } from "./mirror.js";

const GAP_PIXELS = 3;
const EDGE_PIXELS = 6;
const KEY_STEPS = { ArrowDown: 1, ArrowUp: -1 };

function percent(probability) {
  if (probability < 0.001) return "<0.1%";
  return `${(100 * probability).toFixed(1)}%`;
}

/** A piece's text with its white space made plain. A dash marks one that joins the word before. */
function spelled(text, followsLetter) {
  if (text.trim() === "") return text.replaceAll(" ", "␣").replaceAll("\n", "↵").replaceAll("\t", "⇥");
  const joins = followsLetter && /^[\p{sc=Latin}\p{sc=Cyrillic}\p{sc=Greek}]/u.test(text);
  return (joins ? "-" : "") + text.replaceAll("\n", "↵").trim();
}

export class Alternatives {
  span = null; // of the word whose menu is open
  #menu = byId("alternatives");
  #draft;
  #writer;
  #editor;

  constructor(draft, writer, editor) {
    this.#draft = draft;
    this.#writer = writer;
    this.#editor = editor;
    draft.addEventListener("change", () => {
      const isStillThere = writer.isWriting && draft.story[this.span?.index] === this.span?.piece;
      if (!isStillThere) this.close();
    });
    byId("scroller").addEventListener("scroll", () => this.#place());
    visualViewport.addEventListener("resize", () => this.#place());
    this.#menu.addEventListener("keydown", (event) => this.#takeKey(event));
    this.#menu.addEventListener("mousedown", (event) => event.preventDefault()); // the caret stays in the story
  }

  open(span) {
    const { piece, index } = span;
    const followsLetter = /\p{L}$/u.test(this.#draft.story[index - 1]?.text ?? "");
    const choices = [[piece.text, piece.probability], ...piece.alternatives];
    choices.sort((first, second) => second[1] - first[1]);
    const rows = choices.map(([text, probability]) => {
      const word = create("span", "word", spelled(text, followsLetter));
      const row = create("button", "", word, " ", create("small", "", percent(probability)));
      row.tabIndex = -1;
      row.setAttribute("role", "menuitemradio");
      row.setAttribute("aria-checked", String(text === piece.text));
      row.addEventListener("click", () => {
        this.close();
        this.#writer.choose(index, text, probability);
      });
      return row;
    });
    const rest = choices.reduce((left, [, probability]) => left - probability, 1);
    const others = create("p", "", create("small", "", "anything else"), " ", create("small", "", percent(rest)));
    others.setAttribute("role", "none");
    this.span = span;
    this.#menu.replaceChildren(...rows, others);
    this.#menu.hidden = false;
    highlight("inspected", [span]);
    this.#place();
  }

  focus() {
    this.#menu.querySelector("[aria-checked=true]").focus();
  }

  close() {
    if (this.span === null) return;
    if (this.#menu.contains(document.activeElement)) this.#editor.focus();
    this.span = null;
    this.#menu.hidden = true;
    highlight("inspected", []);
  }

  /** Puts the menu under its word, or over it if there is more room. It closes once the word is out of view. */
  #place() {
    if (this.span === null) return;
    const word = boxesOf(this.span).at(-1);
    const view = byId("scroller").getBoundingClientRect();
    if (!word || word.bottom < view.top || word.top > view.bottom) {
      this.close();
      return;
    }
    const { offsetLeft, offsetTop, width, height } = visualViewport; // which leaves out a phone's keyboard
    const bottom = Math.min(offsetTop + height, view.bottom); // it must not cover the buttons
    const below = bottom - word.bottom - GAP_PIXELS - EDGE_PIXELS;
    const above = word.top - offsetTop - GAP_PIXELS - EDGE_PIXELS;
    const goesBelow = below >= this.#menu.scrollHeight + 2 || below >= above;
    const style = this.#menu.style;
    style.maxHeight = `${goesBelow ? below : above}px`;
    const top = goesBelow ? word.bottom + GAP_PIXELS : word.top - GAP_PIXELS - this.#menu.offsetHeight;
    const rightmost = offsetLeft + width - this.#menu.offsetWidth - EDGE_PIXELS;
    style.top = `${top}px`;
    style.left = `${Math.max(offsetLeft + EDGE_PIXELS, Math.min(word.left, rightmost))}px`;
  }

  #takeKey(event) {
    if (event.key in KEY_STEPS) {
      const rows = [...this.#menu.querySelectorAll("button")];
      const next = rows.indexOf(document.activeElement) + KEY_STEPS[event.key];
      rows.at(next % rows.length).focus();
      event.preventDefault();
    } else if (event.key === "Tab") {
      this.close();
      event.preventDefault();
    }
  }
}
