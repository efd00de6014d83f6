// The list of files and each preview come from storage, so each is fetched once, when it is first to be seen.
const RETRY_MS = 10_000;

function loadParts() {
  for (const part of document.querySelectorAll("[data-load]")) {
    if (part.closest("details:not([open])")) continue;
    const url = part.dataset.load;
    delete part.dataset.load;
    get(url).then(
      (page) => {
        part.replaceChildren(...page.body.childNodes);
        loadParts();
      },
      (problem) => {
        part.replaceChildren(problem);
        setTimeout(() => (part.dataset.load = url), RETRY_MS);
      },
    );
  }
}

addEventListener("toggle", loadParts, true);
