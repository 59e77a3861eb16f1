// Parses the blocks of Markdown into a tree. A node is a string or `{ tag, children, attributes }`.
//
// It follows CommonMark and GitHub's tables where models need them. It knows no HTML, and every tag
// in the tree is written in this file or in inline.js. A line is read a few times for each block
// around it, and nesting is limited, so the time is linear in the text.

import { node, parseInline } from "./inline.js";

const MAX_DEPTH = 12;
const TAB_WIDTH = 4;
const FENCE = /^[ \t]*(`{3,}(?=[^`]*$)|~{3,})(.*)$/s;
const HEADING = /^ {0,3}(#{1,6})[ \t](.*)$/s;
const UNDERLINE = /^ {0,3}(={3,}|-{3,})[ \t]*$/;
const QUOTE = /^ {0,3}> ?/;
const ITEM = /^([ \t]*)(?:[-+*]|(0|[1-9]\d{0,8})[.)])(?: {1,4}(?! )|[ \t])/;
const ALIGNMENT = /^:?-+:?$/;

// The blocks that may follow a line of text with no blank line between. Each has a test of whether
// it begins at a place in the lines, and a reader that returns it with the place after it.
const INTERRUPTERS = [
  [(lines, at) => FENCE.test(lines[at]), readFence],
  [(lines, at) => HEADING.test(lines[at]), readHeading],
  [(lines, at) => isRule(lines[at]), (_, at) => [node("hr"), at + 1]],
  [(lines, at) => QUOTE.test(lines[at]), readQuote],
  [(lines, at) => ITEM.test(lines[at]), readList],
  [isTable, readTable],
];

/** Each block also has the number of the `line` where it begins. */
export function parseBlocks(lines, depth = 0) {
  if (depth > MAX_DEPTH) return [node("p", [lines.join("\n")])];
  const blocks = [];
  for (let at = 0; at < lines.length; ) {
    if (isBlank(lines[at])) {
      at++;
      continue;
    }
    const isIndented = indentOf(lines[at]) >= TAB_WIDTH;
    const read = readerAt(lines, at) ?? (isIndented ? readIndentedCode : readParagraph);
    const [block, end] = read(lines, at, depth);
    blocks.push({ ...block, line: at });
    at = end;
  }
  return blocks;
}

const readerAt = (lines, at) => INTERRUPTERS.find(([begins]) => begins(lines, at))?.[1];
const isBlank = (line) => !line.trim();
const isRule = (line) => /^(-{3,}|\*{3,}|_{3,})$/.test(line.replace(/[ \t]/g, ""));

/** Whether the line is plain text that carries on the line above, however it is indented. */
const continuesText = (lines, at) =>
  !isBlank(lines[at]) && !isBlank(lines[at - 1]) && !readerAt(lines, at);

/** The first place from `start` on that fails the test, or else the end. */
function skipWhile(lines, start, test) {
  let at = start;
  while (at < lines.length && test(lines[at], at)) at++;
  return at;
}

const widthOf = (text) => text.replaceAll("\t", " ".repeat(TAB_WIDTH)).length;
const indentOf = (line) => widthOf(/^[ \t]*/.exec(line)[0]);

function dedent(line, columns) {
  let cut = 0;
  for (let width = 0; width < columns && /^[ \t]$/.test(line[cut]); cut++) {
    width += widthOf(line[cut]);
  }
  return line.slice(cut);
}

function readParagraph(lines, start) {
  const end = skipWhile(
    lines,
    start + 1,
    (line, at) => !UNDERLINE.test(line) && continuesText(lines, at),
  );
  const children = parseInline(lines.slice(start, end).join("\n").trim());
  if (!UNDERLINE.test(lines[end] ?? "")) return [node("p", children), end];
  return [node(lines[end].includes("=") ? "h1" : "h2", children), end + 1];
}

function readHeading(lines, start) {
  const [, marks, title] = HEADING.exec(lines[start]);
  return [node(`h${marks.length}`, parseInline(title.trim().replace(/ #+$/, ""))), start + 1];
}

/** A fence that is not closed runs to the end, which is how code looks while it streams. */
function readFence(lines, start) {
  const [, fence, language] = FENCE.exec(lines[start]);
  const indent = indentOf(lines[start]);
  const closes = (line) =>
    /^(`+|~+)$/.test(line.trim()) &&
    line.trim().startsWith(fence) &&
    indentOf(line) < indent + TAB_WIDTH;
  const end = skipWhile(lines, start + 1, (line) => !closes(line));
  const code = lines.slice(start + 1, end).map((line) => dedent(line, indent));
  return [codeBlock(code.join("\n"), language.trim()), end + 1];
}

function readIndentedCode(lines, start) {
  const end = skipWhile(lines, start, (line) => isBlank(line) || indentOf(line) >= TAB_WIDTH);
  const code = lines.slice(start, end).map((line) => dedent(line, TAB_WIDTH));
  return [codeBlock(code.join("\n").trimEnd(), ""), end];
}

const codeBlock = (code, language) =>
  node("pre", [node("code", [code])], { "data-language": language });

function readQuote(lines, start, depth) {
  const end = skipWhile(lines, start, (line, at) => QUOTE.test(line) || continuesText(lines, at));
  const inner = lines.slice(start, end).map((line) => line.replace(QUOTE, ""));
  return [node("blockquote", parseBlocks(inner, depth + 1)), end];
}

/** Items keep the numbers that the model gave them, where CommonMark would count for itself. */
function readList(lines, start, depth) {
  const tagOf = (line) => (ITEM.exec(line)[2] ? "ol" : "ul");
  const tag = tagOf(lines[start]);
  const isItem = (line) => ITEM.test(line) && !isRule(line) && tagOf(line) === tag;
  const items = [];
  let at = start;
  while (at < lines.length && isItem(lines[at])) {
    const [marker, indent, number] = ITEM.exec(lines[at]);
    const [nested, width] = [widthOf(indent) + 2, widthOf(marker)];
    // Models often indent an item's further lines by two spaces, even under "1. ".
    const belongs = (line, place) =>
      isBlank(line) || indentOf(line) >= nested || continuesText(lines, place);
    const end = skipWhile(lines, at + 1, belongs);
    const rest = lines.slice(at + 1, end).map((line) => dedent(line, width));
    const blocks = parseBlocks([lines[at].slice(marker.length)].concat(rest), depth + 1);
    items.push(node("li", blocks, number ? { value: number } : {}));
    at = end;
  }
  return [node(tag, items), at];
}

function cellsOf(line) {
  const inner = line.trim().replace(/^\||(?<!\\)\|$/g, "");
  return inner.split(/(?<!\\)\|/).map((cell) => cell.trim().replaceAll("\\|", "|"));
}

function isTable(lines, at) {
  if (!lines[at].includes("|") || !lines[at + 1]?.includes("|")) return false;
  const rules = cellsOf(lines[at + 1]);
  return rules.every((rule) => ALIGNMENT.test(rule)) && rules.length === cellsOf(lines[at]).length;
}

/** A row keeps any cells that it has beyond the header's, where GitHub would drop them. */
function readTable(lines, start) {
  const alignments = cellsOf(lines[start + 1]).map((rule) =>
    !rule.endsWith(":") ? "start" : rule.startsWith(":") ? "center" : "end",
  );
  const cell = (tag, text, column) =>
    node(tag, parseInline(text), { class: alignments[column] ?? "start" });
  const row = (tag, line) =>
    node(
      "tr",
      cellsOf(line).map((text, column) => cell(tag, text, column)),
    );
  const end = skipWhile(lines, start + 2, (line) => line.includes("|"));
  const body = lines.slice(start + 2, end).map((line) => row("td", line));
  return [node("table", [node("thead", [row("th", lines[start])]), node("tbody", body)]), end];
}
