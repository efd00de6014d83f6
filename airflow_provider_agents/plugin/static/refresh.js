// Keeps the run page current, and says so when it cannot.
const EVERY_MS = 2000;
const here = new URL(location.href);
// What the server last sent for each section, so that one which has not changed keeps its scroll and selection.
const sent = new Map();

const parse = (html) => new DOMParser().parseFromString(html, "text/html");

// Returns a page or a part of one, or null if it has not changed. Throws a paragraph that says what went wrong.
async function get(url) {
  const problem = (text) => Object.assign(document.createElement("p"), { className: "problem", textContent: text });
  let response, page;
  try {
    response = await fetch(url, { signal: AbortSignal.timeout(60_000) });
    page = parse(await response.text());
  } catch {
    throw problem("The connection to Airflow is lost, so this may be out of date. Trying again…");
  }
  if (response.ok) return response.status === 204 ? null : page;
  throw page.getElementById("message") ?? problem(`Airflow answers with error ${response.status}. Trying again…`);
}

function note(page) {
  const { version, follows } = page.querySelector("main").dataset;
  here.searchParams.set("since", version);
  if (follows !== undefined) here.searchParams.set("page", 0);
}

function show(page) {
  const isAtTheEnd = scrollY > 0 && innerHeight + scrollY >= document.documentElement.scrollHeight - 40;
  for (const fresh of page.querySelectorAll("section")) {
    if (sent.get(fresh.id) === fresh.innerHTML) continue;
    sent.set(fresh.id, fresh.innerHTML);
    const old = document.getElementById(fresh.id);
    for (const step of old.querySelectorAll(".step[open]")) page.getElementById(step.id)?.setAttribute("open", "");
    const [asked, asking] = [old, fresh].map((section) => section.querySelector(".question"));
    if (asked && asked.dataset.code === asking?.dataset.code) {
      // The same question: leave alone what is being typed.
      asked.querySelector(".actions").replaceWith(asking.querySelector(".actions"));
    } else {
      old.replaceWith(fresh);
    }
  }
  if (isAtTheEnd && here.searchParams.get("page") === "0") scrollTo(0, document.documentElement.scrollHeight);
}

async function refresh() {
  const banner = document.getElementById("banner");
  try {
    const page = document.hidden ? null : await get(here);
    banner.replaceChildren();
    if (page) {
      note(page);
      show(page);
    }
    loadParts();
  } catch (problem) {
    if (banner.textContent !== problem.textContent) banner.replaceChildren(problem);
  }
  setTimeout(refresh, EVERY_MS);
}

addEventListener("DOMContentLoaded", () => {
  if (!document.getElementById("banner")) return;
  for (const section of document.querySelectorAll("section")) sent.set(section.id, section.innerHTML);
  note(document);
  loadParts();
  setTimeout(refresh, EVERY_MS);
});
addEventListener("change", ({ target }) => target.name === "failed" && target.form.submit());
