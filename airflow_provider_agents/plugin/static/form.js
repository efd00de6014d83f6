// Reads an edit from its form. It is put together as JSON text, since a JavaScript number would lose digits.
const NUMBER = /^-?(0|[1-9]\d*)(\.\d+)?([eE][+-]?\d+)?$/;

const fieldsIn = (group) => [...group.querySelectorAll(":scope > .field, :scope > .item > .field")];

function objectOf(pairs) {
  return `{${pairs.filter(([, json]) => json).map((pair) => pair.join(":"))}}`;
}

// Returns "" for an optional field that is left out.
function jsonOf(field) {
  const { widget, value, nullable } = field.dataset;
  if (widget === "object") return objectOf(fieldsIn(field).map((child) => [child.dataset.key, jsonOf(child)]));
  if (widget === "list") return `[${fieldsIn(field).map(jsonOf).filter(Boolean)}]`;
  const control = field.querySelector("select, input, textarea");
  if (widget === "choice") return control.value;
  if (control.value === control.defaultValue.replace(/\r\n?/g, "\n")) return value;
  const text = control.value.trim();
  if (!text && (nullable !== undefined || widget !== "text")) return "null";
  if (widget === "text") return JSON.stringify(control.value);
  if (widget === "number") return NUMBER.test(text) ? text : JSON.stringify(text);
  try {
    JSON.parse(text);
  } catch {
    control.focus();
    throw new Error(`${control.ariaLabel} must be JSON.`);
  }
  return text;
}

// Returns "" if nothing was changed. Of a record, the edit has only the fields that were.
function editIn(container) {
  const form = container.querySelector(".editor > .field");
  const changed = (field) => (jsonOf(field) === field.dataset.original ? "" : jsonOf(field));
  if (!form) return "";
  if (form.dataset.original) return changed(form);
  const edit = objectOf(fieldsIn(form).map((field) => [field.dataset.key, changed(field)]));
  return edit === "{}" ? "" : edit;
}

addEventListener("click", ({ target }) => {
  if (target.matches?.("[data-remove]")) target.closest(".item").remove();
  if (target.matches?.("[data-add]")) {
    const template = target.previousElementSibling;
    template.before(template.content.cloneNode(true));
  }
});
