// Turns a streamed choice into a story's pieces. The tokens that spell one character make one piece.

const MOST_ALTERNATIVES = 6;
// What stands for broken bytes, and the control characters that a text area would change or hide.
const UNWRITABLE = /[\ufffd\0-\x08\x0b-\x1f\x7f-\x9f]/g;
// Names that are not their token's text: special tokens, and those that the server had to tell from a namesake.
const NOT_TEXT = /^(<\|.+\|>|<\/?s>|<(unk|pad|0x..)>|\[(CLS|SEP|UNK|PAD|MASK)\]|##[^#]+|token_id:\d+)$/;
const BYTES = /^bytes:(\\x[0-9a-f]{2})+$/;

function bytesOf(name) {
  if (!BYTES.test(name)) return [...new TextEncoder().encode(name)];
  const digits = name.split("\\x").slice(1);
  return digits.map((pair) => parseInt(pair, 16));
}

function probabilityOf(logprob) {
  return Number(Math.exp(logprob).toPrecision(4)); // more digits would only fill the storage
}

/** What else the model might have written in place of these tokens, where that comes to whole characters. */
function alternativesTo(tokens) {
  const alternatives = [];
  const bytesSoFar = [];
  let logprobSoFar = 0;
  for (const token of tokens) {
    for (const [name, logprob] of Object.entries(token.likeliest)) {
      const text = new TextDecoder().decode(Uint8Array.from([...bytesSoFar, ...bytesOf(name)]));
      const isWritable = text !== "" && text.search(UNWRITABLE) < 0 && !NOT_TEXT.test(name);
      if (isWritable && name !== token.name) alternatives.push([text, probabilityOf(logprobSoFar + logprob)]);
    }
    bytesSoFar.push(...bytesOf(token.name));
    logprobSoFar += token.logprob;
  }
  alternatives.sort((first, second) => second[1] - first[1]);
  return alternatives.slice(0, MOST_ALTERNATIVES - 1);
}

/** The server sends a character's tokens in one choice, and gives its text to the last of them. */
export function piecesOf({ text, logprobs }) {
  const characters = [...text]; // offsets count code points
  const offsets = logprobs.text_offset.map((offset) => offset - logprobs.text_offset[0]);
  const pieces = [];
  let tokens = [];
  for (const [index, name] of logprobs.tokens.entries()) {
    tokens.push({ name, logprob: logprobs.token_logprobs[index], likeliest: logprobs.top_logprobs[index] });
    const spelled = characters.slice(offsets[index], offsets[index + 1]).join("");
    if (spelled === "") continue;
    const writable = spelled.replace(UNWRITABLE, "");
    const logprob = tokens.reduce((sum, token) => sum + token.logprob, 0);
    if (writable) pieces.push({ text: writable, probability: probabilityOf(logprob), alternatives: alternativesTo(tokens) });
    tokens = [];
  }
  return pieces;
}
