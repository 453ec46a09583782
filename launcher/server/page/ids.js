/** An id that nobody can guess. `crypto.randomUUID` is absent on plain HTTP. */
export function randomId() {
  const numbers = crypto.getRandomValues(new Uint32Array(3));
  return Array.from(numbers, (number) => number.toString(36)).join("");
}
