// Calls to the server.

import { tabStore } from "./storage.js";

const GATEWAY_STATUSES = [502, 504]; // a proxy answers so for a server that is down

/** A failed call. Its `status` is 0 if the server could not be reached. */
export class ApiError extends Error {
  constructor(status, message = "") {
    super(message);
    this.status = status;
  }
}

let key = tabStore.read("key") ?? "";

export function hasKey() {
  return key !== "";
}

export function setKey(newKey) {
  key = newKey;
  tabStore.write("key", key);
}

function headers() {
  const json = { "Content-Type": "application/json" };
  if (!hasKey()) return json; // a proxy may have a login of its own
  const bytes = new TextEncoder().encode(key); // a header holds bytes, not characters
  return { ...json, Authorization: `Bearer ${String.fromCharCode(...bytes)}` };
}

/** The result of a step on the network, whose failure means that the server is out of reach. */
async function reach(promise) {
  try {
    return await promise;
  } catch (error) {
    throw error.name === "AbortError" ? error : new ApiError(0);
  }
}

async function send(path, body, signal) {
  const method = body ? "POST" : "GET";
  const response = await reach(fetch(path, { method, headers: headers(), body: JSON.stringify(body), signal }));
  if (response.ok) return response;
  if (GATEWAY_STATUSES.includes(response.status)) throw new ApiError(0);
  const answer = await response.json().catch(() => null);
  throw new ApiError(response.status, answer?.error?.message ?? `the server answered with status ${response.status}.`);
}

export async function call(path, body, signal) {
  const response = await send(path, body, signal);
  return reach(response.json());
}

/** A completion's choices, in the batches in which they arrive. */
export async function* streamCompletion(body, signal) {
  const response = await send("v1/completions", { ...body, stream: true }, signal);
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unread = "";
  while (true) {
    const { value, done } = await reach(reader.read());
    if (done) throw new ApiError(0);
    const lines = (unread + value).split("\n");
    unread = lines.pop();
    const data = lines.filter((line) => line.startsWith("data: ")).map((line) => line.slice("data: ".length));
    const events = data.filter((json) => json !== "[DONE]").map((json) => JSON.parse(json));
    yield events.flatMap((event) => event.choices ?? []);
    const failure = events.find((event) => event.error);
    if (failure) throw new ApiError(500, failure.error.message);
    if (data.includes("[DONE]")) return;
  }
}
