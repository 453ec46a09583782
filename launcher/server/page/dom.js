// Small helpers for the document. Strings only ever become text nodes.

export function byId(id) {
  return document.getElementById(id);
}

export function create(tag, className, ...children) {
  const element = document.createElement(tag);
  element.className = className;
  element.append(...children);
  return element;
}

/** Sets an element's text only if it differs, so that a screen reader does not repeat it. */
export function setText(element, text) {
  if (element.textContent !== text) element.textContent = text;
}

/** Unlike `disabled`, this lets a button keep the keyboard's focus. */
export function setEnabled(button, isEnabled) {
  button.setAttribute("aria-disabled", String(!isEnabled));
}

export function say(message, { isError = false } = {}) {
  setText(byId("status"), message);
  byId("status").classList.toggle("error", isError);
}

export function counted(count, noun) {
  const ending = count === 1 ? "" : "s";
  return `${count.toLocaleString("en")} ${noun}${ending}`;
}
