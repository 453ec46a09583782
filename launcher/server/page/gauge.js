// Shows how long the story is, and how much of it the model can see.

import { fitToContext } from "./context.js";
import { byId, counted, setText } from "./dom.js";
import { countWords, textOf, withoutFinalSpace } from "./story.js";

const DELAY_MS = 350;

export function setUpGauge({ draft, connection, settings, editor }) {
  let timer = null;
  let controller = new AbortController();
  let start = 0;

  function show(text, fit) {
    start = fit?.start ?? 0;
    const words = counted(countWords(text), "word");
    const tokens = fit ? ` · ${fit.tokens.length.toLocaleString("en")} of ${counted(fit.limit, "token")}` : "";
    setText(byId("size"), words + tokens);
    const unseenWords = countWords(text.slice(0, start));
    const amount = unseenWords > 1 ? counted(unseenWords, "word") : counted(start, "character"); // not every script has spaces
    setText(byId("unseen-note"), `The model cannot see the first ${amount}, shown in grey.`);
    byId("unseen").hidden = start === 0;
    editor.markUnseen(start);
  }

  async function measure(signal) {
    const text = textOf(withoutFinalSpace(draft.story));
    let fit = null;
    try {
      if (connection.model) fit = await fitToContext(text, settings.length, connection.model.context, signal);
    } catch (error) {
      connection.report(error); // any other error is shown when the writer continues
    }
    if (!signal.aborted) show(text, fit);
  }

  function measureSoon() {
    clearTimeout(timer);
    controller.abort();
    controller = new AbortController();
    timer = setTimeout(measure, DELAY_MS, controller.signal);
  }

  draft.addEventListener("change", measureSoon);
  settings.addEventListener("change", measureSoon);
  connection.addEventListener("ready", measureSoon);
  byId("show-unseen").addEventListener("click", () => editor.reveal(start));
}
