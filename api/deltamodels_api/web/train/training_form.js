// Training form: an editor for the kind and role of each column, and the options of the training job.
import {
  createBadge, createCard, createCheckboxGroup, createDataTable, createDisclosure, createElement, createField,
  createFieldGrid, createForm, createHint, createNotice, createSelect, createStack, createTruncatedText, encodePath,
  formatCount, formatFixed, formatRange, navigateToRoute, postJson, setChildren, setSelectOptions,
} from "../shell/index.js";

const NUMERIC_OPTIONS = [
  { name: "epochs", label: "Epochs", placeholder: "automatic" },
  { name: "ntr", label: "Sources in training (ntr)", placeholder: "automatic" },
  { name: "nte", label: "Sources per query (nte)", placeholder: "automatic" },
  { name: "effort", label: "Effort of twin", placeholder: "1" },
  { name: "seed", label: "Seed", placeholder: "0" },
];
const ROLE_LABELS = {
  feature: "learn", hidden: "learn, never show", shown: "show only", id: "identifies a case", ignored: "leave out",
};
const SPLIT_LABELS = { random: "random rows", time: "the latest by", group: "whole groups of", table: "the table" };

/** Formats a train/test `split` for display: "time:sold" becomes "the latest by sold". */
export const formatSplit = (split) => split.replace(/^(\w+):?/, (_, strategy) => `${SPLIT_LABELS[strategy]} `).trim();

/** Creates the form for `tablePicker` from `defaultModelName`, `formChoices` and the existing `models`. */
export function createTrainingForm({ defaultModelName, formChoices, models, tablePicker }) {
  let table;
  const columnEditor = createColumnEditor(formChoices, () => {
    tablePicker.setColumnOptions(columnEditor.getOptions());
    renderTable();
  });
  const tableSummary = createStack();
  const columnsContainer = createElement("div");
  const existingModelMessage = createElement("div");
  const targetSelect = createSelect([], null, { required: true, onchange: () => renderTable() });
  const splitSelect = createSelect([]);
  const nameInput = createElement("input", { required: true, value: defaultModelName, oninput: checkModelName });
  const methodGroup = createCheckboxGroup("Methods", formChoices.methods, formChoices.methods);
  const createInput = (placeholder) => createElement("input", { type: "number", step: "any", placeholder });
  const numericOptions = NUMERIC_OPTIONS.map((option) => ({ ...option, input: createInput(option.placeholder) }));

  function checkModelName() {
    const text = "This adds a version to that model, which keeps the options and roles that you leave unchanged here.";
    setChildren(existingModelMessage, models.some((model) => model.name === nameInput.value) && createNotice(text));
  }

  function renderTable(newTable = table) {
    table = newTable;
    const getColumnNames = (...kinds) =>
      table.columns.filter((column) => kinds.includes(columnEditor.getKind(column))).map(({ name }) => name);
    const columnSplits = [
      ...getColumnNames("date").map((name) => `time:${name}`),
      ...getColumnNames("category", "code", "text").map((name) => `group:${name}`),
    ];
    const splitOptions = columnSplits.map((split) => [split, formatSplit(split)]);
    setSelectOptions(targetSelect, [["", "Choose…"], ...getColumnNames("number")]);
    setSelectOptions(splitSelect, [["", formatSplit("random")], ...splitOptions]);
    const dimensions = `${formatCount(table.rows, "row")} and ${formatCount(table.columns.length, "column")}`;
    const hint = createHint(`${table.name} has ${dimensions}. Correct a kind or a role where it is wrong.`);
    setChildren(tableSummary, [hint, table.notes.map((note) => createNotice(note))]);
    setChildren(columnsContainer, columnEditor.createTable(table.columns, targetSelect.value));
  }

  async function submitTrainingJob() {
    const methods = methodGroup.getCheckedValues();
    if (!methods.length) throw new Error("Select at least one method.");
    const filledOptions = numericOptions.filter(({ input }) => input.value);
    const job = await postJson(encodePath`v1/models/${nameInput.value.trim()}/versions`, {
      table: table.name,
      target: targetSelect.value,
      methods,
      split: splitSelect.value || undefined,
      ...Object.fromEntries(filledOptions.map(({ name, input }) => [name, Number(input.value)])),
      // These options are also sent with the upload, but that request may still be pending.
      ...tablePicker.getParsingOptions(),
      ...columnEditor.getOptions(targetSelect.value),
    });
    navigateToRoute("training", job.id);
  }

  checkModelName();
  const numberFields = numericOptions.map(({ label, input }) => createField(label, input));
  const optionFields = createFieldGrid(methodGroup.element, numberFields, createField("Score on", splitSelect));
  const targetField = createField("Target", targetSelect, "The number to predict.");
  const requiredFields = createFieldGrid(targetField, createField("Model name", nameInput));
  const content = [requiredFields, existingModelMessage, createDisclosure("Options", optionFields)];
  const form = createForm(content, createElement("button", { class: "primary" }, "Train"), submitTrainingJob);
  return { elements: [createCard("Columns", tableSummary, columnsContainer), createCard("Model", form)], renderTable };
}

/** Tracks overrides of the inferred column kinds and roles. `formChoices.roles` maps API option names to roles. */
function createColumnEditor(formChoices, onChange) {
  const kindOverrides = new Map();
  const roleOverrides = new Map();

  function createOverrideSelect(column, propertyLabel, inferredValue, options, overrides) {
    function handleChange(event) {
      overrides.set(column.name, event.target.value);
      onChange();
    }
    const label = `${propertyLabel} of ${column.name}`;
    const attributes = { "aria-label": label, "data-focus-key": label, onchange: handleChange };
    return createSelect(options, overrides.get(column.name) ?? inferredValue, attributes);
  }

  function createTable(columns, targetName) {
    const headers = ["Column", "Kind", "Role", "Values", "Distinct", "Empty"];
    const rows = columns.map((column) => [
      [createTruncatedText(column.name, column.name), column.rule && createElement("small", null, column.rule)],
      createOverrideSelect(column, "Kind", column.kind, formChoices.kinds, kindOverrides),
      column.name === targetName
        ? createBadge("target")
        : createOverrideSelect(column, "Role", column.role, Object.entries(ROLE_LABELS), roleOverrides),
      createTruncatedText(column.examples?.join(", ") ?? (column.min == null ? "–" : formatRange(column))),
      formatFixed(column.distinct, 0),
      formatFixed(column.missing, 0),
    ]);
    return createDataTable("Columns", headers, rows, (columnIndex) => columnIndex >= headers.indexOf("Distinct"));
  }

  /** Returns the overrides as options of an upload or training request, without a role for `targetName`. */
  function getOptions(targetName) {
    const options = {};
    for (const [optionName, role] of Object.entries(formChoices.roles)) {
      const names = [...roleOverrides.keys()].filter((name) => roleOverrides.get(name) === role && name !== targetName);
      if (names.length) options[optionName] = names;
    }
    if (kindOverrides.size) options.column_kind = Object.fromEntries(kindOverrides);
    return options;
  }

  return { createTable, getOptions, getKind: (column) => kindOverrides.get(column.name) ?? column.kind };
}
