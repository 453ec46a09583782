// A draft as plain data. Each piece is written once, and a story is a list of [start, end] runs of those.

import { fromText, indexOfBranch, textOf } from "./story.js";

export function pack({ versions, position, attempts }) {
  const pieces = [];
  const indices = new Map();

  function indexOf(piece) {
    if (!indices.has(piece)) {
      indices.set(piece, pieces.length);
      pieces.push(piece);
    }
    return indices.get(piece);
  }

  function runsOf(story) {
    const runs = [];
    let run = null;
    for (const piece of story) {
      const isNext = run !== null && pieces[run[1]] === piece; // the usual case, which needs no look-up
      const index = isNext ? run[1] : indexOf(piece);
      if (run?.[1] !== index) {
        run = [index, index];
        runs.push(run);
      }
      run[1] += 1;
    }
    return runs;
  }

  return {
    versions: versions.map(runsOf),
    position,
    attempts: attempts.map((attempt) => ({ ...attempt, story: runsOf(attempt.story) })),
    pieces,
  };
}

/** The draft of a stored record. If its history is absent or damaged, that is its text alone. */
export function unpack({ text, history }) {
  try {
    const storyOf = (runs) => runs.flatMap(([start, end]) => history.pieces.slice(start, end));
    const versions = history.versions.map(storyOf);
    const attempts = history.attempts.map((attempt) => ({ ...attempt, story: storyOf(attempt.story) }));
    const isSound = attempts.every(({ story, branch }) => !branch || indexOfBranch(story, branch) >= 0);
    if (isSound && textOf(versions[history.position]) === text) {
      return { versions, position: history.position, attempts };
    }
  } catch {
    // The text is still good.
  }
  return { versions: [fromText(text)], position: 0, attempts: [] };
}
