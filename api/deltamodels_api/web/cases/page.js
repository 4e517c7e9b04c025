// Cases page: a searchable, paginated table of a model's cases, with dialogs to inspect and delete one.
import {
  buildRouteUrl, createButton, createCard, createDataTable, createDescriptionList, createElement, createErrorAlert,
  createField, createHint, createLink, createLoadingIndicator, createModelPicker, createNoModelsPage, createNotice,
  createPageHeader, createPageLayout, createPaginationButton, createRestartableTask, createStack, createToolbar,
  createTruncatedText, encodePath, fetchJson, formatCount, formatFixed, formatValue, getColumnsByRole, getColumnValue,
  getTargetColumn, loadModel, replaceRoute, sendRequest, setChildren, showDialog,
} from "../shell/index.js";

const PAGE_SIZE = 25;

/** Creates the page for the model `name`. `parameters` may hold `search`, and `signal` aborts on navigation. */
export async function createCasesPage({ name, parameters, signal }) {
  const { model, modelNames } = await loadModel(name);
  if (!model) return createNoModelsPage();
  const resultsContainer = createStack(createLoadingIndicator());
  const errorAlert = createErrorAlert(resultsContainer);
  const statusMessage = createElement("div", { role: "status" });
  const searchInput = createElement("input", { type: "search", value: parameters.get("search") });
  searchInput.addEventListener("input", () => setCursors([]));
  let cursors = []; // The last case id of each preceding page.
  const reloadCases = createRestartableTask(signal, loadCases, errorAlert.showError);

  async function loadCases(requestSignal) {
    const search = searchInput.value.trim();
    const options = { parameters: { search, after: cursors.at(-1), limit: PAGE_SIZE }, signal: requestSignal };
    const page = await fetchJson(encodePath`v1/models/${model.name}/cases`, options);
    requestSignal.throwIfAborted();
    if (!page.cases.length && cursors.length) return setCursors(cursors.slice(0, -1));
    errorAlert.clearError();
    replaceRoute("cases", model.name, { search });
    const emptyMessage = search ? "No case matches all search terms." : "Every case of this model was forgotten.";
    if (!page.cases.length) return setChildren(resultsContainer, createHint(emptyMessage));
    setChildren(resultsContainer, createCaseTable(model, page.cases, openCase), createPagination(page));
  }

  function setCursors(newCursors) {
    cursors = newCursors;
    reloadCases();
  }

  async function openCase(caseRecord) {
    if (!(await showCaseDialog(model, caseRecord))) return;
    setChildren(statusMessage, createNotice(`Case ${caseRecord.id} is forgotten.`));
    reloadCases();
  }

  function createPagination({ cases, total, next: nextCursor }) {
    const offset = cursors.length * PAGE_SIZE;
    const rowRange = `${formatFixed(offset + 1, 0)}–${formatFixed(offset + cases.length, 0)}`;
    const createPageButton = (label, isEnabled, targetCursors) =>
      createPaginationButton({ label, isEnabled, onClick: () => setCursors(targetCursors) });
    return createToolbar(
      createHint(`${rowRange} of ${formatCount(total, "case")}`),
      createPageButton("Previous", cursors.length > 0, cursors.slice(0, -1)),
      createPageButton("Next", nextCursor != null, [...cursors, nextCursor]),
    );
  }

  await loadCases(signal);
  const searchBar = createElement("div", { class: "search-bar" }, [
    createModelPicker(modelNames, model.name, "cases"),
    createField("Search", searchInput, "Words from the id or from any column."),
  ]);
  const subtitle = "The known rows that predictions are made from. Open one to inspect it or to forget it.";
  const resultsCard = createCard(null, searchBar, errorAlert.element, resultsContainer);
  return createPageLayout(createPageHeader("Cases", subtitle), statusMessage, resultsCard);
}

function createCaseTable(model, cases, onCaseClick) {
  const columns = getColumnsByRole(model, "feature", "shown");
  const headers = ["Case", model.target, ...columns.map((column) => column.name), "Origin"];
  const formatFeature = ({ features }, column) => formatValue(getColumnValue(features, column.name), column);
  const rows = cases.map((caseRecord) => [
    createButton(createTruncatedText(caseRecord.id), () => onCaseClick(caseRecord), "link-button"),
    createElement("strong", null, formatValue(caseRecord.value, getTargetColumn(model))),
    ...columns.map((column) => createTruncatedText(formatFeature(caseRecord, column))),
    caseRecord.outlier ? `${caseRecord.origin}, excluded as an outlier` : caseRecord.origin,
  ]);
  const isNumericColumn = (columnIndex) => columnIndex === 1 || columns[columnIndex - 2]?.kind === "number";
  return createDataTable("Cases", headers, rows, isNumericColumn);
}

/** Shows all values of a case and offers to delete it. Resolves to whether the case was deleted. */
async function showCaseDialog(model, { id, value, features, origin }) {
  const isDeleteRequested = await showDialog({
    title: `Case ${id}`,
    content: [
      createDescriptionList([[model.target, value], ...Object.entries(features), ["Origin", origin]]),
      createLink("Predict it from the other cases", buildRouteUrl("predict", model.name, { case: id })),
    ],
    submitLabel: "Forget…",
    cancelLabel: "Close",
    isDestructive: true,
  });
  return isDeleteRequested && showDialog({
    title: `Forget case ${id}?`,
    content: createElement("p", null, "No version of the model will use or show it again. This cannot be undone."),
    submitLabel: "Forget",
    isDestructive: true,
    onSubmit: () => sendRequest("DELETE", encodePath`v1/models/${model.name}/cases/${id}`),
  });
}
