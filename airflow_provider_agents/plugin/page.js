// Airflow keeps the chosen theme in local storage, and other frames are told when it changes.
const followTheme = () => (document.documentElement.dataset.theme = localStorage.getItem("theme") ?? "");
followTheme();
addEventListener("storage", followTheme);

// What the server last sent for each section, so that one which has not changed keeps its scroll and selection.
const sent = new Map();

function show(page) {
  for (const fresh of page.querySelectorAll("section")) {
    if (sent.get(fresh.id) === fresh.innerHTML) continue;
    sent.set(fresh.id, fresh.innerHTML);
    const old = document.getElementById(fresh.id);
    for (const step of old.querySelectorAll("details[open]")) page.getElementById(step.id)?.setAttribute("open", "");
    const [asked, asking] = [old, fresh].map((section) => section.querySelector(".question"));
    if (asked && asked.dataset.code === asking?.dataset.code) {
      // The same question: leave alone the comment that is being typed.
      asked.querySelector("fieldset").replaceWith(asking.querySelector("fieldset"));
      asked.querySelector(".problem")?.remove();
      asked.querySelector("h2").after(asking.querySelector(".problem") ?? "");
    } else {
      old.replaceWith(fresh);
    }
  }
}

async function refresh() {
  let live = true;
  try {
    if (!document.hidden) {
      const response = await fetch(location.href);
      if (response.ok) {
        const page = new DOMParser().parseFromString(await response.text(), "text/html");
        live = page.body.hasAttribute("data-live");
        show(page);
      }
    }
  } finally {
    if (live) setTimeout(refresh, 2000);
  }
}

async function answer(button) {
  const question = button.closest(".question");
  const [buttons, status, comment] = ["fieldset", "output", "textarea"].map((tag) => question.querySelector(tag));
  if (button.hasAttribute("data-needs-comment") && !comment.value.trim()) {
    status.textContent = "Say what to change.";
    return comment.focus();
  }
  buttons.disabled = true;
  try {
    const response = await fetch(question.dataset.url, {
      method: "PATCH",
      headers: { "Content-Type": "application/json" },
      body: JSON.stringify({
        chosen_options: [button.value],
        params_input: { code: question.dataset.code, comment: comment.value },
      }),
    });
    if (!response.ok) throw new Error(JSON.stringify((await response.json()).detail));
    status.textContent = "Sent.";
  } catch (error) {
    status.textContent = `Airflow did not take the answer: ${error.message}`;
    buttons.disabled = false;
  }
}

addEventListener("click", ({ target }) => target.matches?.(".question button") && answer(target));
addEventListener("DOMContentLoaded", () => {
  for (const section of document.querySelectorAll("section")) sent.set(section.id, section.innerHTML);
  if (document.body.hasAttribute("data-live")) setTimeout(refresh, 2000);
});
