// Predict page: requests a prediction after every input change, and mirrors the request in the URL for sharing.
import {
  addUnit, buildRouteUrl, createActionBar, createButton, createElement, createErrorAlert, createField, createHint,
  createLink, createLoadingIndicator, createModelPicker, createNoModelsPage, createNotice, createRestartableTask,
  createStatusRegion, createWarnings, encodePath, fetchFormChoices, fetchJson, formatCount, formatDateTime, formatFixed,
  formatValue, getColumnsByRole, getTargetColumn, ignoreForbiddenError, loadModel, postJson, replaceRoute, setChildren,
  showDialog, sleep,
} from "../shell/index.js";
import { createExplanationView } from "./explanation.js";
import { createExclusionList, createQueryForm, createSettingsForm, showRetainDialog } from "./forms.js";
import { getPredictionDecimals } from "./rounding.js";

// Errors are debounced, because partial input (such as "20" while typing "2017") can fail validation.
const ERROR_DEBOUNCE_MS = 600;

/** Creates the page for the model `name`, initialized from the route's `parameters`. `signal` aborts on navigation. */
export async function createPredictPage({ name, parameters, signal }) {
  const [{ model, modelNames }, formChoices] = await Promise.all([loadModel(name), fetchFormChoices()]);
  if (!model) return createNoModelsPage();
  const initialQuery = await loadInitialQuery(model, parameters);
  let { idValues } = initialQuery;
  let versionPin = parseVersionPin(parameters);
  let currentResult = null;

  const errorAlert = createErrorAlert();
  // An error clears the previous result, which no longer corresponds to the inputs.
  const updatePrediction = createRestartableTask(signal, requestPrediction, (error) => renderResult(null, error));
  const queryForm = createQueryForm(getColumnsByRole(model, "feature"), initialQuery.values);
  const settingsForm = createSettingsForm(model, parameters, formChoices.max_nte);
  const exclusionList = createExclusionList(parameters.getAll("exclude"), updatePrediction);
  const explanationView = createExplanationView(model, exclusionList.addId, signal);
  const valuesRegion = createElement("div", { class: "prediction-values", role: "status" });
  setChildren(valuesRegion, createLoadingIndicator("Predicting…"));
  const metadataRegion = createStatusRegion();
  const caseMessage = createElement("div", null, createCaseHint(model, initialQuery));
  const versionPinMessage = createElement("div", { class: "screen-only" });
  const actionButtons = [
    createButton("Retain…", retainQuery),
    createButton("Share…", () => showShareDialog(model, currentResult)),
    createButton("Print", () => print()),
  ];
  for (const button of actionButtons) button.disabled = true;

  function buildRequest() {
    // The form has the live version's columns. Another version may have different ones, so it gets the URL's query.
    const targetsOtherVersion = parameters.has("query") && versionPin.version && versionPin.version !== model.version;
    const query = targetsOtherVersion ? initialQuery.values : { ...queryForm.getValues(), ...idValues };
    return { query, exclude: exclusionList.getIds(), ...settingsForm.getOptions(), ...versionPin };
  }

  async function requestPrediction(requestSignal) {
    const request = buildRequest();
    const { query, exclude: excludedIds, ...options } = request;
    const caseFilter = excludedIds.length && settingsForm.usesSources() ? { $id: { not: excludedIds } } : undefined;
    const body = { queries: [query], explain: "features", where: caseFilter, ...options };
    setBusyState(true);
    const url = encodePath`v1/models/${model.name}/predict`;
    const response = await postJson(url, body, { signal: requestSignal }).catch(async (error) => {
      await sleep(ERROR_DEBOUNCE_MS);
      throw error;
    });
    requestSignal.throwIfAborted();
    const [prediction] = response.predictions;
    const target = getVersionTarget(model, response.version);
    renderResult({ request, response, prediction, target, query, decimals: getPredictionDecimals(prediction, target) });
    replaceRoute("predict", model.name, serializeRequest(request));
  }

  function renderResult(result, error) {
    currentResult = result;
    if (error) errorAlert.showError(error);
    else errorAlert.clearError();
    queryForm.markInvalidFields(error?.problem?.errors ?? []);
    setChildren(valuesRegion, result && createPredictionValues(result));
    setChildren(metadataRegion, result && createPredictionMetadata(result));
    explanationView.setResult(result);
    for (const button of actionButtons) button.disabled = !result;
    setBusyState(false);
  }

  function setBusyState(isBusy) {
    for (const element of [valuesRegion, explanationView.element]) element.ariaBusy = isBusy ? "true" : null;
  }

  function unpinVersion() {
    versionPin = {};
    setChildren(versionPinMessage);
    updatePrediction();
  }

  function handleQueryChange() {
    idValues = {};
    setChildren(caseMessage);
    unpinVersion();
  }

  async function retainQuery() {
    const response = await showRetainDialog(model, queryForm.getValues());
    if (!response) return;
    handleQueryChange();
    const [caseId] = response.ids;
    const caseLink = createLink(caseId, buildRouteUrl("cases", model.name, { search: caseId }));
    const confirmation = createNotice(["Retained as case ", caseLink, "."]);
    setChildren(caseMessage, createStatusRegion(confirmation, createWarnings(response.warnings)));
  }

  if (versionPin.version !== model.version || versionPin.revision !== model.revision) {
    const message = "This link is pinned to a model version and revision. ";
    const unpinButton = createButton("Use the live model", unpinVersion, "link-button");
    setChildren(versionPinMessage, versionPin.version && createNotice([message, unpinButton]));
  }
  queryForm.element.addEventListener("input", handleQueryChange);
  settingsForm.element.addEventListener("input", unpinVersion);
  updatePrediction();

  const modelLink = createLink("Compare its methods, or score a file", buildRouteUrl("model", model.name));
  const details = [metadataRegion, versionPinMessage, caseMessage, exclusionList.element];
  return createElement("div", { class: "predict-page" }, [
    createElement("h1", { class: "visually-hidden" }, `Valuation with ${model.name}`),
    createElement("section", { class: "input-panel card", "aria-label": "Inputs" }, [
      createModelPicker(modelNames, model.name, "predict", modelLink),
      settingsForm.element,
      createElement("h2", null, "Query"),
      queryForm.element,
    ]),
    createElement("div", { class: "prediction-summary card" }, [
      createElement("div", { class: "prediction-result" }, valuesRegion, errorAlert.element),
      createElement("div", { class: "prediction-details stack" }, details),
      createActionBar(actionButtons),
    ]),
    explanationView.element,
  ]);
}

/** Loads the URL's query, else a stored case, else defaults. `idValues` exclude that case from its own sources. */
async function loadInitialQuery(model, parameters) {
  const features = getColumnsByRole(model, "feature");
  if (parameters.has("query")) {
    const values = parseQueryParameter(parameters.get("query"));
    const idEntries = Object.entries(values).filter(([name]) => !features.some((column) => column.name === name));
    return { values, idValues: Object.fromEntries(idEntries) };
  }
  const caseRecord = await fetchInitialCase(model, parameters);
  if (caseRecord) return { values: caseRecord.features, idValues: getIdValues(model, caseRecord), caseRecord };
  return { values: Object.fromEntries(features.map((column) => [column.name, getDefaultValue(column)])), idValues: {} };
}

function parseQueryParameter(json) {
  try {
    return { ...JSON.parse(json) };
  } catch {
    throw new Error("The URL parameter “query” is not valid JSON; the URL may be truncated.");
  }
}

/** Fetches the case in the `case` parameter, else the one that follows `after`, wrapping around to the first. */
async function fetchInitialCase(model, parameters) {
  if (parameters.has("case")) return fetchJson(encodePath`v1/models/${model.name}/cases/${parameters.get("case")}`);
  const fetchNextCase = async (after) =>
    (await fetchJson(encodePath`v1/models/${model.name}/cases`, { parameters: { limit: 1, after } })).cases[0];
  const fetchWithWraparound = async () => (await fetchNextCase(parameters.get("after"))) ?? fetchNextCase();
  return fetchWithWraparound().catch(ignoreForbiddenError);
}

function getIdValues(model, caseRecord) {
  const idColumns = getColumnsByRole(model, "id");
  if (idColumns.length === 1) return { [idColumns[0].name]: caseRecord.id };
  return model.columns.some(({ name }) => name.toLowerCase() === "id") ? {} : { id: caseRecord.id };
}

/** Returns a column's most frequent category or the midpoint of its range. Used when no case can be read. */
function getDefaultValue({ categories, min, max }) {
  if (typeof min !== "number") return categories?.[0] ?? max;
  const midpoint = (min + max) / 2;
  return Number.isInteger(min) && Number.isInteger(max) ? Math.round(midpoint) : Number(midpoint.toPrecision(4));
}

function parseVersionPin(parameters) {
  const presentNames = ["version", "revision"].filter((name) => parameters.has(name));
  return Object.fromEntries(presentNames.map((name) => [name, Number(parameters.get(name))]));
}

const serializeRequest = ({ query, ...options }) => ({ query: JSON.stringify(query), ...options });

/** Returns the target column of version `versionNumber`, or only its name if it differs from the live target. */
function getVersionTarget(model, versionNumber) {
  if (versionNumber === model.version) return getTargetColumn(model);
  const name = model.versions.find(({ version }) => version === versionNumber)?.target ?? "value";
  return name === model.target ? getTargetColumn(model) : { name };
}

function createPredictionValues({ prediction: { value, interval }, target, decimals }) {
  const formatAmount = (amount) => addUnit(formatFixed(amount, decimals), target.unit);
  const createLabeledValue = (label, text, className) =>
    createElement("p", null, createElement("small", null, label), createElement("span", { class: className }, text));
  const bounds = interval && `${formatAmount(interval.lower)} to ${formatAmount(interval.upper)}`;
  return [
    createLabeledValue(`Predicted ${target.name}`, formatAmount(value), "predicted-value"),
    interval && createLabeledValue(`${formatValue(100 * interval.coverage)}% interval`, bounds, "interval"),
  ];
}

function createPredictionMetadata({ response, prediction: { sources, warnings } }) {
  const { model, version, revision, method } = response;
  const methodText = sources.length ? `${method} with ${formatCount(sources.length, "source")}` : method;
  const timestamp = createElement("span", { class: "print-only" }, ` · ${formatDateTime(Date.now())}`);
  const metadataHint = createHint(`${model}, version ${version}, revision ${revision} · ${methodText}`, timestamp);
  return [metadataHint, createWarnings(warnings)];
}

function createCaseHint(model, { caseRecord, idValues }) {
  const idNames = ["id", ...getColumnsByRole(model, "id").map(({ name }) => name)];
  const isSelfExcluded = idNames.some((name) => Object.hasOwn(idValues, name));
  const exclusionText = "is not used as its own source until you change an input. ";
  if (!caseRecord) return isSelfExcluded && createHint(`This query is a known case, which ${exclusionText}`);
  const target = getTargetColumn(model);
  const targetText = addUnit(formatValue(caseRecord.value, target), target.unit);
  return createHint(
    `This query is case ${caseRecord.id}, with a known ${target.name} of ${targetText}. `,
    isSelfExcluded && `It ${exclusionText}`,
    createLink("Next case", buildRouteUrl("predict", model.name, { after: caseRecord.id }), "screen-only"),
  );
}

/** Shows a URL for `request` that is pinned to the `version` and `revision` of its response. */
function showShareDialog(model, { request, response: { version, revision } }) {
  const parameters = serializeRequest({ ...request, version, revision });
  const url = new URL(buildRouteUrl("predict", model.name, parameters), location.href);
  const urlInput = createElement("input", { readonly: true, value: url, autofocus: true });
  urlInput.addEventListener("focus", () => urlInput.select());
  const helpText = "It contains the query, and reproduces this prediction even after the model has changed.";
  showDialog({
    title: "Share this valuation",
    content: createField("Link", urlInput, helpText),
    submitLabel: navigator.clipboard && "Copy", // The Clipboard API needs a secure context (HTTPS or localhost).
    cancelLabel: "Close",
    onSubmit: () => navigator.clipboard.writeText(url),
  });
}
