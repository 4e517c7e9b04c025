// File upload components: the drop zone, the file parsing options and the table picker.
import { createRestartableTask, encodePath, fetchJson, sendRequest } from "./api.js";
import {
  createDisclosure, createErrorAlert, createField, createFieldGrid, createLoadingIndicator, createSelect,
} from "./components.js";
import { createElement, setChildren } from "./dom.js";
import { formatCount } from "./format.js";

/** The codes of the errors that a file parsing option can resolve. */
const PARSING_ERROR_CODES = new Set([
  "ambiguous_archive", "ambiguous_date_order", "ambiguous_decimal_mark", "header_not_found", "invalid_encoding",
  "mixed_date_order", "sheet_not_found", "too_many_malformed_rows", "unknown_encoding",
]);

const MAX_SLUG_LENGTH = 90;

/** Converts `fileName` to a valid table name: "Used cars (2026).csv.zip" becomes "Used-cars-2026". */
export function slugifyFileName(fileName) {
  const stem = fileName.replace(/(\.[a-z]{2,7})+$/i, "");
  const unaccentedStem = stem.normalize("NFKD").replace(/\p{M}/gu, "");
  const slug = unaccentedStem.replace(/[^\w.-]+/g, "-").replace(/^[._-]+|[._-]+$/g, "");
  return slug.slice(0, MAX_SLUG_LENGTH) || "table";
}

/** Creates a file input with `label` that also accepts a dropped file. Calls `onFileSelect(file)`. */
export function createDropZone(label, onFileSelect) {
  function handleFile(file) {
    dropZone.classList.remove("drag-over");
    if (file) onFileSelect(file);
    fileInput.value = ""; // Otherwise selecting the same file again fires no change event.
  }
  const fileInput = createElement("input", { type: "file", class: "visually-hidden" });
  fileInput.addEventListener("change", () => handleFile(fileInput.files[0]));
  const listeners = {
    ondragover: () => dropZone.classList.add("drag-over"),
    ondragleave: () => dropZone.classList.remove("drag-over"),
    ondrop: (event) => handleFile(event.dataTransfer.files[0]),
  };
  const dropZone = createElement("label", { class: "drop-zone", ...listeners }, [
    fileInput,
    createElement("strong", null, label),
    createElement("span", null, "CSV, Excel, Parquet or JSON, also zipped"),
  ]);
  return dropZone;
}

/** Creates the fields that override the parsing options that the server infers. Calls `onChange` after each edit. */
export function createParsingOptionsForm(onChange) {
  const placeholder = "as inferred";
  const createOptionSelect = (...options) => createSelect([["", placeholder], ...options]);
  const createInput = (type) => createElement("input", { type, min: type === "number" && 0, placeholder });
  const fields = [
    { name: "decimal", label: "Decimal mark", control: createOptionSelect([".", "point: 1.5"], [",", "comma: 1,5"]) },
    { name: "dates", label: "Dates", control: createOptionSelect("day-first", "month-first") },
    { name: "sheet", label: "Sheet", control: createInput("text") },
    { name: "header_row", label: "Header row", control: createInput("number") },
    { name: "separator", label: "Separator", control: createInput("text") },
    { name: "encoding", label: "Encoding", control: createInput("text") },
  ];
  const fieldGrid = createFieldGrid(fields.map(({ label, control }) => createField(label, control)));
  fieldGrid.addEventListener("change", onChange);
  return {
    element: createDisclosure("How the file is written", fieldGrid),
    getOptions: () =>
      Object.fromEntries(fields.map(({ name, control }) => [name, control.value]).filter(([, value]) => value)),
    resetOptions: () => fields.forEach(({ control }) => (control.value = "")),
  };
}

/** Creates controls to upload or select a table, until `pageSignal` aborts. Each load calls `onTableChange`. */
export async function createTablePicker(pageSignal, onTableChange) {
  let storedTables = await fetchTables();
  let file = null;
  let tableName = null;
  let columnOptions = {};
  let selectionController = null;
  let pendingUpload = null;
  const storedTablesContainer = createElement("div");
  const loadingContainer = createElement("div");
  const errorAlert = createErrorAlert(loadingContainer);
  const reloadTable = createRestartableTask(pageSignal, loadTable, handleLoadError);
  const parsingForm = createParsingOptionsForm(() => file && reloadTable());

  async function loadTable(signal) {
    errorAlert.clearError();
    if (!file && !tableName) return setChildren(loadingContainer);
    setChildren(loadingContainer, createLoadingIndicator(`Reading ${file?.name ?? tableName}…`));
    const table = await (file ? uploadFile(signal) : fetchJson(encodePath`v1/tables/${tableName}`));
    storedTables = await fetchTables();
    signal.throwIfAborted();
    setChildren(loadingContainer);
    renderStoredTables();
    onTableChange(table, file ? slugifyFileName(file.name) : tableName);
  }

  /** Waits for `pendingUpload` first: concurrent uploads could finish out of order and store stale options. */
  async function uploadFile(signal) {
    const [existingTables] = await Promise.all([tableName ? [] : fetchTables(), pendingUpload?.catch(() => {})]);
    signal.throwIfAborted();
    tableName ??= findUniqueTableName(slugifyFileName(file.name), existingTables);
    const parameters = { ...parsingForm.getOptions(), ...serializeColumnOptions(columnOptions) };
    const uploadSignal = AbortSignal.any([pageSignal, selectionController.signal]);
    pendingUpload = sendRequest("PUT", encodePath`v1/tables/${tableName}`, { file, parameters, signal: uploadSignal });
    return (await pendingUpload).json();
  }

  function handleLoadError(error) {
    errorAlert.showError(error);
    if (file && PARSING_ERROR_CODES.has(error.problem?.code)) parsingForm.element.open = true;
  }

  function selectTable(selectedFile, selectedTableName) {
    selectionController?.abort();
    selectionController = new AbortController();
    file = selectedFile;
    tableName = selectedTableName;
    columnOptions = {};
    parsingForm.resetOptions(); // The previous file's options, such as its decimal separator, may not apply.
    parsingForm.element.hidden = !file;
    onTableChange(null); // No table is available until the new one has loaded.
    reloadTable();
  }

  function renderStoredTables() {
    const options = storedTables.map(({ name, rows }) => [name, `${name} (${formatCount(rows, "row")})`]);
    const attributes = { "data-focus-key": "tables", onchange: (event) => selectTable(null, event.target.value) };
    const tableSelect = createSelect([["", "Choose…"], ...options], tableName, attributes);
    setChildren(storedTablesContainer, options.length > 0 && createField("Or one uploaded before", tableSelect));
  }

  renderStoredTables();
  parsingForm.element.hidden = true;
  const dropZone = createDropZone("Drop a table here, or choose a file", (newFile) => selectTable(newFile, null));
  return {
    elements: [dropZone, storedTablesContainer, parsingForm.element, errorAlert.element, loadingContainer],
    getParsingOptions: parsingForm.getOptions,
    setColumnOptions(options) {
      columnOptions = options;
      if (file) reloadTable();
    },
  };
}

const fetchTables = async () => (await fetchJson("v1/tables")).tables;

/** Adds a numeric suffix to `baseName` if needed. Stored tables are not overwritten: hidden columns persist by name. */
function findUniqueTableName(baseName, tables) {
  let name = baseName;
  for (let suffix = 2; tables.some((table) => table.name === name); suffix += 1) name = `${baseName}-${suffix}`;
  return name;
}

/** Converts `options` to query parameters: arrays are unchanged, and objects become arrays of "key=value". */
function serializeColumnOptions(options) {
  const toArray = (value) => (Array.isArray(value) ? value : Object.entries(value).map((entry) => entry.join("=")));
  return Object.fromEntries(Object.entries(options).map(([name, value]) => [name, toArray(value)]));
}
