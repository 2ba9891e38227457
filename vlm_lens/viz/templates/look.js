"use strict";
// Vocabulary items may hold anything, so they reach the page only as textContent or value.
const $ = (id) => document.getElementById(id);
const data = JSON.parse($("data").textContent);
const followed = [...data.named, ...data.appearing];
const ruler = document.createElement("canvas").getContext("2d");
const FONT = { smallest: 10, largest: 15 };
let chosen = -1; // the heat map's word, as an index into `followed`
let pointed = null; // the view and patch under the pointer

const site = () => Number($("site").value);
const shown = (word) => word.trim() || "␣";
const percent = (p) => (p < 1e-4 ? p.toExponential(1) : `${(100 * p).toPrecision(3)}%`);

function add(parent, tag, properties = {}) {
  return parent.appendChild(Object.assign(document.createElement(tag), properties));
}

function place(element, [x0, y0, x1, y1], { width, height }) {
  const share = (part, whole) => `${(100 * part) / whole}%`;
  Object.assign(element.style, {
    left: share(x0, width), top: share(y0, height), width: share(x1 - x0, width), height: share(y1 - y0, height),
  });
  return element;
}

function build(view) {
  const bytes = Uint8Array.from(atob(view.heat), (character) => character.charCodeAt(0));
  view.heat = new DataView(bytes.buffer);
  const figure = add($("views"), "figure");
  const shape = view.photo.width / view.photo.height;
  figure.style.maxWidth = `max(480px, ${shape} * (100vh - 240px))`;
  view.frame = add(figure, "div", { className: "photo" });
  add(view.frame, "img", { src: view.photo.uri, alt: view.title }).style.aspectRatio = shape;
  const hatched = view.unseen.length ? "; hatched parts are never seen" : "";
  add(figure, "figcaption", { textContent: `${view.title}, ${view.photo.width} × ${view.photo.height} pixels${hatched}` });
  for (const box of view.unseen) place(add(view.frame, "div", { className: "unseen" }), box, view.photo);
  view.cells = view.boxes.map((box, patch) => {
    const cell = place(add(view.frame, "div", { className: "patch" }), box, view.photo);
    cell.onpointermove = (event) => { pointed = { view, patch, x: event.clientX, y: event.clientY }; drawTip(); };
    cell.onpointerleave = () => { pointed = null; drawTip(); };
    cell.onclick = () => choose(view.words[site()][patch][0]);
    return cell;
  });
  view.labels = add(view.frame, "div", { className: "labels" });
}

function logProbability(view, patch) {
  const count = view.heat.getUint16(2 * ((chosen * data.sites.length + site()) * view.boxes.length + patch), true);
  return count === data.absent ? NaN : -count / data.steps;
}

function drawHeat() {
  const values = data.views.map((view) => view.cells.map((_, patch) => (chosen < 0 ? NaN : logProbability(view, patch))));
  const sorted = values.flat().filter(Number.isFinite).sort((a, b) => a - b);
  // From the lower quartile up, since most patches are far from any one word.
  const [low, high] = [sorted[sorted.length >> 2], sorted.at(-1)];
  data.views.forEach((view, number) => view.cells.forEach((cell, patch) => {
    const t = Math.max(0, (values[number][patch] - low) / (high - low || 1));
    const colour = `rgb(${20 + 235 * t} ${20 + 205 * t} ${43 + 34 * t} / 0.65)`;
    cell.style.background = Number.isNaN(t) ? "" : colour;
  }));
  $("scale").hidden = !sorted.length;
  if (sorted.length) [$("low").textContent, $("high").textContent] = [low, high].map((x) => percent(Math.exp(x)));
}

// Likeliest first. On a grid too fine for all, a word is left out rather than drawn over another.
function drawWords(view) {
  view.labels.replaceChildren();
  if (!$("show-words").checked) return;
  const zoom = view.frame.clientWidth / view.photo.width;
  const probabilities = view.probabilities[site()];
  const order = [...view.boxes.keys()].filter((patch) => probabilities[patch][0] >= 0);
  const taken = [];
  ruler.font = `100px ${getComputedStyle(document.body).fontFamily}`;
  for (const patch of order.sort((a, b) => probabilities[b][0] - probabilities[a][0])) {
    const [x0, y0, x1, y1] = view.boxes[patch].map((x) => x * zoom);
    const text = shown(view.words[site()][patch][0]);
    const length = ruler.measureText(text).width / 100;
    const size = Math.min(Math.max((x1 - x0 - 8) / length, FONT.smallest), FONT.largest);
    const room = x1 - x0 >= 5 * FONT.smallest ? x1 - x0 - 2 : 9 * FONT.smallest;
    const [width, height] = [Math.min(length * size + 5, room), 1.25 * size];
    const left = Math.max(0, Math.min((x0 + x1 - width) / 2, view.frame.clientWidth - width));
    const top = Math.max(0, Math.min((y0 + y1 - height) / 2, view.frame.clientHeight - height));
    if (taken.some(([a, b, c, d]) => left < c && a < left + width && top < d && b < top + height)) continue;
    taken.push([left - 1, top, left + width + 1, top + height]);
    const style = { left: `${left}px`, top: `${top}px`, width: `${width}px`, fontSize: `${size}px` };
    Object.assign(add(view.labels, "span", { textContent: text }).style, style);
  }
}

function drawTip() {
  const tip = $("tip");
  tip.replaceChildren();
  tip.hidden = !pointed;
  if (!pointed) return;
  const { view, patch, x, y } = pointed;
  const row = (word, p, className = "") => {
    const line = add(tip, "tr", { className });
    for (const textContent of [`“${word}”`, percent(p)]) add(line, "td", { textContent });
  };
  const [x0, y0, x1, y1] = view.boxes[patch].map(Math.round);
  add(add(tip, "tr"), "th", { className: "facts", colSpan: 2, textContent: `x ${x0}–${x1}, y ${y0}–${y1}` });
  view.probabilities[site()][patch].forEach((p, rank) => p >= 0 && row(view.words[site()][patch][rank], p));
  if (chosen >= 0 && !Number.isNaN(logProbability(view, patch))) {
    row(followed[chosen], Math.exp(logProbability(view, patch)), "followed");
  }
  tip.style.left = `${x + 16 + tip.offsetWidth < innerWidth ? x + 16 : Math.max(0, x - 16 - tip.offsetWidth)}px`;
  tip.style.top = `${Math.max(0, Math.min(y + 16, innerHeight - tip.offsetHeight - 4))}px`;
}

function drawCommon() {
  const counts = new Map();
  for (const view of data.views) {
    for (const [word] of view.words[site()]) counts.set(word, (counts.get(word) ?? 0) + 1);
  }
  const common = [...counts.keys()].filter((word) => data.appearing.includes(word));
  $("common").replaceChildren();
  for (const word of [...data.named, ...common.sort((a, b) => counts.get(b) - counts.get(a)).slice(0, 12)]) {
    add($("common"), "button", { textContent: shown(word), onclick: () => choose(word) });
  }
}

function choose(word) {
  $("word").value = word === followed[chosen] ? "" : word;
  draw();
}

function draw() {
  const typed = $("word").value;
  const loose = (word) => word.trim().toLowerCase();
  chosen = typed ? followed.indexOf(typed) : -1;
  if (chosen < 0 && loose(typed)) chosen = followed.findIndex((word) => loose(word) === loose(typed));
  const unknown = chosen < 0 && loose(typed);
  $("message").textContent = unknown ? "This page has no map for that word. Make it again with --word, or words=." : "";
  $("site-name").textContent = data.sites[site()];
  drawHeat();
  data.views.forEach(drawWords);
  drawCommon();
  drawTip();
}

data.views.forEach(build);
for (const value of new Set(followed)) add($("known"), "option", { value });
for (const name of data.short.length <= 12 ? data.short : [data.short[0], data.short.at(-1)]) {
  add($("ticks"), "span", { textContent: name });
}
$("site").max = data.sites.length - 1;
// The tower's last block tends to read best; without one, late layers do.
const tower = data.sites.findLastIndex((name) => name.startsWith("vision_encoder."));
$("site").value = tower >= 0 ? tower : Math.floor(0.75 * (data.sites.length - 1));
$("word").value = data.named[0] ?? "";
for (const id of ["site", "word", "show-words"]) $(id).oninput = draw;
addEventListener("resize", draw);
draw();
