"use strict";
// Draws the plans in the page's JSON. Names only ever become text nodes.

const PAGE_ROWS = 50;
const MOST_CELLS = 16; // Along each side of a grid.

function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

const text = (tag, ...children) => element(tag, {}, ...children);
const fromTemplate = (id) => document.getElementById(id).content.firstChild.cloneNode(true);
const product = (numbers) => numbers.reduce((a, b) => a * b, 1);
const sum = (numbers) => numbers.reduce((a, b) => a + b, 0);
const counted = (number) => number.toLocaleString("en");

function inBytes(count) {
  const units = ["B", "KiB", "MiB", "GiB", "TiB", "PiB"];
  const power = Math.min(Math.floor(Math.log2(Math.max(count, 1)) / 10), units.length - 1);
  return `${(count / 1024 ** power).toFixed(power ? 1 : 0)} ${units[power]}`;
}

// A table that sorts and filters all of its rows, and shows them a page at a time.
// A column is a title and a kind: "long" or "short" text, or a function that writes a number.
function table(title, columns, rows, sortBy) {
  if (!rows.length) return [text("h2", title), text("p", "None.")];
  const classes = columns.map(([, kind]) => (typeof kind === "string" ? kind : "number"));
  const collator = new Intl.Collator("en", { numeric: true });
  const whole = fromTemplate("table");
  const [body] = whole.tBodies;
  const filter = element("input", { type: "search", placeholder: "Filter", ariaLabel: "Filter" });
  const more = element("button", { className: "more" });
  const heads = columns.map(([name], i) =>
    element("th", { className: classes[i], onclick: () => sort(i) }, text("button", name)));
  let limit = PAGE_ROWS;

  function cell(value, i) {
    const shown = classes[i] === "number" ? columns[i][1](value) : value;
    return element("td", { className: classes[i] }, shown);
  }

  function show() {
    const wanted = filter.value.toLowerCase();
    const kept = rows.filter((row) => !wanted || row.join(" ").toLowerCase().includes(wanted));
    body.replaceChildren(...kept.slice(0, limit).map((row) => text("tr", ...row.map(cell))));
    more.hidden = kept.length <= limit;
    more.textContent = `Show more of ${counted(kept.length)}`;
  }

  function sort(i) {
    const isNumber = classes[i] === "number";
    const down = heads[i].ariaSort ? heads[i].ariaSort === "ascending" : isNumber;
    const compare = isNumber ? (a, b) => a - b : collator.compare;
    rows.sort((a, b) => (down ? -1 : 1) * compare(a[i], b[i]));
    for (const head of heads) head.ariaSort = null;
    heads[i].ariaSort = down ? "descending" : "ascending";
    show();
  }

  filter.oninput = show;
  filter.hidden = rows.length <= 10;
  more.onclick = () => { limit *= 4; show(); };
  sort(sortBy);
  whole.tHead.rows[0].append(...heads);
  return [text("h2", title), filter, element("div", { className: "table" }, whole), more];
}

// The places in the mesh of the first few devices that hold one block.
function holders(mesh, axes, block, most) {
  const sizes = new Map(mesh.axes);
  const others = [...sizes.keys()].filter((axis) => !axes.includes(axis));
  const copies = product(others.map((axis) => sizes.get(axis)));
  const places = Array.from({ length: Math.min(copies, most) }, (_, copy) => {
    const at = new Map();
    let rest = block * copies + copy;
    for (const axis of [...axes, ...others].reverse()) {
      at.set(axis, rest % sizes.get(axis));
      rest = Math.floor(rest / sizes.get(axis));
    }
    return mesh.axes.reduce((place, [axis, size]) => place * size + at.get(axis), 0);
  });
  return { places, copies };
}

// A layout as its blocks: the first dimension runs down, and all the others across.
function grid({ text: label, dims, names }, mesh) {
  const sizes = new Map(mesh.axes);
  const count = (axes) => product(axes.map((axis) => sizes.get(axis)));
  const [down, across] = [count(dims[0] ?? []), count(dims.slice(1).flat())];
  const [rows, columns] = [Math.min(down, MOST_CELLS), Math.min(across, MOST_CELLS)];
  const cells = element("div", { className: "grid" });
  cells.style.gridTemplate = `repeat(${rows}, 1fr) / repeat(${columns}, 1fr)`;
  for (let i = 0; i < rows * columns; i++) {
    const block = Math.floor(i / columns) * across + (i % columns);
    const { places, copies } = holders(mesh, dims.flat(), block, 8);
    const rest = copies > places.length ? ` +${counted(copies - places.length)}` : "";
    const devices = places.map((place) => mesh.devices[place] ?? `device ${place}`);
    const numbers = devices.map((device) => device.match(/\d+$/)[0]).join(", ") + rest;
    const fits = rows <= 8 && columns <= 8;
    const cell = element("div", { title: devices.join(", ") + rest }, fits ? numbers : "");
    cell.style.background = `hsl(${(210 + places[0] * 137.5) % 360} 70% 76%)`;
    cells.append(cell);
  }
  const corner = rows * columns < down * across ? ` a corner of ${down} \u00d7 ${across} blocks` : "";
  const others = names.length > 2 ? ` and ${counted(names.length - 2)} more` : "";
  const caption = text("figcaption", names.slice(0, 2).join(", ") + others);
  return text("figure", text("b", label), corner, cells, caption);
}

// The kinds of memory are stacked. The highest outline is drawn first, and the others cover it.
function memory(points, kinds) {
  const peak = points.reduce((best, point) => (point[1] > best[1] ? point : best));
  const say = ([step, bytes, op]) => `${inBytes(bytes)} at op ${counted(step)}, ${op}`;
  const svg = fromTemplate("chart");
  svg.setAttribute("viewBox", `0 0 ${points.length} 100`);
  const areas = kinds.map((_, kind) => {
    const upTo = points.map((point) => sum(point[3].slice(0, kind + 1)));
    const steps = upTo.map((bytes, x) => `V${100 - (92 * bytes) / (peak[1] || 1)}H${x + 1}`);
    const area = svg.firstChild.cloneNode();
    area.setAttribute("d", `M0 100${steps.join("")}V100`);
    area.setAttribute("class", `kind${kind}`);
    return area;
  });
  svg.replaceChildren(...areas.reverse());
  const caption = text("p");
  const legend = element("p", { className: "legend" });
  function show(point, prefix) {
    caption.textContent = prefix + say(point);
    legend.replaceChildren(...kinds.map((name, kind) =>
      element("span", { className: `kind${kind}` }, `${name} ${inBytes(point[3][kind])}`)));
  }
  svg.onpointerleave = () => show(peak, "Peak: ");
  svg.onpointermove = (event) => {
    const { left, width } = svg.getBoundingClientRect();
    const point = points[Math.floor(((event.clientX - left) / width) * points.length)];
    if (point) show(point, "");
  };
  svg.onpointerleave();
  return [text("h2", "Memory over the step"), svg, legend, caption];
}

// A row for each stage, with a box for each task where and while it runs.
function timeline({ title, stages, stalls }) {
  function box([kind, index, start, length]) {
    const task = element("div", { className: kind, title: `${kind}, micro-batch ${index}` }, index);
    Object.assign(task.style, { left: `${100 * start}%`, width: `${100 * length}%` });
    return task;
  }
  const rows = stages.flatMap((stage) =>
    [text("p", stage.text), element("div", { className: "stage" }, ...stage.runs.map(box))]);
  const kinds = new Set(stages.flatMap((stage) => stage.runs.map(([kind]) => kind)));
  const legend = element("p", { className: "legend" },
    ...[...kinds].map((kind) => element("span", { className: kind }, kind)));
  return [text("h2", title), ...rows, legend, ...stalls.map((stall) => text("p", stall))];
}

function section(plan) {
  const totals = plan.totals.map(([label, value]) => text("div", text("b", value), label));
  const grids = plan.grids.map((each) => grid(each, plan.meshes[each.mesh]));
  const where = [["Source", "long"], ["Op", "long"]];
  return text("section",
    text("h1", plan.title),
    ...plan.meshes.map((mesh) => text("p", mesh.text)),
    element("div", { className: "totals" }, ...totals),
    ...plan.caveats.map((caveat) => text("p", caveat)),
    text("h2", "Which device holds which block"),
    element("div", { className: "grids" }, ...grids),
    ...(plan.microbatches ? timeline(plan.microbatches) : []),
    ...memory(plan.memory, plan.kinds),
    ...table("Recomputed", [...where, ["Type", "short"], ["FLOPs", counted]], plan.recomputed, 3),
    ...table("Collectives", [...where, ["Kind", "short"], ["Axes", "short"], ["Block", "short"],
      ["Runs", counted], ["Received", inBytes], ["Why", "long"]], plan.collectives, 6),
    ...table("Fallbacks", [...where, ["Type", "short"], ["Gathered", inBytes]], plan.fallbacks, 3),
    ...table("Inputs, variables and results", [["Name", "long"], ["Role", "short"],
      ["Type", "short"], ["Shape", "short"], ["Layout", "short"], ["Per device", inBytes]],
      plan.tensors, 5));
}

const plans = JSON.parse(document.getElementById("plans").textContent);
document.querySelector("main").append(...plans.map(section));
