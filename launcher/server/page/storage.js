// JSON in the browser's storage, which may be full or denied. Even naming `localStorage` can throw.

const PREFIX = "launch.";

export function parse(json) {
  try {
    return JSON.parse(json);
  } catch {
    return null;
  }
}

class Store {
  #area;

  constructor(area) {
    this.#area = area;
  }

  /** The stored value, or null if it is absent or unreadable. */
  read(name) {
    try {
      return parse(window[this.#area].getItem(PREFIX + name));
    } catch {
      return null;
    }
  }

  /** Stores a value, and says whether that worked. A failure leaves the old value. */
  write(name, value) {
    try {
      window[this.#area].setItem(PREFIX + name, JSON.stringify(value));
      return true;
    } catch {
      return false;
    }
  }

  remove(name) {
    window[this.#area].removeItem(PREFIX + name);
  }

  names() {
    try {
      const keys = Object.keys(window[this.#area]).filter((key) => key.startsWith(PREFIX));
      return keys.map((key) => key.slice(PREFIX.length));
    } catch {
      return [];
    }
  }
}

export const browserStore = new Store("localStorage");
export const tabStore = new Store("sessionStorage");

/** Calls `listener(name, value)` when another tab writes. The name is null if it cleared everything. */
export function watchOtherTabs(listener) {
  window.addEventListener("storage", ({ key, newValue }) => {
    if (key === null) listener(null, null);
    else if (key.startsWith(PREFIX)) listener(key.slice(PREFIX.length), parse(newValue));
  });
}
