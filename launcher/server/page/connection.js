// Whether the server can be used: it may be down, loading, or want a key.

import { call, hasKey, setKey } from "./api.js";
import { byId, setText } from "./dom.js";

const RETRY_MS = 1500;
const PATIENCE_MS = 10_000;
const WAITS = {
  0: "The server cannot be reached. You can go on writing, and the page will reconnect by itself.",
  503: "The model is loading. You can write in the meantime.",
};

/** Fires "ready" each time the server becomes usable. */
export class Connection extends EventTarget {
  model = null; // as /v1/models describes it, or null while the server cannot be used
  #timer = null;

  constructor() {
    super();
    byId("key-form").addEventListener("submit", (event) => {
      event.preventDefault();
      setKey(byId("key").value.trim());
      setText(byId("key-message"), "Checking the key…");
      this.check();
    });
  }

  async check() {
    clearTimeout(this.#timer);
    try {
      await this.connect(AbortSignal.timeout(PATIENCE_MS));
    } catch (error) {
      if (!this.report(error)) this.#wait(`The server refuses this page: ${error.message}`);
    }
  }

  /** The model's description, which is fetched if the server was not usable. */
  async connect(signal) {
    if (this.model) return this.model;
    const { data } = await call("v1/models", undefined, signal);
    this.model = data[0];
    document.title = this.model.id;
    setText(byId("model"), this.model.id);
    setText(byId("hardware"), this.model.devices);
    if (byId("key-form").contains(document.activeElement)) byId("text").focus();
    byId("key-form").hidden = true;
    byId("key").value = "";
    byId("connection").hidden = true;
    this.dispatchEvent(new Event("ready"));
    return this.model;
  }

  /** Shows an error that is about the connection, and says whether it was one. */
  report({ status }) {
    if (status === 401) this.#askForKey();
    else if (status in WAITS) this.#wait(WAITS[status]);
    else return false;
    return true;
  }

  #wait(message) {
    this.model = null;
    byId("key-form").hidden = true;
    byId("connection").hidden = false;
    setText(byId("connection"), message);
    clearTimeout(this.#timer);
    this.#timer = setTimeout(() => this.check(), RETRY_MS);
  }

  #askForKey() {
    const isWrong = hasKey();
    const message = isWrong ? "That key is not right. Try again:" : "This server needs a key. Ask whoever runs it:";
    const isWriting = document.activeElement === byId("text") && byId("text").value !== "";
    this.model = null;
    byId("connection").hidden = true;
    byId("key-form").hidden = false;
    setText(byId("key-message"), message);
    byId("key-message").classList.toggle("error", isWrong);
    byId("key").setAttribute("aria-invalid", String(isWrong));
    if (isWriting) return; // the next words would go into the key
    byId("key").focus();
    byId("key").select();
  }
}
