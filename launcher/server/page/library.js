// Keeps the stories in the browser, and saves the open one as it changes.
//
// A record is { text, savedAt, revision, parent, history }. Each save has a new revision and names the one before it,
// which is how a tab knows that another has written. Then it follows, or, if it has changes too, saves them as a copy.

import { randomId } from "./ids.js";
import { pack, unpack } from "./packing.js";
import { browserStore, watchOtherTabs } from "./storage.js";

const PREFIX = "story.";
const SAVE_DELAY_MS = 400;

function isRecord(value) {
  return typeof value?.text === "string";
}

/** Fires "state" when `state` is set, and "copied" when a conflict has made the open story a copy. */
export class Library extends EventTarget {
  id = null;
  state = "saved"; // or "text-only", "failed" or "deleted"
  #draft;
  #isBusy;
  #revision = null;
  #isOwnRevision = false;
  #isDirty = false;
  #isLoading = false;
  #timer = null;

  /** While `isBusy()`, the draft is about to change, and so does not follow another tab. */
  constructor(draft, isBusy) {
    super();
    this.#draft = draft;
    this.#isBusy = isBusy;
    draft.addEventListener("change", () => this.#saveSoon());
    watchOtherTabs((name, value) => {
      if (name === null || name === PREFIX + this.id) this.#follow(value);
    });
    document.addEventListener("visibilitychange", () => this.save());
    window.addEventListener("pagehide", () => this.save());
    window.addEventListener("beforeunload", (event) => {
      if (!this.save()) event.preventDefault();
    });
  }

  /** The stored stories as { id, text, savedAt }, newest first. */
  list() {
    const stories = [];
    for (const name of browserStore.names()) {
      const record = name.startsWith(PREFIX) ? browserStore.read(name) : null;
      if (isRecord(record)) stories.push({ id: name.slice(PREFIX.length), text: record.text, savedAt: record.savedAt });
    }
    return stories.sort((first, second) => second.savedAt - first.savedAt);
  }

  /** Opens the story that the address names, or else the newest. */
  resume() {
    this.open(location.hash.slice(1) || this.list()[0]?.id);
  }

  /** Opens a stored story, or a new one if there is none with this id. */
  open(id) {
    const record = browserStore.read(PREFIX + id);
    if (isRecord(record)) {
      this.#setId(id);
      this.#load(record);
    } else {
      this.#setId(randomId());
      this.#load({ text: "", revision: null });
    }
  }

  remove(id) {
    browserStore.remove(PREFIX + id);
    if (id === this.id) {
      this.open(this.list()[0]?.id);
    } else if (this.state !== "saved") {
      this.#isDirty = true; // there may be room now
      this.save();
    }
  }

  /** Saves any changes now, and says whether the text is safe. */
  save() {
    clearTimeout(this.#timer);
    this.#timer = null;
    if (this.#isDirty) {
      const stored = browserStore.read(PREFIX + this.id);
      if (isRecord(stored) && stored.revision !== this.#revision) this.#becomeCopy();
      this.#write();
    }
    const isStored = this.state === "saved" || this.state === "text-only";
    return isStored || this.#draft.text === "";
  }

  #saveSoon() {
    if (this.#isLoading) return;
    this.#isDirty = true;
    this.#timer ??= setTimeout(() => this.save(), SAVE_DELAY_MS);
  }

  #write() {
    const name = PREFIX + this.id;
    const record = { text: this.#draft.text, savedAt: Date.now(), revision: randomId(), parent: this.#revision };
    const isWhole = browserStore.write(name, { ...record, history: pack(this.#draft) });
    if (!isWhole && !browserStore.write(name, record)) {
      this.#setState("failed");
      return;
    }
    this.#revision = record.revision;
    this.#isOwnRevision = true;
    this.#isDirty = false;
    this.#setState(isWhole ? "saved" : "text-only");
  }

  #follow(record) {
    if (!isRecord(record)) {
      if (this.#revision !== null) this.#setState("deleted");
      return;
    }
    const overwritesOurs = this.#isOwnRevision && record.parent !== this.#revision; // both saved at one moment
    if (this.#isDirty || this.#isBusy() || overwritesOurs) {
      this.#becomeCopy();
      this.#write();
    } else {
      this.#load(record);
    }
  }

  #becomeCopy() {
    this.#setId(randomId());
    this.#revision = null;
    this.#isDirty = true;
    this.dispatchEvent(new Event("copied"));
  }

  #load(record) {
    this.#revision = record.revision;
    this.#isOwnRevision = false;
    this.#isDirty = false;
    this.#isLoading = true;
    this.#draft.load(unpack(record));
    this.#isLoading = false;
    this.#setState("saved");
  }

  #setId(id) {
    this.id = id;
    history.replaceState(null, "", `#${id}`); // so that each tab reloads its own story
  }

  #setState(state) {
    this.state = state;
    this.dispatchEvent(new Event("state"));
  }
}
