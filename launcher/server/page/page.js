// Text from the user or the model reaches the page only through textContent and value.
const element = (id) => document.getElementById(id);
const text = element("text");
// The server then reuses this page's earlier text, whichever connection the browser takes.
const cacheKey = crypto.getRandomValues(new Uint32Array(4)).join("-");
let running = null;

function say(message, isError = false) {
  element("status").textContent = message;
  element("status").classList.toggle("error", isError);
}

async function call(path, options = {}) {
  const headers = { Authorization: `Bearer ${element("key").value}`, "Content-Type": "application/json" };
  const response = await fetch(path, { ...options, headers });
  if (response.status === 401) element("key-row").hidden = false;
  if (!response.ok) throw new Error((await response.json()).error.message);
  return response;
}

async function showModel() {
  try {
    const [{ id, devices, mesh, context }] = (await (await call("v1/models")).json()).data;
    element("model").textContent = document.title = id;
    element("hardware").textContent = `${devices} · mesh data:${mesh.data},model:${mesh.model} · context ${context}`;
    say("");
  } catch (error) {
    say(error.message, true);
  }
}

async function* events(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let unread = ""; ; ) {
    const { value, done } = await reader.read();
    if (done) throw new Error("The server closed the connection.");
    const parts = (unread + value).split("\n\n");
    unread = parts.pop();
    for (const part of parts) {
      if (part === "data: [DONE]") return;
      const event = JSON.parse(part.slice("data: ".length));
      if (event.error) throw new Error(event.error.message);
      yield event;
    }
  }
}

function showAlternatives(span, chosen, logprobs) {
  document.querySelector(".shown")?.classList.remove("shown");
  span.classList.add("shown");
  const table = element("alternatives");
  table.replaceChildren();
  for (const [token, logprob] of Object.entries(logprobs).sort((a, b) => b[1] - a[1])) {
    const row = table.insertRow();
    const percent = 100 * Math.exp(logprob);
    row.classList.toggle("chosen", token === chosen);
    row.insertCell().textContent = JSON.stringify(token);
    row.insertCell().textContent = percent < 0.01 ? "<0.01%" : `${percent.toFixed(2)}%`;
  }
}

function showTokens({ text: piece, logprobs: { tokens, token_logprobs, top_logprobs, text_offset } }) {
  const characters = [...piece]; // offsets count code points
  tokens.forEach((token, index) => {
    const span = document.createElement("span");
    const [start, end] = [index, index + 1].map((at) => (text_offset[at] ?? Infinity) - text_offset[0]);
    span.textContent = characters.slice(start, end).join("");
    span.tabIndex = 0;
    span.style.setProperty("--surprise", Math.min(1, -token_logprobs[index] / 8));
    span.onpointerenter = span.onfocus = () => showAlternatives(span, token, top_logprobs[index]);
    element("tokens").append(span);
  });
}

function setRunning(controller) {
  running = controller;
  text.readOnly = element("continue").disabled = Boolean(controller);
  element("stop").disabled = !controller;
}

async function continueText() {
  const filled = [...new FormData(element("settings"))].filter(([, value]) => value !== "");
  const settings = Object.fromEntries(filled.map(([name, value]) => [name, Number(value)]));
  const fixed = { stream: true, logprobs: 5, truncate: true, prompt_cache_key: cacheKey };
  const body = JSON.stringify({ ...settings, ...fixed, prompt: text.value });
  const started = performance.now();
  setRunning(new AbortController());
  element("tokens").replaceChildren();
  element("alternatives").replaceChildren();
  say("Reading…");
  try {
    for await (const { choices: [choice] } of events(await call("v1/completions", { method: "POST", body, signal: running.signal }))) {
      text.value += choice.text;
      text.scrollTop = text.scrollHeight;
      showTokens(choice);
      const count = element("tokens").childElementCount;
      const ending = choice.finish_reason === "stop" ? " · end of text" : "";
      say(`${count} tokens · ${((1000 * count) / (performance.now() - started)).toFixed(1)} a second${ending}`);
    }
  } catch (error) {
    if (error.name === "AbortError") say("Stopped");
    else say(error.message, true);
  } finally {
    setRunning(null);
  }
}

element("settings").onsubmit = (event) => {
  event.preventDefault();
  if (!running) continueText();
};
element("stop").onclick = () => running?.abort();
element("key").onchange = showModel;
document.onkeydown = (event) => {
  if (event.key === "Escape") running?.abort();
  if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) element("settings").requestSubmit();
};
showModel();
