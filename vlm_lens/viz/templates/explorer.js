const PAGE = 25;
const state = { sort: "heldout_iou", descending: true, page: 0, hidden: new Set(), chosen: null };
let study, gallery, detectors;

const label = (site) => study.labels[study.sites.indexOf(site)] ?? site;
const upsample = () => Number(byId("resolution").value);
const isShown = (row) => row.transport === byId("transport").value && row.upsample === upsample();
const showsUnits = () => study.scoring[byId("transport").value] === "activations";
const seriesOf = (row) => study.series.find(([transport, control]) => transport === row.transport && control === row.control);

function drawDepth() {
  const rows = study.summary.filter((row) => row.upsample === upsample() && row.heldout_iou !== null);
  const curves = study.series
    .filter(([transport, control]) => control === "none" || ["", byId("transport").value].includes(transport))
    .map(([transport, control, name, colour, dashes]) => {
      const points = rows
        .filter((row) => row.transport === transport && row.control === control)
        .flatMap((row) => {
          const point = { value: row.heldout_iou, low: row.heldout_low, high: row.heldout_high };
          if (row.site) return { ...point, x: study.sites.indexOf(row.site), label: ` at ${label(row.site)}` };
          return [-0.4, study.sites.length - 0.6].map((x) => ({ ...point, x, label: "" }));
        });
      return { name, colour, dashes, points };
    });
  const draw = () =>
    drawCurves(byId("depth"), study.labels, curves.filter((curve) => !state.hidden.has(curve.name)),
      `mean held-out IoU over ${study.common.length} concepts`);
  const entry = ({ name, colour, dashes }) => {
    const box = html("input", state.hidden.has(name) ? { type: "checkbox" } : { type: "checkbox", checked: "" });
    box.onchange = () => draw(state.hidden[box.checked ? "delete" : "add"](name));
    return html("label", {}, box, swatch(colour, dashes), name);
  };
  byId("legend").replaceChildren(...curves.map(entry));
  draw();
}

const within = (row, field) => range(row[field], row[`${field}_low`], row[`${field}_high`]);

function drawCausal() {
  const { sites, answer } = study.causal;
  const [rows, series] = [records(study.causal.table), Object.entries(study.causal.series)];
  for (const edit of ["patches", "direction"]) {
    const curves = series.map(([field, [name, colour]]) => {
      const points = rows
        .filter((row) => row.edit === edit && row[field] !== null)
        .map((row) => ({
          value: row[field], low: row[`${field}_low`], high: row[`${field}_high`],
          x: sites.indexOf(row.site), label: ` at ${label(row.site)}`,
        }));
      return { name, colour, dashes: [], points };
    });
    drawCurves(byId(`causal-${edit}`), sites.map(label), curves, `mean change in log P(${answer})`);
  }
  byId("causal-legend").append(...series.map(([, [name, colour]]) => html("span", {}, swatch(colour, []), name)));
  drawTable(byId("causal"), [
    ["Removed", (row) => row.edit],
    ["Site", (row) => label(row.site)],
    ["The detector's", (row) => number(row.effect)],
    ["Random", (row) => number(row.control)],
    ["Difference (95%)", (row) => within(row, "difference")],
    ["Questions tested", (row) => `${row.tested} of ${row.questions}`],
    ["Silent", (row) => row.silent],
    ["Crowded", (row) => row.crowded],
  ], rows);
}

function drawSummaries() {
  drawTable(byId("overall"), [
    ["Readout", (row) => seriesOf(row)[2]],
    ["Choice of site", (row) => row.choice],
    ["Site", (row) => label(row.site)],
    ["Mean held-out IoU (95%)", (row) => range(row.heldout_iou, row.heldout_low, row.heldout_high)],
    ["Detectors that count", (row) => `${row.counting} of ${row.all_concepts}`],
  ], study.overall.filter((row) => isShown(row) || (!row.transport && row.upsample === upsample())));
  drawTable(byId("comparisons"), [
    ["Site", (row) => label(row.site)],
    ["Transport", (row) => row.transport],
    ["Against", (row) => row.against],
    ["Difference in mean IoU (95%)", (row) => range(row.difference, row.low, row.high)],
    ["Concepts won, lost", (row) => `${row.wins}, ${row.losses}`],
  ], study.comparisons.filter((row) => isShown(row) || isShown({ ...row, transport: row.against })));
}

function drawHeatMap() {
  const rows = new Map(study.concepts.map((concept) => [concept, []]));
  for (const row of detectors.filter(isShown)) rows.get(row.concept).push(row);
  const best = new Map(study.best_sites.filter(isShown).map((row) => [row.concept, row]));
  const score = (concept) => best.get(concept).heldout_iou ?? -1;
  const top = detectors.reduce((most, row) => Math.max(most, row.heldout_iou ?? 0), 0.01);
  const cell = (row) => {
    const title = `${row.concept} at ${label(row.site)}: “${row.token}”, ${range(row.heldout_iou, row.heldout_low, row.heldout_high)}`;
    if (row.heldout_iou === null) return html("td", { "data-id": row.id, title, class: "unmeasured" });
    const share = row.heldout_iou / top;
    const style = `background: rgb(8 69 148 / ${share}); color: ${share > 0.55 ? "#fff" : "inherit"}`;
    const kind = best.get(row.concept).site === row.site ? "best" : "";
    return html("td", { "data-id": row.id, title, style, class: kind }, number(row.heldout_iou, 2).replace(/^0/, ""));
  };
  const concepts = [...study.concepts].sort((a, b) => score(b) - score(a));
  byId("scale-top").textContent = number(top, 2);
  byId("heat").replaceChildren(
    html("thead", {}, html("tr", {}, html("th"), ...rows.get(concepts[0]).map((row) => html("th", { title: row.site }, label(row.site))))),
    html("tbody", {}, ...concepts.map((concept) => html("tr", {}, html("th", {}, concept), ...rows.get(concept).map(cell)))),
  );
}

const numeric = (heading, field, digits) => [heading, (row) => number(row[field], digits), field];
const COLUMNS = [
  ["Concept", (row) => row.concept, "concept"],
  ["Site", (row) => label(row.site), "depth"],
  ["Word", (row) => word(row.token), "token"],
  numeric("Fit IoU", "fit_iou"),
  ["Held-out IoU", (row) => (row.heldout_iou === null ? "not measured" : number(row.heldout_iou)), "heldout_iou"],
  numeric("Precision", "precision", 2),
  numeric("Recall", "recall", 2),
  numeric("Own name", "own_name_iou"),
  numeric("Firing everywhere", "everywhere_iou"),
  numeric("Held-out photos", "heldout_photos", 0),
];

// A detector's own effect may rest on one photo, so the count stands beside it.
const causalColumn = (heading, field, photos) =>
  [heading, (row) => (row[field] == null ? "" : `${number(row[field])} (${photos(row)})`), field];
const CAUSAL_COLUMNS = [
  causalColumn("Causal: patches (photos)", "causal_patches", (row) => row.causal_photos - row.causal_silent - row.causal_crowded),
  causalColumn("Causal: direction (photos)", "causal_direction", (row) => row.causal_photos),
];

const forItems = (columns) =>
  columns.map(([heading, show, field]) => [field === "token" && showsUnits() ? "Unit" : heading, show, field]);

function drawDetectors() {
  const columns = forItems(study.causal ? [...COLUMNS, ...CAUSAL_COLUMNS] : COLUMNS);
  const [query, site, status] = [byId("search").value.trim().toLowerCase(), byId("site").value, byId("status").value];
  const rows = detectors.filter((row) =>
    isShown(row) && (!site || row.site === site) && (!status || row.status === status) &&
    [row.concept, row.token].some((text) => text.toLowerCase().includes(query)));
  const collator = new Intl.Collator();
  rows.sort(({ [state.sort]: a }, { [state.sort]: b }) => {
    if (a === null || b === null) return (a === null) - (b === null); // unmeasured rows come last either way
    return (typeof a === "string" ? collator.compare(a.trim(), b.trim()) : a - b) * (state.descending ? -1 : 1);
  });
  const first = state.page * PAGE;
  const sorter = ([heading, show, field]) => {
    const button = html("button", {}, heading);
    button.onclick = () => {
      state.descending = state.sort === field ? !state.descending : !["concept", "depth", "token"].includes(field);
      Object.assign(state, { sort: field, page: 0 });
      drawDetectors();
    };
    return [button, show];
  };
  drawTable(byId("detectors"), columns.map(sorter), rows.slice(first, first + PAGE));
  byId("detectors").rows[0].cells[columns.findIndex(([, , field]) => field === state.sort)]
    .setAttribute("aria-sort", state.descending ? "descending" : "ascending");
  byId("count").textContent = rows.length ? `${first + 1} to ${Math.min(first + PAGE, rows.length)} of ${rows.length}` : "No detector matches.";
  byId("previous").disabled = !first;
  byId("next").disabled = first + PAGE >= rows.length;
  markChosen();
}

function drawFailed() {
  const rows = detectors.filter((row) => isShown(row) && row.status === "failed to hold");
  rows.sort((a, b) => b.fit_iou - b.heldout_iou - (a.fit_iou - a.heldout_iou));
  byId("failed-note").textContent =
    `${rows.length} detector(s) reached ${study.bar} on the fitting photos and fell short on the held-out ones.` +
    (rows.length > PAGE ? ` These ${PAGE} fell furthest; the status filter above lists them all.` : "");
  drawTable(byId("failed"), forItems([...COLUMNS.slice(0, 5), numeric("Fit photos", "fit_photos", 0), COLUMNS.at(-1)]), rows.slice(0, PAGE));
}

function drawDetail() {
  const row = state.chosen;
  const fact = (name, ...value) => [html("dt", {}, name), html("dd", {}, ...value)];
  const controls = ["everywhere", "shuffled", "random vocabulary", "supervised"]
    .map((name) => [name, row[`${name.replace(" ", "_")}_iou`]])
    .filter(([, value]) => value !== null);
  const scoring = { logits: "logit", log_probs: "log-probability", activations: "activation" }[study.scoring[row.transport]];
  const examples = study.examples[row.id];
  const kinds = [[], ["Only"], ["Best", "Worst"], ["Best", "Typical", "Worst"]][examples.length];
  const figure = ([index, iou, bits], place) => {
    const [photo, canvas] = [gallery.photos[index], html("canvas", { role: "img", "aria-label": `${kinds[place]} photo` })];
    drawPhoto(canvas, photo, gallery.boxes[photo.boxes], study.concepts.indexOf(row.concept), bits, row.upsample);
    return html("figure", {}, html("figcaption", {}, `${kinds[place]}: IoU ${number(iou, 2)} on ${photo.id}`), canvas);
  };
  const causal = !row.causal_photos ? [] : [
    ...fact("Causal test", `${row.causal_photos} photo(s): silent on ${row.causal_silent}, crowded on ${row.causal_crowded}`),
    ...fact("Patches less random", within(row, "causal_patches")),
    ...fact("Direction less random", within(row, "causal_direction")),
  ];
  const key = html("p", { class: "facts" }, html("span", { class: "key fired" }), " fired  ", html("span", { class: "key labelled" }), " labelled");
  byId("detail").replaceChildren(
    html("h3", {}, row.concept, ...(row.token_id < 0 ? [] : [" as ", word(row.token)])),
    html("p", { class: "facts" }, `${row.transport} at ${row.site}: ${row.status}`),
    row.token_id < 0 ? html("p", {}, "No fitting photo has this concept, so it has no detector.") : html("dl", {},
      ...fact("Held-out IoU", range(row.heldout_iou, row.heldout_low, row.heldout_high), `, ${row.heldout_photos} photo(s)`),
      ...fact("Fit IoU", `${number(row.fit_iou)}, ${row.fit_photos} photo(s)`),
      ...fact("Fires", row.threshold === null ? "everywhere" : `at ${scoring} ≥ ${number(row.threshold, 2)}`),
      ...fact("Runners-up", ...JSON.parse(row.runners_up).map(word)),
      ...(showsUnits() ? [] : fact("Own name", word(row.own_name_token), ` ${number(row.own_name_iou)}`)),
      ...fact("Controls", controls.map(([name, value]) => `${name} ${number(value)}`).join(", ") || "–"),
      ...causal),
    ...(examples.length ? [key, ...examples.map(figure)] : []),
  );
  markChosen();
}

function markChosen() {
  for (const node of document.querySelectorAll(".chosen")) node.classList.remove("chosen");
  for (const node of document.querySelectorAll(`[data-id="${state.chosen?.id}"]`)) node.classList.add("chosen");
}

function drawAll() {
  const [rows, was] = [detectors.filter(isShown), state.chosen];
  const common = rows.filter((row) => study.common.includes(row.concept));
  state.page = 0;
  state.chosen = rows.find((row) => row.concept === was?.concept && row.site === was?.site) ??
    common.reduce((best, row) => (row.heldout_iou > best.heldout_iou ? row : best), common[0] ?? rows[0]);
  for (const draw of [drawDepth, drawSummaries, drawHeatMap, drawDetectors, drawFailed, drawDetail]) draw();
}

async function start() {
  study = await inflate(byId("data").textContent).json();
  gallery = JSON.parse(byId("gallery").textContent);
  for (const name of ["summary", "best_sites", "overall", "comparisons"]) study[name] = records(study[name]);
  detectors = records(study.detectors).map((row) => ({ ...row, depth: study.sites.indexOf(row.site) }));

  const factors = [...new Set(study.summary.map((row) => row.upsample))];
  const offer = (id, values, name, onchange) => {
    byId(id).append(...values.map((value) => html("option", { value }, name(value))));
    byId(id).onchange = onchange;
  };
  const turnTo = (page) => drawDetectors((state.page = page));
  offer("transport", study.transports, String, drawAll);
  offer("resolution", factors, (factor) => (factor > 1 ? `upsampled ${factor} times` : "on the patch grid"), drawAll);
  offer("site", ["", ...study.sites], (site) => label(site) || "all", () => turnTo(0));
  offer("status", ["", "counts", "failed to hold", "below the bar", "not measured"], (status) => status || "all", () => turnTo(0));
  byId("resolution-label").hidden = factors.length < 2;
  byId("search").oninput = () => turnTo(0);
  byId("previous").onclick = () => turnTo(state.page - 1);
  byId("next").onclick = () => turnTo(state.page + 1);
  document.onclick = document.onkeydown = (event) => {
    const node = event.target.closest?.("[data-id]");
    if (node && (event.type === "click" || event.key === "Enter")) drawDetail((state.chosen = detectors[node.dataset.id]));
  };
  drawAll();
  if (study.causal) drawCausal();
  document.body.dataset.ready = "";
}

start();
