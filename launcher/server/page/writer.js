// Has the model write: a continuation, a retry, or a new turn from an alternative.

import { streamCompletion } from "./api.js";
import { fitToContext } from "./context.js";
import { byId, counted, say } from "./dom.js";
import { randomId } from "./ids.js";
import { countWords, lastContinuation, textOf, withoutFinalSpace } from "./story.js";
import { piecesOf } from "./tokens.js";

const LOGPROBS = 8; // more than are shown, since some are parts of characters
const CACHE_KEY = randomId(); // the server reuses this tab's earlier text, whichever connection the browser takes

/** Fires "state" when it starts and when it ends. */
export class Writer extends EventTarget {
  #draft;
  #connection;
  #settings;
  #run = null;

  constructor(draft, connection, settings) {
    super();
    this.#draft = draft;
    this.#connection = connection;
    this.#settings = settings;
  }

  get isWriting() {
    return this.#run !== null;
  }

  get canRetry() {
    return lastContinuation(this.#draft.story) >= 0;
  }

  continue() {
    if (!this.isWriting) this.#write(this.#draft.story, randomId());
  }

  retry() {
    if (!this.canRetry) return;
    const story = this.#draft.story;
    const index = lastContinuation(story);
    this.#write(story.slice(0, index), story[index].branch);
  }

  /** Puts `text` in place of the piece at `index` and all that follows, and goes on from there. */
  choose(index, text, probability) {
    this.stop();
    const old = this.#draft.story[index];
    const choices = [[old.text, old.probability], ...old.alternatives];
    const piece = { ...old, text, probability, alternatives: choices.filter(([other]) => other !== text) };
    const story = [...this.#draft.story.slice(0, index), piece];
    const step = {};
    this.#draft.keep();
    this.#draft.change(story, step);
    this.#write(story, randomId(), step);
  }

  stop() {
    if (this.isWriting) this.#end("Stopped.");
  }

  /** Stops, and takes back the last change. A run that has written nothing yet counts as that change. */
  undo() {
    const hasWrittenNothing = this.isWriting && this.#run.attempt === null;
    this.stop();
    if (!hasWrittenNothing) this.#draft.undo();
  }

  /** The story changes only once text arrives, so a request that fails costs nothing. */
  async #write(story, branch, step = {}) {
    this.stop();
    if (!this.#settings.validate()) return;
    const run = { story: withoutFinalSpace(story), branch, step, attempt: null, added: "", notes: [] };
    run.controller = new AbortController();
    if (run.story !== story) run.notes.push("The space at the end was dropped, since the model writes its own.");
    this.#run = run;
    say("Writing…");
    this.dispatchEvent(new Event("state"));
    try {
      await this.#stream(run, run.controller.signal);
      if (this.#run === run) this.#end(this.#summary(run));
    } catch (error) {
      if (this.#run === run) this.#end(this.#explain(error, run), { isError: true });
    }
  }

  async #stream(run, signal) {
    const sampling = this.#settings.sampling;
    const model = await this.#connection.connect(signal);
    const fit = await fitToContext(textOf(run.story), sampling.max_tokens, model.context, signal);
    const prompt = fit.tokens.length > 0 ? fit.tokens : "";
    const body = { ...sampling, prompt, max_tokens: fit.newTokens, logprobs: LOGPROBS, prompt_cache_key: CACHE_KEY };
    let finishReason = null;
    for await (const choices of streamCompletion(body, signal)) {
      signal.throwIfAborted();
      this.#append(run, choices.flatMap(piecesOf));
      finishReason = choices.at(-1)?.finish_reason ?? finishReason;
    }
    if (finishReason === "stop") {
      run.notes.push("The model ended the text there.");
    } else if (fit.newTokens < sampling.max_tokens) {
      run.notes.push(`The context had room for ${counted(fit.newTokens, "token")}. Continue for more.`);
    }
  }

  #append(run, pieces) {
    if (pieces.length === 0) return;
    if (run.attempt === null) {
      pieces[0].branch = run.branch;
      const isRetry = this.#draft.story.some((piece) => piece.branch === run.branch);
      if (isRetry) this.#draft.keep();
      run.attempt = this.#draft.addAttempt(run.story, run.branch);
    }
    run.added += textOf(pieces);
    run.attempt.story = [...run.attempt.story, ...pieces];
    this.#draft.change(run.attempt.story, run.step);
  }

  #summary(run) {
    if (run.attempt === null) return "The model added nothing. Write a little more, or continue again.";
    const text = this.#draft.text;
    const others = this.#draft.attempts.filter((attempt) => attempt !== run.attempt && attempt.branch === run.branch);
    if (others.some((attempt) => textOf(attempt.story) === text)) {
      return "That is the same as before. Raise the temperature, or clear the seed.";
    }
    return [`Added ${counted(countWords(run.added), "word")}.`, ...run.notes].join(" ");
  }

  #explain(error, run) {
    const outcome = run.attempt === null ? "Nothing was written." : "Cut short. What had arrived is kept.";
    if (this.#connection.report(error)) return outcome;
    if (error.status === 429) return "The server is busy. Try again in a moment.";
    return `${outcome} ${this.#settings.inPageTerms(error.message)}`;
  }

  #end(message, options) {
    const run = this.#run;
    this.#run = null;
    run.controller.abort();
    say(message, options);
    byId("spoken").textContent = run.added; // a screen reader reads it once, whole
    this.dispatchEvent(new Event("state"));
  }
}
