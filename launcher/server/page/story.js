// A story is an array of pieces. Neither is ever changed, so versions share what they have in common.
//
// The writer's piece:  { text }
// The model's piece:   { text, probability, alternatives: [[text, probability], ...] }
//
// The first piece of a continuation also has a `branch`: an id that all attempts at that place share.

const WRITERS_PIECE = /[^]{1,400}/gu; // short, so that an edit copies little

export function isModels(piece) {
  return piece.probability !== undefined;
}

export function textOf(story) {
  return story.map((piece) => piece.text).join("");
}

export function fromText(text) {
  const parts = text.match(WRITERS_PIECE) ?? [];
  return parts.map((part) => ({ text: part }));
}

export function countWords(text) {
  return text.match(/\S+/g)?.length ?? 0;
}

/** Each piece, with its index in the story and its place in the text. */
export function spansOf(story) {
  let end = 0;
  return story.map((piece, index) => {
    const start = end;
    end += piece.text.length;
    return { piece, index, start, end };
  });
}

/** The story with a stretch of its text replaced. What is left of a model's piece becomes the writer's. */
export function edited(story, { start, end, inserted }) {
  const before = [];
  const after = [];
  let head = "";
  let tail = "";
  for (const span of spansOf(story)) {
    const reach = isModels(span.piece) ? 0 : 1; // the writer's text next to the edit joins it
    if (span.end + reach <= start) {
      before.push(span.piece);
    } else if (span.start - reach >= end) {
      after.push(span.piece);
    } else {
      head += span.piece.text.slice(0, Math.max(0, start - span.start));
      tail += span.piece.text.slice(Math.max(0, end - span.start));
    }
  }
  return [...before, ...fromText(head + inserted + tail), ...after];
}

function sharedStart(first, second, most) {
  let length = 0;
  while (length < most && first.charCodeAt(length) === second.charCodeAt(length)) length += 1;
  return length;
}

function sharedEnd(first, second, most) {
  let length = 0;
  while (length < most && first[first.length - 1 - length] === second[second.length - 1 - length]) length += 1;
  return length;
}

/** The one replacement that turns a text into another. Among repeated letters, only the `caret` after it tells where. */
export function difference(oldText, newText, caret = null) {
  const shorter = Math.min(oldText.length, newText.length);
  const mostKept = caret === null ? shorter - sharedStart(oldText, newText, shorter) : newText.length - caret;
  const kept = sharedEnd(oldText, newText, Math.min(shorter, mostKept));
  const start = sharedStart(oldText, newText, shorter - kept);
  return { start, end: oldText.length - kept, inserted: newText.slice(start, newText.length - kept) };
}

/** The story less the spaces at its end. A token brings its own space, so after one the model writes junk. */
export function withoutFinalSpace(story) {
  const text = textOf(story);
  let start = text.length;
  while (text[start - 1] === " ") start -= 1;
  if (start === text.length) return story;
  const isIndent = text[start - 1] === "\n";
  if (isIndent) start = text.length - 1;
  return edited(story, { start, end: text.length, inserted: "" });
}

/** The index of the piece that begins the last continuation, or -1 if the writer has written since. */
export function lastContinuation(story) {
  const index = story.findLastIndex((piece) => piece.branch || !isModels(piece));
  return story[index]?.branch ? index : -1;
}

export function indexOfBranch(story, branch) {
  return story.findIndex((piece) => piece.branch === branch);
}
