// Only one page of takes is ever in the document, and text enters it through textContent alone.
const takes = JSON.parse(document.getElementById("take-data").textContent);
const byId = new Map(takes.map((take) => [take.id, take]));
const filters = [...document.querySelectorAll("#filters select")];
const PAGE = 10;
const MOST_NUMBERS = 16;
let page = 0;
let chosen;

function add(parent, tag, properties = {}, style = {}) {
  const element = Object.assign(document.createElement(tag), properties);
  Object.assign(element.style, style);
  parent.append(element);
  return element;
}

const percent = (share) => `${100 * share}%`;

function picture(card, take, source, kind, caption) {
  const frame = add(card, "div", { className: `picture ${kind}` });
  add(frame, "img", { src: source, alt: caption });
  add(card, "p", { className: "note", textContent: caption });
  const audio = card.querySelector("audio");
  if (audio) {
    const playhead = add(frame, "div", { className: "playhead" });
    audio.addEventListener("timeupdate", () => (playhead.style.left = percent(audio.currentTime / take.seconds)));
    frame.onclick = (event) => (audio.currentTime = (take.seconds * (event.clientX - frame.getBoundingClientRect().left)) / frame.clientWidth);
  }
  return frame;
}

function show(take, parent) {
  const card = add(parent, "div", { className: "take" });
  card.style.setProperty("--arm", take.colour);
  const made = take.condition === "none" ? "" : `, ${take.condition}`;
  add(card, "h3", { textContent: `${take.arm}${made}: ${take.count} heard of ${take.expected}, ${take.outcome}` });
  add(card, "p", { className: "note", textContent: take.id });
  if (take.gave_up) add(card, "p", { textContent: `${take.repair ? `Made by ${take.repair}` : "Given up"}, since ${take.gave_up}.` });
  if (take.audio) {
    add(card, "audio", { src: take.audio, controls: true, preload: "metadata" });
    const marked = take.copies.length ? ", with each counted copy marked" : "";
    const frame = picture(card, take, take.spectrogram, "spectrogram", `Spectrogram of ${take.seconds.toFixed(1)} s${marked}.`);
    const every = Math.ceil(take.copies.length / MOST_NUMBERS);
    take.copies.forEach(([start, end], index) => {
      const place = { left: percent(start / take.seconds), width: percent((end - start) / take.seconds) };
      const mark = add(frame, "div", { className: "copy" }, place);
      if ((take.copies.length - 1 - index) % every === 0) add(mark, "span", { textContent: index + 1 });
    });
  }
  if (take.attention) {
    const bracket = take.units ? " The bracket holds the counted words." : "";
    const frame = picture(card, take, take.attention, "attention", `Attention of ${take.head} to the text, which runs downward.${bracket}`);
    if (take.units) add(frame, "div", { className: "units" }, { top: percent(take.units[0]), height: percent(take.units[1] - take.units[0]) });
  }
  for (const [label, text] of [["Text", take.text], ["Transcript", take.transcript]]) {
    const line = add(card, "p");
    add(line, "strong", { textContent: `${label}: ` });
    line.append(text);
  }
}

function choose(take) {
  chosen = take;
  const place = document.getElementById("pair");
  place.replaceChildren();
  // A repaired take follows its plain one. Any other stands beside its twin, the repeated arm first.
  const pair = [take, byId.get(take?.before ?? take?.twin)].filter(Boolean);
  for (const each of take?.before || take?.arm.includes("control") ? pair.reverse() : pair) show(each, place);
}

function list(chooseFirst) {
  const matching = takes.filter((take) => filters.every(({ name, value }) => !value || String(take[name]) === value));
  const visible = matching.slice(page * PAGE, (page + 1) * PAGE);
  if (chooseFirst) choose(visible[0]);
  const body = document.querySelector("#list tbody");
  body.replaceChildren();
  for (const take of visible) {
    const row = add(body, "tr");
    if (take === chosen) row.setAttribute("aria-current", "true");
    add(add(row, "td"), "button", { textContent: take.id, onclick: () => (choose(take), list(false)) });
    for (const key of ["arm", "expected", "count", "outcome"]) add(row, "td", { textContent: take[key] });
  }
  document.getElementById("shown").textContent = visible.length
    ? `${page * PAGE + 1} to ${page * PAGE + visible.length} of ${matching.length} takes`
    : "No take matches.";
  document.getElementById("previous").disabled = page === 0;
  document.getElementById("next").disabled = (page + 1) * PAGE >= matching.length;
}

for (const filter of filters) {
  const values = [...new Set(takes.map((take) => take[filter.name]))];
  values.sort((a, b) => String(a).localeCompare(String(b), "en", { numeric: true }));
  filter.append(new Option("all", ""), ...values.map((value) => new Option(value, value)));
  filter.onchange = () => ((page = 0), list(true));
  filter.parentElement.hidden = filter.name === "condition" && values.length < 2;
}
for (const place of document.querySelectorAll(".examples")) {
  for (const id of JSON.parse(place.dataset.takes)) if (byId.has(id)) show(byId.get(id), place);
}
document.getElementById("previous").onclick = () => (page--, list(true));
document.getElementById("next").onclick = () => (page++, list(true));
list(true);
