// Users' text only ever enters the page as text nodes and attribute values.
const byId = (id) => document.getElementById(id);

function fill(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children);
  return node;
}
const html = (tag, attributes = {}, ...children) => fill(document.createElement(tag), attributes, children);
const svg = (tag, attributes = {}, ...children) =>
  fill(document.createElementNS(byId("depth").namespaceURI, tag), attributes, children);

const number = (value, digits = 3) => (value === null ? "–" : value.toFixed(digits));
const range = (value, low, high) =>
  value === null ? "not measured" : `${number(value)} (${low === null ? "no interval" : `${number(low)} to ${number(high)}`})`;
const word = (text) => (text === "" ? "–" : html("span", { class: "word" }, text));
const records = (table) =>
  table.data.map((row, id) => Object.fromEntries([["id", id], ...table.columns.map((name, i) => [name, row[i]])]));
const bytes = (text) => Uint8Array.from(atob(text), (character) => character.charCodeAt(0));
const inflate = (text) => new Response(new Blob([bytes(text)]).stream().pipeThrough(new DecompressionStream("deflate")));
const shorts = async (text) => new Uint16Array(await inflate(text).arrayBuffer());

// A column is [heading, what to show for a row]. Rows that are detectors can be chosen.
function drawTable(table, columns, rows) {
  const line = (row) =>
    html("tr", "token" in row ? { "data-id": row.id, tabindex: 0 } : {}, ...columns.map(([, show]) => html("td", {}, show(row))));
  table.replaceChildren(
    html("thead", {}, html("tr", {}, ...columns.map(([heading]) => html("th", {}, heading)))),
    html("tbody", {}, ...rows.map(line)),
  );
}

// A curve is { name, colour, dashes, points }, and a point { x, value, low, high, label }.
function drawCurves(chart, labels, curves, title) {
  const [left, right, top, bottom] = [58, 710, 10, 280];
  const values = curves.flatMap((curve) => curve.points.flatMap((point) => [point.low ?? 0, point.value, point.high ?? 0]));
  const lowest = Math.min(0, ...values);
  const highest = Math.max(0, lowest + 0.01, ...values);
  const unit = 10 ** Math.floor(Math.log10((highest - lowest) / 7));
  const step = [1, 2, 5, 10].map((size) => size * unit).find((step) => (highest - lowest) / step <= 7.001);
  const [first, last] = [Math.floor(lowest / step), Math.ceil(highest / step)];
  const x = (index) => left + ((index + 0.5) / labels.length) * (right - left);
  const y = (value) => bottom - ((value / step - first) / (last - first)) * (bottom - top);
  const text = (content, attributes) => svg("text", { "text-anchor": "middle", fill: "#59636e", ...attributes }, content);
  chart.replaceChildren(
    text(title, { transform: `translate(12 ${(top + bottom) / 2}) rotate(-90)` }),
    text("site (V: vision block, proj: projector, L: language layer)", { x: (left + right) / 2, y: 326 }),
  );
  for (let i = first; i <= last; i++) {
    chart.append(
      svg("line", { x1: left, x2: right, y1: y(i * step), y2: y(i * step), stroke: i || !first ? "#e6e9ed" : "#1c2024" }),
      text(number(i * step, step < 0.01 ? 3 : 2), { x: left - 6, y: y(i * step) + 4, "text-anchor": "end" }),
    );
  }
  const slanted = labels.join("").length > 70;
  labels.forEach((label, i) => {
    const place = `translate(${x(i)} ${bottom + (slanted ? 12 : 18)})`;
    chart.append(text(label, slanted ? { transform: `${place} rotate(-40)`, "text-anchor": "end" } : { transform: place }));
  });
  for (const { name, colour, dashes, points } of curves) {
    const along = (field) => points.map((point) => `${x(point.x)},${y(point[field] ?? point.value)}`);
    const band = [...along("high"), ...along("low").reverse()].join(" ");
    const edge = { stroke: colour, "stroke-width": points.length > 1 ? 0 : 6 };
    const dot = (point) =>
      svg("circle", { cx: x(point.x), cy: y(point.value), r: 3.5, fill: colour },
        svg("title", {}, `${name}${point.label}: ${range(point.value, point.low, point.high)}`));
    chart.append(
      svg("g", { "data-series": name },
        svg("polygon", { points: band, fill: colour, opacity: 0.12, "pointer-events": "none", ...edge }),
        svg("polyline", { points: along("value").join(" "), ...stroke(colour, dashes) }),
        ...points.map(dot)),
    );
  }
}

const stroke = (colour, dashes) => ({
  fill: "none", stroke: colour, "stroke-width": 2, "stroke-dasharray": dashes.map((dash) => 2 * dash).join(" "),
});

const swatch = (colour, dashes) =>
  svg("svg", { width: 34, height: 10 }, svg("line", { x1: 2, x2: 30, y1: 5, y2: 5, ...stroke(colour, dashes) }));

// The photo is dimmed where the detector is silent, outlined where it fires, and tinted where it is labelled.
async function drawPhoto(canvas, photo, boxes, concept, bits, upsample) {
  const picture = html("img", { src: `data:image/webp;base64,${photo.picture}` });
  const [mask, corners] = await Promise.all([shorts(photo.mask), shorts(boxes), picture.decode()]);
  const zoom = Math.ceil(480 / Math.max(...photo.size));
  const [width, height] = ([canvas.width, canvas.height] = photo.size.map((side) => side * zoom));
  const pen = canvas.getContext("2d");
  pen.drawImage(picture, 0, 0, width, height);

  const fired = new Uint8Array(width * height);
  const packed = bytes(bits);
  for (let part = 0; part < (corners.length / 4) * upsample ** 2; part++) {
    if (!((packed[part >> 3] >> (7 - (part & 7))) & 1)) continue;
    const first = 4 * Math.floor(part / upsample ** 2);
    const [x0, y0, x1, y1] = corners.subarray(first, first + 4);
    const [row, column] = [Math.floor(part / upsample) % upsample, part % upsample];
    const edge = (from, to, at, size) => Math.round(((from + ((to - from) * at) / upsample) / 65535) * size);
    for (let y = edge(y0, y1, row, height); y < edge(y0, y1, row + 1, height); y++) {
      fired.fill(1, y * width + edge(x0, x1, column, width), y * width + edge(x0, x1, column + 1, width));
    }
  }

  const pixels = pen.getImageData(0, 0, width, height);
  const label = photo.concepts.indexOf(concept) + 1;
  const fires = (x, y) => x >= 0 && x < width && fired[y * width + x];
  for (let y = 0; y < height; y++) {
    for (let x = 0; x < width; x++) {
      const labelled = mask[Math.floor(y / zoom) * photo.size[0] + Math.floor(x / zoom)] === label;
      const outline = fires(x, y) && !(fires(x - 3, y) && fires(x + 3, y) && fires(x, y - 3) && fires(x, y + 3));
      for (let channel = 0, at = 4 * (y * width + x); channel < 3; channel++, at++) {
        const value = pixels.data[at] * (fires(x, y) ? 1 : 0.5);
        pixels.data[at] = outline ? ORANGE[channel] : labelled ? 0.55 * value + 0.45 * BLUE[channel] : value;
      }
    }
  }
  pen.putImageData(pixels, 0, 0);
  canvas.dataset.drawn = "";
}

const [ORANGE, BLUE] = [[255, 140, 0], [0, 190, 255]];
