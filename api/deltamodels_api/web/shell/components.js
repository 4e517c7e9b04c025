// UI components shared by all pages: layout, text, buttons, tables, forms and dialogs.
import { createElement, setChildren } from "./dom.js";
import { formatValue } from "./format.js";

let lastFieldId = 0;

/** Creates a page's root element with `children` stacked vertically. */
export const createPageLayout = (...children) => createElement("div", { class: "page stack" }, children);

/** Creates a two-column layout from the `mainColumn` and `sidebar` elements. */
export const createSidebarLayout = (mainColumn, sidebar) =>
  createElement("div", { class: "sidebar-layout" }, mainColumn, sidebar);

/** Creates a container that stacks `children` vertically. */
export const createStack = (...children) => createElement("div", { class: "stack" }, children);

/** Creates a stack of `children` that is an ARIA live region, so screen readers announce its changes. */
export const createStatusRegion = (...children) => createElement("div", { class: "stack", role: "status" }, children);

/** Creates a horizontal row of `buttons`. */
export const createActionBar = (...buttons) => createElement("div", { class: "actions" }, buttons);

/** Creates a row with `content` on the left and `actions` on the right. */
export const createToolbar = (content, ...actions) =>
  createElement("div", { class: "toolbar" }, content, createActionBar(actions));

/** Creates a page header with `title`, `subtitle` and `actions`. */
export const createPageHeader = (title, subtitle, ...actions) =>
  createToolbar(createElement("div", null, createElement("h1", null, title), createHint(subtitle)), actions);

/** Creates a card with an optional `title` above `children`. */
export const createCard = (title, ...children) =>
  createElement("section", { class: "card" }, title && createElement("h2", null, title), children);

/** Creates a collapsed <details> element that shows `summary` and expands to `children`. */
export const createDisclosure = (summary, ...children) =>
  createElement("details", null, createElement("summary", null, summary), children);

/** Creates a full-page placeholder with `title`, `text` and an `action` button or link. */
export function createEmptyState(title, text, action) {
  const children = [createElement("h1", null, title), createElement("p", null, text), action];
  return createElement("section", { class: "empty-state" }, children);
}

/** Creates a loading indicator that shows `text`. */
export const createLoadingIndicator = (text = "Loading…") =>
  createElement("p", { class: "loading", role: "status" }, text);

/** Creates a notice with `content`. `severity` is "warning", "error" or empty for information. */
export const createNotice = (content, severity = "") => createElement("p", { class: `notice ${severity}` }, content);

/** Creates one warning notice for each of `messages`. */
export const createWarnings = (messages) => messages.map((message) => createNotice(message, "warning"));

/** Creates a paragraph of secondary text from `children`. */
export const createHint = (...children) => createElement("p", { class: "hint" }, children);

/** Creates a badge that shows `text`, with an optional `className`. */
export const createBadge = (text, className = "") => createElement("span", { class: `badge ${className}` }, text);

/** Creates a span of `text` that only screen readers present. */
export const createScreenReaderText = (text) => createElement("span", { class: "visually-hidden" }, text);

/** Creates a single line of `text` that is truncated with an ellipsis, with an optional tooltip `title`. */
export const createTruncatedText = (text, title) => createElement("span", { class: "truncated", title }, text);

/** Creates a link to `href` with `label` and an optional `className`. */
export const createLink = (label, href, className) => createElement("a", { class: className, href }, label);

/** Creates a button with `label` and an `onClick` listener. `className` and `attributes` are optional. */
export const createButton = (label, onClick, className, attributes) =>
  createElement("button", { type: "button", class: className, onclick: onClick, ...attributes }, label);

/** Creates a button with `label`, `ariaLabel` and `className` that calls `onClick` if `isEnabled`. */
export function createPaginationButton({ label, ariaLabel, className, isEnabled, onClick }) {
  // Use aria-disabled instead of disabled, so that the button keeps the focus on the first and last page.
  const attributes = { "aria-label": ariaLabel, "aria-disabled": String(!isEnabled) };
  const handleClick = () => isEnabled && onClick();
  return createButton(label, handleClick, className, { ...attributes, "data-focus-key": ariaLabel ?? label });
}

/** Creates a table with `attributes` in a keyboard-scrollable container named `label`. `footerRows` is optional. */
export function createScrollableTable(label, attributes, { headerCells, bodyRows, footerRows }) {
  const table = createElement("table", attributes, [
    createElement("thead", null, createElement("tr", null, headerCells)),
    createElement("tbody", null, bodyRows),
    footerRows && createElement("tfoot", null, footerRows),
  ]);
  const containerAttributes = { role: "group", "aria-label": label, tabindex: 0, "data-focus-key": label };
  return createElement("div", { class: "scroll-container", ...containerAttributes }, table);
}

/** Creates a table named `label` from `headers` and `rows` of cells. `isNumericColumn(index)` right-aligns a column. */
export function createDataTable(label, headers, rows, isNumericColumn = (columnIndex) => columnIndex > 0) {
  const createCell = (content, columnIndex, scope) =>
    createElement(scope ? "th" : "td", { scope, class: isNumericColumn(columnIndex) && "numeric" }, content);
  const createBodyCell = (content, columnIndex) => createCell(content, columnIndex, columnIndex === 0 && "row");
  const headerCells = headers.map((header, columnIndex) => createCell(header, columnIndex, "col"));
  const bodyRows = rows.map((row) => createElement("tr", null, row.map(createBodyCell)));
  return createScrollableTable(label, { class: "data-table", "aria-label": label }, { headerCells, bodyRows });
}

/** Creates a description list from `entries`, an array of `[name, value]` pairs. */
export function createDescriptionList(entries) {
  const createItem = ([name, value]) =>
    createElement("div", null, createElement("dt", null, name), createElement("dd", null, formatValue(value)));
  return createElement("dl", { class: "description-list" }, entries.map(createItem));
}

/** Wraps `control` with its `label` and optional `helpText` and `className`. Assigns a unique id to `control`. */
export function createField(label, control, helpText, className = "") {
  control.id = `field-${++lastFieldId}`;
  const helpElement = helpText && createElement("small", { id: `${control.id}-help` }, helpText);
  if (helpElement) control.setAttribute("aria-describedby", helpElement.id);
  const labelElement = createElement("label", { for: control.id }, label);
  return createElement("div", { class: `field ${className}` }, labelElement, control, helpElement);
}

/** Creates a responsive grid of `fields`. */
export const createFieldGrid = (...fields) => createElement("div", { class: "field-grid" }, fields);

/** Creates a <select> with `attributes`, set to `selectedValue`. `options` holds values or `[value, label]` pairs. */
export function createSelect(options, selectedValue, attributes) {
  const pairs = options.map((option) => (Array.isArray(option) ? option : [option, option]));
  const createOption = ([value, label]) => createElement("option", { value, selected: value === selectedValue }, label);
  return createElement("select", attributes, pairs.map(createOption));
}

/** Replaces the `options` of `select`. Keeps the selected value if it is still present, else selects the first. */
export function setSelectOptions(select, options) {
  const selectedValue = select.value;
  select.replaceChildren(...createSelect(options).children);
  select.selectedIndex = Math.max(0, [...select.options].findIndex(({ value }) => value === selectedValue));
}

/** Creates a fieldset with `legend` and one checkbox for each of `values`, checked if it is in `selection`. */
export function createCheckboxGroup(legend, values, selection) {
  const checkboxes = values.map((value) => createElement("input", { type: "checkbox", value }));
  for (const checkbox of checkboxes) checkbox.defaultChecked = selection.includes(checkbox.value);
  const labels = checkboxes.map((checkbox) => createElement("label", null, checkbox, checkbox.value));
  return {
    element: createElement("fieldset", { class: "checkbox-group" }, createElement("legend", null, legend), labels),
    getCheckedValues: () => checkboxes.filter(({ checked }) => checked).map(({ value }) => value),
  };
}

/** Creates an ARIA alert region for errors. Showing one also empties the optional `resultContainer`. */
export function createErrorAlert(resultContainer) {
  const element = createElement("div", { role: "alert" });
  const clearError = () => setChildren(element);
  function showError(error) {
    setChildren(element, createNotice(error.message, "error"));
    resultContainer?.replaceChildren();
  }
  /** Returns a listener that ignores events while the async `handler` is pending, and shows what it throws. */
  function wrapHandler(handler) {
    let isPending = false;
    return async (event) => {
      if (isPending) return;
      const control = event?.submitter ?? event?.currentTarget;
      isPending = true;
      control?.setAttribute("aria-busy", "true");
      clearError();
      try {
        await handler(event);
      } catch (error) {
        showError(error);
      }
      isPending = false;
      control?.removeAttribute("aria-busy");
    };
  }
  return { element, showError, clearError, wrapHandler };
}

/** Creates a form with `content` and `buttons`. Errors thrown by `onSubmit` are shown in `errorAlert`. */
export function createForm(content, buttons, onSubmit, errorAlert = createErrorAlert()) {
  const form = createElement("form", { class: "stack" }, content, errorAlert.element, createActionBar(buttons));
  form.addEventListener("submit", (event) => event.preventDefault());
  form.addEventListener("submit", errorAlert.wrapHandler(onSubmit));
  return form;
}

/**
 * Shows a modal dialog with `title`, `content`, a `cancelLabel` button and an optional `submitLabel` button, styled as
 * dangerous if `isDestructive`. Resolves on close to whether `onSubmit` succeeded. If it throws, the dialog stays open.
 */
export function showDialog({ title, content, submitLabel, onSubmit, isDestructive = false, cancelLabel = "Cancel" }) {
  // Focus the cancel button in a destructive dialog, so that pressing Enter does not confirm it.
  const cancelButton = createButton(cancelLabel, () => dialog.close(), null, { autofocus: isDestructive });
  const submitButton = createElement("button", { class: isDestructive ? "danger" : "primary" }, submitLabel);
  const form = createForm(content, [submitLabel && submitButton, cancelButton], async () => {
    await onSubmit?.();
    dialog.close("submitted");
  });
  const dialog = createElement("dialog", { "aria-label": title }, createElement("h2", null, title), form);
  document.body.append(dialog);
  dialog.showModal();
  return new Promise((resolve) => {
    dialog.addEventListener("close", () => {
      dialog.remove();
      resolve(dialog.returnValue === "submitted");
    });
  });
}
