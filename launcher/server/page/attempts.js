// The list of attempts, newest first.

import { byId, create, say, setText } from "./dom.js";
import { indexOfBranch, textOf } from "./story.js";

const LEAD_IN = /\S{0,20}\s*\S{1,20}\s*$/u; // about two words
const EXCERPT_LENGTH = 160;
const EDITED_EXCERPT_LENGTH = 80;

/** The words before an attempt and its own first words, or the end of an edited version. */
function excerptOf({ story, branch }) {
  if (!branch) return { leadIn: "…", text: textOf(story).slice(-EDITED_EXCERPT_LENGTH) };
  const index = indexOfBranch(story, branch);
  const before = textOf(story.slice(0, index)).slice(-EXCERPT_LENGTH);
  const leadIn = before.match(LEAD_IN)?.[0] ?? "";
  return { leadIn: `…${leadIn}`, text: textOf(story.slice(index)).slice(0, EXCERPT_LENGTH) };
}

function nameOf({ number, branch }) {
  return branch ? `Attempt ${number}` : `Attempt ${number}, with your edits`;
}

export function setUpAttempts({ draft, writer, editor }) {
  const list = byId("attempts");
  const cards = new WeakMap(); // kept, so that one does not lose the focus or a click to a redraw

  function createCard(attempt) {
    const excerpt = create("span", "excerpt", create("span", "lead-in"), create("span", ""));
    const button = create("button", "card", create("small", "", nameOf(attempt)), excerpt);
    button.addEventListener("click", () => {
      writer.stop();
      editor.showingChange(() => draft.restore(attempt));
      say(`${nameOf(attempt)}: back in the story.`);
    });
    const card = { item: create("li", "", button), button, excerpt, story: null, text: "" };
    cards.set(attempt, card);
    return card;
  }

  function cardOf(attempt) {
    const card = cards.get(attempt) ?? createCard(attempt);
    if (card.story !== attempt.story) {
      const { leadIn, text } = excerptOf(attempt);
      setText(card.excerpt.firstChild, leadIn.toWellFormed());
      setText(card.excerpt.lastChild, text.replace(/^\p{Cs}|\p{Cs}$/gu, "")); // less half a character
      card.story = attempt.story;
      card.text = textOf(attempt.story);
    }
    return card;
  }

  /** Whether the story ends as this attempt does. It may have been edited further up. */
  function isCurrent(attempt, card, text) {
    if (card.text === text) return true;
    return attempt.story.at(-1) === draft.story.at(-1) && textOf(draft.withAttempt(attempt)) === text;
  }

  draft.addEventListener("change", () => {
    const text = draft.text;
    const items = new Set();
    for (const attempt of draft.attempts) {
      const card = cardOf(attempt);
      card.button.setAttribute("aria-current", String(isCurrent(attempt, card, text)));
      if (!card.item.isConnected) list.prepend(card.item);
      items.add(card.item);
    }
    for (const item of [...list.children]) {
      if (!items.has(item)) item.remove();
    }
    byId("no-attempts").hidden = items.size > 0;
  });

  // The list is one stop for Tab, and the arrows move within it.
  function setTabStop(stop) {
    for (const button of list.querySelectorAll("button")) button.tabIndex = button === stop ? 0 : -1;
  }

  new MutationObserver(() => setTabStop(list.querySelector("button"))).observe(list, { childList: true });
  list.addEventListener("focusin", ({ target }) => setTabStop(target));
  list.addEventListener("keydown", (event) => {
    const item = event.target.closest("li");
    const neighbours = { ArrowDown: item.nextElementSibling, ArrowUp: item.previousElementSibling };
    if (!(event.key in neighbours)) return;
    event.preventDefault();
    neighbours[event.key]?.firstChild.focus();
  });
}
