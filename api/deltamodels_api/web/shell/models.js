// Model selection, and accessors for the model descriptions that the API returns.
import { encodePath, fetchJson } from "./api.js";
import { createEmptyState, createField, createLink, createSelect } from "./components.js";
import { buildRouteUrl, navigateToRoute } from "./router.js";

const LAST_MODEL_STORAGE_KEY = "deltamodels-model";

/** Loads the model `requestedName`, else the last used one, else the largest. `model` is null if none exists. */
export async function loadModel(requestedName) {
  const { models, damaged: damagedModels } = await fetchJson("v1/models");
  const modelNames = [...models, ...damagedModels].map(({ name }) => name);
  const [largestModel] = [...models.toSorted((left, right) => right.cases - left.cases), ...damagedModels];
  const lastUsedName = modelNames.find((name) => name === sessionStorage.getItem(LAST_MODEL_STORAGE_KEY));
  const modelName = requestedName || lastUsedName || largestModel?.name;
  if (!modelName) return { model: null, modelNames };
  // Request a missing or damaged model by name, so that the server's error message is shown.
  const model = models.find(({ name }) => name === modelName) ?? (await fetchJson(encodePath`v1/models/${modelName}`));
  sessionStorage.setItem(LAST_MODEL_STORAGE_KEY, model.name);
  return { model, modelNames };
}

/** Creates a field with `helpText` that lists `modelNames`, starts at `selectedName` and opens `page` on change. */
export function createModelPicker(modelNames, selectedName, page, helpText) {
  const attributes = { "data-focus-key": "model", onchange: (event) => navigateToRoute(page, event.target.value) };
  return createField("Model", createSelect(modelNames, selectedName, attributes), helpText);
}

/** Creates the empty state that is shown when the server has no models. */
export function createNoModelsPage() {
  const message = "Train one on a table of known cases, such as past sales with their prices.";
  const trainLink = createLink("Train a model", buildRouteUrl("train"), "button primary");
  return createEmptyState("No model yet", message, trainLink);
}

/** Returns the columns of `model` that have one of `roles`. */
export const getColumnsByRole = (model, ...roles) => model.columns.filter((column) => roles.includes(column.role));

/** Returns the target column of `model`. */
export const getTargetColumn = (model) => getColumnsByRole(model, "target")[0];

/** Returns `record[columnName]`, or null if it is absent. Ignores inherited properties such as "constructor". */
export const getColumnValue = (record, columnName) => (Object.hasOwn(record, columnName) ? record[columnName] : null);
