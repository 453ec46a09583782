// The open story, with its undo history and its attempts. It fires "change" after each change.

import { indexOfBranch, textOf } from "./story.js";

const MOST_VERSIONS = 200;
const MOST_ATTEMPTS = 50;

export class Draft extends EventTarget {
  versions = [[]];
  position = 0;
  // Each is { number, story, branch }, oldest first. One with no branch is a version that the writer had edited.
  attempts = [];
  #step = null;

  get story() {
    return this.versions[this.position];
  }

  get text() {
    return textOf(this.story);
  }

  get canUndo() {
    return this.position > 0;
  }

  get canRedo() {
    return this.position < this.versions.length - 1;
  }

  load({ versions, position, attempts }) {
    this.versions = versions;
    this.attempts = attempts;
    this.#moveTo(position);
  }

  /** Makes `story` the current version. Changes in a row with the same `step` are undone together. */
  change(story, step = {}) {
    const kept = step === this.#step ? this.position : this.position + 1;
    this.versions = [...this.versions.slice(0, kept), story].slice(-MOST_VERSIONS);
    this.#moveTo(this.versions.length - 1, step);
  }

  undo() {
    if (this.canUndo) this.#moveTo(this.position - 1);
  }

  redo() {
    if (this.canRedo) this.#moveTo(this.position + 1);
  }

  addAttempt(story, branch) {
    const number = (this.attempts.at(-1)?.number ?? 0) + 1;
    const attempt = { number, story, branch };
    this.attempts = [...this.attempts, attempt].slice(-MOST_ATTEMPTS);
    return attempt;
  }

  /** Lists the story among the attempts before its end is replaced, unless one of them already leads back to it. */
  keep() {
    const text = this.text;
    const isKept = this.attempts.some((attempt) => textOf(attempt.story) === text);
    if (text && !isKept) this.addAttempt(this.story);
  }

  /** The story as it would be with this attempt. Edits before the attempt's place stay, if that place still exists. */
  withAttempt({ story, branch }) {
    const index = branch ? indexOfBranch(this.story, branch) : -1;
    if (index < 0) return story;
    return [...this.story.slice(0, index), ...story.slice(indexOfBranch(story, branch))];
  }

  restore(attempt) {
    const story = this.withAttempt(attempt);
    if (textOf(story) === this.text) return;
    this.keep();
    this.change(story);
  }

  #moveTo(position, step = null) {
    this.position = position;
    this.#step = step;
    this.dispatchEvent(new Event("change"));
  }
}
