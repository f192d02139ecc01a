// Shows output as a terminal would leave it. xterm.js interprets it, and its rows are copied into a <pre>, where the
// browser can search, select and wrap them. Output only ever becomes text nodes.
//
// A program can change only the rows of the screen. Those that have scrolled off it are drawn once.

import { Terminal } from "./xterm-headless.js";

const MOST_ROWS = 5000;
const SIZE = { cols: 300, rows: 100 };
const REPEATING = "bILMSTZ"; // codes that do something as often as they are told

export class Screen {
  isCut = false;
  #terminal = new Terminal({ ...SIZE, scrollback: MOST_ROWS, convertEol: true, allowProposedApi: true, logLevel: "off" });
  #element;
  #onScreen = []; // the elements of the rows that may still change
  #lastFixed; // marks the row before those, as the buffer scrolls
  #hasNews = false;

  constructor(element) {
    this.#element = element;
    for (const final of REPEATING) this.#terminal.parser.registerCsiHandler({ final }, ([count]) => count > 1000);
    this.#terminal.parser.registerEscHandler({ final: "c" }, () => {
      this.#lastFixed?.dispose(); // a reset replaces the buffer, and leaves its markers standing
      return false;
    });
  }

  async write(bytes) {
    if (!bytes.length) return;
    this.#hasNews = true;
    await new Promise((resolve) => this.#terminal.write(bytes, resolve));
  }

  draw() {
    if (!this.#hasNews) return;
    this.#hasNews = false;
    const element = this.#element;
    const buffer = this.#terminal.buffer.active;
    const atEnd = element.scrollHeight - element.scrollTop - element.clientHeight < 24;
    const first = buffer.type === "normal" && this.#lastFixed ? this.#lastFixed.line + 1 : 0;
    if (!first && element.childElementCount > this.#onScreen.length) {
      element.replaceChildren();
      this.#onScreen = [];
    }
    this.isCut ||= !first && buffer.baseY === MOST_ROWS;

    let end = buffer.length;
    while (end > buffer.baseY && !buffer.getLine(end - 1).translateToString(true).trim()) end--;
    const rows = [];
    for (let y = first; y < end; y++) {
      const [old, fresh] = [this.#onScreen[y - first], drawn(buffer, y)];
      const isSame = old?.isEqualNode(fresh); // then it stays, and so does a selection in it
      if (!old) element.append(fresh);
      else if (!isSame) old.replaceWith(fresh);
      rows.push(isSame ? old : fresh);
    }
    for (const old of this.#onScreen.slice(rows.length)) old.remove();
    this.#onScreen = rows.slice(buffer.baseY - first);
    this.#lastFixed?.dispose();
    this.#lastFixed = buffer.baseY ? this.#terminal.registerMarker(-buffer.cursorY - 1) : undefined;

    // Somebody who has scrolled up is reading, and the text should stay put for as long as it can.
    if (element.childElementCount > (MOST_ROWS + SIZE.rows) * (atEnd ? 1 : 4)) {
      for (let excess = element.childElementCount - MOST_ROWS; excess > 0; excess--) element.firstChild.remove();
      this.isCut = true;
    }
    if (atEnd) element.scrollTop = element.scrollHeight;
  }

  close() {
    this.#terminal.dispose();
  }
}

function drawn(buffer, y) {
  const line = buffer.getLine(y);
  const cell = buffer.getNullCell();
  const runs = [];
  for (let x = 0, left = line.translateToString(true).length; left > 0 && x < line.length; x++) {
    if (!line.getCell(x, cell).getWidth()) continue;
    const [text, look] = [cell.getChars() || " ", lookOf(cell)];
    if (runs.at(-1)?.look === look) runs.at(-1).text += text;
    else runs.push({ look, text });
    left -= text.length;
  }
  const row = document.createElement("span");
  for (const { look, text } of runs) {
    row.append(look ? Object.assign(document.createElement("span"), { className: look, textContent: text }) : text);
  }
  if (y + 1 === buffer.length || !buffer.getLine(y + 1).isWrapped) row.append("\n");
  return row;
}

// Only the 16 named colours, which the style sheet keeps legible.
function lookOf(cell) {
  const colour = cell.isFgPalette() && cell.getFgColor() < 16 ? `ansi-${cell.getFgColor() % 8}` : "";
  return cell.isBold() ? `${colour} ansi-bold` : colour;
}
