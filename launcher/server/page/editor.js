// The text area: typing goes into the draft, and the draft's changes come back.

import { byId } from "./dom.js";
import { boxesOf, highlight, highlightModels, setMirrorText } from "./mirror.js";
import { difference, edited, spansOf } from "./story.js";

const PAUSE_MS = 1500; // typing after a longer one is undone apart
const KEYSTROKES = ["insertText", "insertCompositionText", "deleteContentBackward", "deleteContentForward"];
const AT_END_PIXELS = 2;

export class Editor {
  #area = byId("text");
  #scroller = byId("scroller");
  #draft;
  #settings;
  #lastKeystroke = null;
  #isFollowing = false; // whether the view moves with the model's text
  #lastScrollTop = 0;

  constructor(draft, settings, writer) {
    this.#draft = draft;
    this.#settings = settings;
    draft.addEventListener("change", () => {
      if (writer.isWriting) this.#follow();
      else this.#show();
    });
    writer.addEventListener("state", () => {
      if (writer.isWriting) this.showEnd();
    });
    settings.addEventListener("change", () => this.#show());

    // The browser's own history knows nothing of the model's text, and would paste old words into it.
    const commands = { historyUndo: () => writer.undo(), historyRedo: () => draft.redo() };
    this.#area.addEventListener("beforeinput", (event) => {
      if (!(event.inputType in commands) || !event.cancelable) return;
      event.preventDefault();
      if (document.activeElement === this.#area) commands[event.inputType]();
    });
    this.#area.addEventListener("input", (event) => {
      if (event.inputType in commands) {
        this.#show();
        commands[event.inputType]();
      } else {
        writer.stop();
        this.#takeInput(event);
      }
    });
    this.#area.addEventListener("scroll", () => {
      this.#area.scrollTop = 0; // the browser scrolls it to a new line before it has grown
    });
    this.#keepEndInView();
  }

  focus() {
    this.#area.focus({ preventScroll: true });
  }

  /** Makes a change to the draft, and puts the caret and the view where the text changed. */
  showingChange(change) {
    const before = this.#draft.text;
    change();
    const after = this.#draft.text;
    if (after === before) return;
    const { start, inserted } = difference(before, after);
    const caret = start + inserted.length;
    this.#area.setSelectionRange(caret, caret);
    this.reveal(caret);
  }

  showEnd() {
    this.#area.setSelectionRange(this.#area.value.length, this.#area.value.length);
    this.#isFollowing = true;
    this.#scrollToEnd();
  }

  /** Scrolls a place in the text into view. */
  reveal(offset) {
    const [box] = boxesOf({ start: offset, end: offset + 1 });
    const view = this.#scroller.getBoundingClientRect();
    if (box && (box.top < view.top || box.bottom > view.bottom)) {
      this.#scroller.scrollTop += box.top - (view.top + view.height / 2);
    }
  }

  markUnseen(end) {
    highlight("unseen", end > 0 ? [{ start: 0, end }] : []);
  }

  #takeInput({ inputType, timeStamp }) {
    const edit = difference(this.#draft.text, this.#area.value, this.#area.selectionEnd);
    const last = this.#lastKeystroke;
    const replacesSelection = edit.end - edit.start > 2 && inputType !== "insertCompositionText";
    const isKeystroke = KEYSTROKES.includes(inputType) && !replacesSelection;
    const isSameKind = last?.inputType === inputType && timeStamp - last.timeStamp < PAUSE_MS;
    const goesOn = isKeystroke && isSameKind && edit.start <= last.caret && last.caret <= edit.end;
    const step = goesOn ? last.step : {};
    this.#lastKeystroke = { inputType, timeStamp, step, caret: edit.start + edit.inserted.length };
    this.#draft.change(edited(this.#draft.story, edit), step);
  }

  #show() {
    const text = this.#draft.text;
    const area = this.#area;
    if (area.value !== text) {
      const wasAtEnd = area.selectionStart === area.value.length;
      const { start, end, inserted } = difference(area.value, text);
      area.setRangeText(inserted, start, end, "preserve");
      if (wasAtEnd) area.setSelectionRange(text.length, text.length);
    }
    setMirrorText(text);
    highlightModels(spansOf(this.#draft.story), this.#settings.shadesBySurprise);
  }

  /** Shows the model's new text, and scrolls with it unless the writer has scrolled up. */
  #follow() {
    if (this.#isAtEnd()) this.#isFollowing = true;
    else if (this.#scroller.scrollTop < this.#lastScrollTop) this.#isFollowing = false;
    this.#show();
    if (this.#isFollowing) this.#scrollToEnd();
  }

  /** A message or a panel that takes room from the story must not hide its last lines. */
  #keepEndInView() {
    let viewHeight = this.#scroller.clientHeight;
    let windowHeight = innerHeight;
    const observer = new ResizeObserver(() => {
      const isSameWindow = innerHeight === windowHeight; // if a keyboard came up, the caret matters more
      if (isSameWindow && this.#isAtEnd(viewHeight)) this.#scrollToEnd();
      viewHeight = this.#scroller.clientHeight;
      windowHeight = innerHeight;
    });
    observer.observe(this.#scroller);
  }

  #isAtEnd(viewHeight = this.#scroller.clientHeight) {
    const { scrollTop, scrollHeight } = this.#scroller;
    return scrollHeight - scrollTop - viewHeight <= AT_END_PIXELS;
  }

  #scrollToEnd() {
    this.#scroller.scrollTop = this.#scroller.scrollHeight;
    this.#lastScrollTop = this.#scroller.scrollTop;
  }
}
