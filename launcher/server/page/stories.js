// The list of stories, downloads, and the warning that a story is not being saved.

import { byId, counted, create, say, setText } from "./dom.js";
import { countWords } from "./story.js";

const TITLE_LENGTH = 60;
const PROBLEMS = {
  "text-only": "This browser's storage is nearly full. The text is saved, but not its attempts or undo history. Delete old stories to make room.",
  failed: "This story is not being saved: the browser's storage is full or turned off. Download it before you leave.",
  deleted: "This story was deleted in another tab. Edit it to save it again.",
};

function titleOf(text) {
  const characters = [...text.trim().slice(0, 2 * TITLE_LENGTH)];
  const title = characters.slice(0, TITLE_LENGTH).join("").replace(/\s+/g, " ");
  if (characters.length > TITLE_LENGTH) return `${title}…`;
  return title || "Empty story";
}

function download(text) {
  const words = titleOf(text).match(/[\p{L}\p{N}]+/gu) ?? ["story"];
  const link = create("a", "");
  link.download = `${words.slice(0, 6).join("-")}.txt`;
  link.href = URL.createObjectURL(new Blob([text], { type: "text/plain;charset=utf-8" }));
  link.click();
  setTimeout(() => URL.revokeObjectURL(link.href), 60_000);
}

export function setUpStories({ library, draft, writer, editor }) {
  const dialog = byId("stories");

  function open(id) {
    writer.stop();
    if (!library.save() && !confirm("The open story is not saved. Leave it, and lose it?")) return;
    library.open(id);
    dialog.close();
    say("");
    editor.showEnd();
    editor.focus();
  }

  function remove({ id, text }) {
    if (!confirm(`Delete “${titleOf(text)}” for good?`)) return;
    library.remove(id);
    showList();
    byId("close-stories").focus();
  }

  function rowOf(story) {
    const title = titleOf(story.text);
    const date = new Date(story.savedAt).toLocaleString([], { dateStyle: "medium", timeStyle: "short" });
    const details = create("small", "", `${counted(countWords(story.text), "word")} · ${date}`);
    const card = create("button", "card", create("span", "excerpt", title), details);
    card.setAttribute("aria-current", String(story.id === library.id));
    card.addEventListener("click", () => open(story.id));
    const remover = create("button", "quiet", "Delete");
    remover.setAttribute("aria-label", `Delete ${title}`);
    remover.addEventListener("click", () => remove(story));
    return create("li", "", card, remover);
  }

  function showList() {
    byId("story-list").replaceChildren(...library.list().map(rowOf));
  }

  byId("show-stories").addEventListener("click", () => {
    writer.stop();
    library.save();
    showList();
    dialog.showModal();
  });
  byId("close-stories").addEventListener("click", () => dialog.close());
  byId("new-story").addEventListener("click", () => open(null));
  byId("download").addEventListener("click", () => download(draft.text));
  byId("rescue").addEventListener("click", () => download(draft.text));
  window.addEventListener("hashchange", () => open(location.hash.slice(1)));

  library.addEventListener("state", () => {
    byId("storage").hidden = library.state === "saved";
    setText(byId("storage-problem"), PROBLEMS[library.state] ?? "");
  });
  library.addEventListener("copied", () => {
    say("Another tab changed this story too. Both versions are kept under Stories.");
  });
}
