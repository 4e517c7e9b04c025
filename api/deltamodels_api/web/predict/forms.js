// Forms of the predict page: the query, the prediction settings, the excluded sources and the retain dialog.
import {
  createActionBar, createButton, createElement, createField, createFieldGrid, createHint, createSelect, encodePath,
  formatRange, formatValue, getColumnsByRole, getColumnValue, getTargetColumn, parseNumberOrText, postJson, setChildren,
  showDialog,
} from "../shell/index.js";

const MAX_SELECT_OPTIONS = 60;
const MAX_NARROW_TEXT_LENGTH = 16;
const COVERAGE_OPTIONS = ["0.5", "0.8", "0.9", "0.95", "0.99"];
const DEFAULT_COVERAGE = "0.9";

/** Creates one field for each of `columns`, filled from `initialValues`. */
export function createQueryForm(columns, initialValues) {
  const inputs = columns.map((column, columnIndex) =>
    createColumnInput(column, getColumnValue(initialValues, column.name), `suggestions-${columnIndex}`),
  );
  const fields = inputs.map(({ column, control, datalist }) => [
    createField(formatLabel(column), control, formatRangeHint(column), needsFullWidth(column) ? "full-width" : ""),
    datalist,
  ]);
  return {
    element: createFieldGrid(fields),
    getValues: () =>
      Object.fromEntries(inputs.map(({ column, control }) => [column.name, parseInputValue(column, control.value)])),
    markInvalidFields(rowErrors) {
      for (const { column, control } of inputs) {
        control.ariaInvalid = rowErrors.some((rowError) => rowError.column === column.name) ? "true" : null;
      }
    },
  };
}

function createColumnInput(column, value, datalistId) {
  const text = formatInputValue(column, value ?? "");
  const categories = column.kind === "boolean" ? ["yes", "no"] : (column.categories ?? []);
  const hasCategories = categories.length > 0;
  if (hasCategories && categories.length <= MAX_SELECT_OPTIONS) {
    const options = [...new Set([...categories, text])].filter(Boolean);
    options.sort((left, right) => left.localeCompare(right, "en", { numeric: true }));
    return { column, control: createSelect([...options, ["", "(unknown)"]], text) };
  }
  // Use a text input, because type="number" silently parses "1,5" as 15.
  const control = createElement("input", {
    value: text,
    placeholder: "unknown",
    autocomplete: "off",
    inputmode: column.kind === "number" && column.min >= 0 && "decimal",
    list: hasCategories && datalistId,
  });
  const suggestions = categories.map((category) => createElement("option", { value: category }));
  return { column, control, datalist: hasCategories && createElement("datalist", { id: datalistId }, suggestions) };
}

/** Formats `value` with the column's `decimal` separator, which the server uses to parse it. */
function formatInputValue({ kind, decimal }, value) {
  if (kind === "boolean" && typeof value === "boolean") return formatValue(value);
  return typeof value === "number" && decimal === "," ? String(value).replace(".", ",") : String(value);
}

const parseInputValue = ({ kind, decimal }, text) =>
  kind === "number" ? parseNumberOrText(text, decimal) : text.trim() || null;

const formatLabel = ({ name, unit }) => (unit ? `${name} (${unit})` : name);

function needsFullWidth(column) {
  const displayedTexts = [formatLabel(column), ...(column.categories ?? [])];
  return column.kind === "date" || displayedTexts.some((text) => text.length > MAX_NARROW_TEXT_LENGTH);
}

function formatRangeHint(column) {
  const { kind, decimal, min, max } = column;
  if (min == null || kind === "boolean") return null;
  return decimal === "," ? `${formatInputValue(column, min)} to ${formatInputValue(column, max)}` : formatRange(column);
}

/** Creates the method, nte (at most `maxNte`) and coverage fields for `model`, filled from the route's `parameters`. */
export function createSettingsForm(model, parameters, maxNte) {
  const initialMethod = parameters.get("method") ?? model.default_method;
  const methodNames = [...new Set([...Object.keys(model.methods), initialMethod])];
  const methodSelect = createSelect(methodNames, initialMethod, { oninput: updateNteInput });
  const nteInput = createElement("input", { type: "number", min: 1, max: maxNte, value: parameters.get("nte") });
  const initialCoverage = parameters.get("coverage") ?? DEFAULT_COVERAGE;
  const coverages = [...new Set([...COVERAGE_OPTIONS, initialCoverage])];
  const coverageOptions = coverages.map((coverage) => [coverage, `${formatValue(100 * coverage)}%`]);
  const coverageSelect = createSelect(coverageOptions, initialCoverage);

  const getDefaultNte = () => model.methods[methodSelect.value]?.nte;
  const usesSources = () => getDefaultNte() !== 0;

  function updateNteInput() {
    nteInput.disabled = !usesSources();
    nteInput.placeholder = usesSources() ? (getDefaultNte() ?? "") : "none";
  }

  updateNteInput();
  return {
    element: createFieldGrid(
      createField("Method", methodSelect, null, "full-width"),
      createField("Sources (nte)", nteInput),
      createField("Interval", coverageSelect),
    ),
    usesSources,
    getOptions: () => ({
      method: methodSelect.value,
      nte: nteInput.value && usesSources() ? Number(nteInput.value) : undefined,
      coverage: Number(coverageSelect.value),
    }),
  };
}

/** Creates a removable chip for each excluded source id, starting with `initialIds`. Calls `onChange` after edits. */
export function createExclusionList(initialIds, onChange) {
  const excludedIds = new Set(initialIds);
  const element = createActionBar();

  function createChip(id) {
    const label = [id, createElement("span", null, "↺")];
    return createButton(label, () => setExclusion(id, false), "chip", { "aria-label": `Restore ${id}` });
  }

  function renderChips() {
    const chips = [...excludedIds].map(createChip);
    setChildren(element, chips.length > 0 && createElement("span", { class: "hint" }, "Excluded"), chips);
    element.hidden = !chips.length;
  }

  function setExclusion(id, isExcluded) {
    if (isExcluded) excludedIds.add(id);
    else excludedIds.delete(id);
    renderChips();
    onChange();
  }

  renderChips();
  return { element, getIds: () => [...excludedIds], addId: (id) => setExclusion(id, true) };
}

/** Prompts for the target value of `query` and retains it in `model`. Resolves to the response, or null on cancel. */
export async function showRetainDialog(model, query) {
  const valueInput = createElement("input", { required: true, autocomplete: "off", autofocus: true });
  const confirmInput = createElement("input", { type: "checkbox" });
  const confirmText = "Confirm the value and retain the case";
  const confirmLabel = createElement("label", { class: "checkbox-label", hidden: true }, confirmInput, confirmText);
  const idInput = createElement("input", { autocomplete: "off" });
  const hasIdColumns = getColumnsByRole(model, "id").length > 0;
  const nonFeatureForm = createQueryForm(getColumnsByRole(model, "id", "shown"), {});
  let response = null;

  async function submitCase() {
    const value = parseNumberOrText(valueInput.value, getTargetColumn(model).decimal);
    const features = { ...query, ...nonFeatureForm.getValues() };
    const body = { cases: [{ id: idInput.value.trim() || undefined, features, value }], confirm: confirmInput.checked };
    try {
      response = await postJson(encodePath`v1/models/${model.name}/cases`, body);
    } catch (error) {
      confirmLabel.hidden = !error.problem?.errors?.some(({ code }) => code === "target_outlier");
      throw error;
    }
  }

  // A confirmation applies only to the rejected value, so reset it when the value changes.
  valueInput.addEventListener("input", () => {
    confirmInput.checked = false;
    confirmLabel.hidden = true;
  });
  const content = [
    createHint("The query becomes a case, and can be a source from the next prediction on. Nothing is retrained."),
    createField(`True ${model.target}`, valueInput),
    !hasIdColumns && createField("Id", idInput, "Optional: your own name for the case."),
    nonFeatureForm.element,
    confirmLabel,
  ];
  await showDialog({ title: "Retain this query", content, submitLabel: "Retain", onSubmit: submitCase });
  return response;
}
