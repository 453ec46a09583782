// Shares the model's context between the story and its continuation. The story has first claim.

import { call } from "./api.js";

const CHARACTERS_A_TOKEN = 32; // no text beyond this for each position of the context could fit
const SHORTEST_CONTINUATION = 16;
const CONTINUATIONS_SHARE = 1 / 8; // of the context, at most, once the story must be cut
const LONGEST_WORD = 30;

/** The start of a word at or soon after `offset`, or else of a character. */
function boundaryFrom(text, offset) {
  if (offset <= 0) return 0;
  const gap = text.slice(offset - 1, offset + LONGEST_WORD).search(/\s\S/);
  if (gap >= 0) return offset + gap;
  const isInsidePair = text.codePointAt(offset - 1) > 0xffff;
  return isInsidePair ? offset + 1 : offset;
}

/**
 * What to ask of the model: { start, tokens, newTokens, limit }.
 * `tokens` are exactly those of the text from `start` on, so the page can show what is left out.
 */
export async function fitToContext(text, wanted, context, signal) {
  const tokenizeFrom = (offset) => call("tokenize", { prompt: text.slice(offset).toWellFormed() }, signal);

  let start = boundaryFrom(text, text.length - CHARACTERS_A_TOKEN * context);
  let answer = await tokenizeFrom(start);
  const limit = answer.max_model_len ?? context;
  const reserved = Math.min(wanted, Math.ceil(limit * CONTINUATIONS_SHARE));

  if (limit - answer.count < Math.min(reserved, SHORTEST_CONTINUATION)) {
    const room = limit - reserved;
    const tail = await call("detokenize", { tokens: answer.tokens.slice(-room) }, signal);
    // That is only a guess, since some tokenizers change the text.
    let guess = Math.max(start + 1, text.length - tail.prompt.length);
    while (answer.count > room && start < text.length) {
      start = boundaryFrom(text, guess);
      answer = await tokenizeFrom(start);
      const excess = 1 - room / answer.count;
      guess = start + Math.ceil((text.length - start) * excess);
    }
  }

  const used = Math.max(1, answer.count); // the server begins an empty text with a token
  return { start, tokens: answer.tokens, newTokens: Math.min(wanted, limit - used), limit };
}
