// A transparent copy of the text under the text area, which can neither colour a word nor say where one is.
// It is one text node with highlights, since elements would round their widths and so wrap differently.

import { byId } from "./dom.js";
import { difference, isModels } from "./story.js";

const SURPRISE_BOUNDS = [0.2, 0.03, 0.003]; // each that a probability is below makes the shade stronger
const SHADES = ["model", "surprise-1", "surprise-2", "surprise-3"];
const LAYERS = [...SHADES, "unseen", "inspected"]; // later ones cover earlier ones

const node = byId("mirror").appendChild(document.createTextNode(""));

export function setMirrorText(text) {
  const { start, end, inserted } = difference(node.data, `${text}\n`); // a text area shows a last, empty line
  node.replaceData(start, end - start, inserted); // the browser then lays out only what changed
}

/** Colours these { start, end } stretches, in place of those that the layer had. */
export function highlight(layer, stretches) {
  if (!CSS.highlights) return;
  const marked = new Highlight();
  marked.priority = LAYERS.indexOf(layer);
  for (const { start, end } of stretches) {
    marked.add(new StaticRange({ startContainer: node, startOffset: start, endContainer: node, endOffset: end }));
  }
  CSS.highlights.set(layer, marked);
}

export function highlightModels(spans, shadesBySurprise) {
  const stretches = SHADES.map(() => []);
  for (const { piece, start, end } of spans) {
    if (!isModels(piece)) continue;
    const level = shadesBySurprise ? SURPRISE_BOUNDS.filter((bound) => piece.probability < bound).length : 0;
    const last = stretches[level].at(-1);
    if (last?.end === start) last.end = end;
    else stretches[level].push({ start, end });
  }
  SHADES.forEach((layer, level) => highlight(layer, stretches[level]));
}

/** Where a stretch of the text is on the screen: a box for each line that it touches. */
export function boxesOf({ start, end }) {
  const range = new Range();
  range.setStart(node, Math.min(start, node.length));
  range.setEnd(node, Math.min(end, node.length));
  return [...range.getClientRects()];
}

/** The span at a point of the screen, or null if there is none. `slack` widens each line, up and down. */
export function spanAt(spans, x, y, slack) {
  let low = 0;
  let high = spans.length;
  while (low < high) {
    const middle = (low + high) >> 1;
    const isAbove = boxesOf(spans[middle]).every((box) => box.bottom + slack < y);
    if (isAbove) low = middle + 1;
    else high = middle;
  }
  for (const span of spans.slice(low)) {
    const boxes = boxesOf(span);
    if (boxes[0]?.top - slack > y) break;
    if (boxes.some((box) => box.left <= x && x <= box.right && box.top - slack <= y && y <= box.bottom + slack)) return span;
  }
  return null;
}
