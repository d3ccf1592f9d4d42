// This script lists the records of compare.html. A user's text enters the page only as text nodes.
"use strict";
const PAGE = 20;
const byId = (id) => document.getElementById(id);
const { baseline, texts, pairs } = JSON.parse(byId("data").textContent);
const lowered = texts.map((text) => text.toLowerCase());
let group = 0;
let limit = PAGE;

const currentPair = () => pairs[byId("run").selectedIndex];
const currentMetric = () => currentPair().metrics[byId("metric").selectedIndex];
const count = (number) => number.toLocaleString("en-US");

function element(tag, className, ...children) {
  const made = document.createElement(tag);
  made.className = className;
  made.append(...children);
  return made;
}

function marked(text) {
  const query = byId("search").value.trim().replace(/[.*+?^${}()|[\]\\]/g, "\\$&");
  const parts = query ? text.split(new RegExp(`(${query})`, "i")) : [text];
  return parts.map((part, at) => (at % 2 ? element("mark", "", part) : part));
}

function box(title, text, className = "") {
  if (text === null) return "";
  const shown = texts[text] ? marked(texts[text]) : [element("i", "quiet", "empty")];
  return element("div", `box ${className}`, element("b", "", title), element("pre", "", ...shown));
}

function card([row, before, after]) {
  const [pair, metric] = [currentPair(), currentMetric()];
  const [origin, prompt, expected, rejected, first, second] = pair.rows[row];
  const tints = (metric.of_answers && [["generated", "expected"], ["expected", "generated"]][group]) || [];
  const scores = element("span", "quiet", ` \u00a0${metric.title} ${before} \u2192 ${after}`);
  const answers = [box(rejected === null ? "Expected" : "Chosen", expected), box("Rejected", rejected)];
  answers.push(box(baseline, first, tints[0]), box(pair.name, second, tints[1]));
  const heading = element("h3", "", ...marked(texts[origin]), scores);
  return element("article", "", heading, box("Prompt", prompt), element("div", "beside", ...answers));
}

function show() {
  const [rows, groups] = [currentPair().rows, currentMetric().groups];
  const query = byId("search").value.trim().toLowerCase();
  const matches = lowered.map((text) => text.includes(query));
  const found = groups.map(({ records }) => records.filter(([row]) => rows[row].some((text) => matches[text])));
  byId("groups").querySelectorAll("button").forEach((button, at) => {
    button.textContent = `${groups[at].title} (${count(found[at].length)})`;
    button.setAttribute("aria-pressed", at === group);
  });
  const shown = found[group].slice(0, limit);
  byId("records").replaceChildren(...shown.map(card));
  byId("more").hidden = shown.length === found[group].length;
  const among = query ? ` that match, among ${count(groups[group].records.length)}` : "";
  const none = query ? "No record of this group matches." : "No record is in this group.";
  byId("status").textContent = shown.length ? `Showing ${count(shown.length)} of ${count(found[group].length)}${among}.` : none;
}

function showFirstPage() {
  limit = PAGE;
  show();
}

function chooseMetric() {
  const groups = currentMetric().groups;
  const buttons = groups.map((_, at) => {
    const button = element("button", "");
    button.addEventListener("click", () => {
      group = at;
      showFirstPage();
    });
    return button;
  });
  byId("groups").replaceChildren(...buttons);
  group = groups.findIndex(({ records }) => records.length);
  showFirstPage();
}

function chooseRun() {
  const chosen = byId("metric").value;
  const options = currentPair().metrics.map(({ title }) => new Option(title, title, false, title === chosen));
  byId("metric").replaceChildren(...options);
  chooseMetric();
}

byId("run").append(...pairs.map(({ name }) => new Option(name)));
byId("run").addEventListener("change", chooseRun);
byId("metric").addEventListener("change", chooseMetric);
byId("search").addEventListener("input", showFirstPage);
byId("more").addEventListener("click", () => {
  limit += 5 * PAGE;
  show();
});
chooseRun();
