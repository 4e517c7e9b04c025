// Model page: one version's held-out scores and scatter plots, batch scoring of a file, and the list of versions.
import {
  buildRouteUrl, computeAxisTicks, createBadge, createButton, createCard, createDataTable, createDropZone,
  createElement, createErrorAlert, createField, createForm, createHint, createLink, createLoadingIndicator,
  createNoModelsPage, createPageHeader, createPageLayout, createParsingOptionsForm, createRestartableTask, createSelect,
  createSidebarLayout, createStack, createStatusRegion, createSvgElement, createWarnings, encodePath, fetchJson,
  formatCount, formatDateTime, formatFixed, getDecimalCount, ignoreForbiddenError, loadModel, postJson, reloadRoute,
  saveBlob, sendRequest, setChildren, showDialog, slugifyFileName,
} from "../shell/index.js";
import { createOutlierCard } from "./outlier_card.js";
import { formatSplit } from "./training_form.js";

const BASELINE_METHOD = "knn";
const PLOT_AREA = { left: 48, top: 6, size: 190 }; // In SVG viewBox units.

/** Creates the page for the model `name` at the `version` in `parameters`. `signal` aborts on navigation. */
export async function createModelPage({ name, parameters, signal }) {
  const { model } = await loadModel(name);
  if (!model) return createNoModelsPage();
  const versionNumber = Number(parameters.get("version") ?? model.version);
  const versionInfo = model.versions.find(({ version }) => version === versionNumber);
  if (!versionInfo) throw new Error(`The model ${model.name} has no version ${parameters.get("version")}.`);
  const isLive = versionNumber === model.version;
  const heldOutUrl = encodePath`v1/models/${model.name}/held-out`;
  const histogram = await fetchJson(heldOutUrl, { parameters: { version: versionNumber } }).catch(ignoreForbiddenError);

  const subtitleParts = [`Version ${versionNumber}`, formatDateTime(versionInfo.created)];
  if (isLive) subtitleParts.push(`predicts ${model.target} from ${formatCount(model.cases, "case")}`);
  const predictLink = createLink("Predict", buildRouteUrl("predict", model.name), "button primary");
  const mainColumn = createStack(
    isLive ? createWarnings(model.warnings) : createPromotionCard(model, versionInfo),
    isLive && (await createOutlierCard(model)),
    createCard("Methods", [
      createScoreTable(versionInfo.evaluation, versionInfo.methods),
      isLive && model.latest_evaluation && createScoreTable(model.latest_evaluation, versionInfo.methods),
    ]),
    histogram && createScatterPlotCard(histogram),
  );
  const sidebar = createStack(isLive && createBatchScoringCard(model, signal), createVersionListCard(model));
  const header = createPageHeader(model.name, subtitleParts.join(" · "), predictLink);
  return createPageLayout(header, createSidebarLayout(mainColumn, sidebar));
}

/** Lists the scores of `evaluation` by ascending RMSE. The last of `methods` is the default method. */
function createScoreTable(evaluation, methods) {
  if (!evaluation) return createHint("The table had too few rows to hold any out, so there are no scores.");
  const { split, test_rows: testRowCount, recurring_rows: duplicateCount } = evaluation;
  const sortedScores = Object.entries(evaluation.scores).sort(([, left], [, right]) => left.rmse - right.rmse);
  const decimals = getDecimalCount(Math.min(...sortedScores.map(([, { rmse }]) => rmse)));
  const rows = sortedScores.map(([method, { r2, rmse, mae }]) => {
    const note = method === BASELINE_METHOD ? "sources with no adjustment" : method === methods.at(-1) && "default";
    const label = [method, " ", note && createElement("span", { class: "hint" }, `(${note})`)];
    return [label, formatFixed(r2, 4), formatFixed(rmse, decimals), formatFixed(mae, decimals)];
  });
  const hint = createHint(
    `Scored on ${formatCount(testRowCount, "held-out row")} (${formatSplit(split)}), best first.`,
    duplicateCount > 0 && ` Rows among them with the features of a training row: ${formatFixed(duplicateCount, 0)}.`,
  );
  return [hint, createDataTable(`Scores, split: ${split}`, ["Method", "R²", "RMSE", "MAE"], rows)];
}

/** Plots a 2D histogram with `bins` per axis from `low` to `high`, for each method in `counts`. */
function createScatterPlotCard({ low, high, bins, counts }) {
  const scaleX = (fraction) => PLOT_AREA.left + PLOT_AREA.size * fraction;
  const scaleY = (fraction) => PLOT_AREA.top + PLOT_AREA.size * (1 - fraction);
  const maxRowCount = Math.max(...Object.values(counts).flat().map(([, , rowCount]) => rowCount));

  function createGridLines([tickValue, label]) {
    const fraction = (tickValue - low) / (high - low);
    return [
      createSvgElement("line", { x1: scaleX(fraction), x2: scaleX(fraction), y1: scaleY(0), y2: scaleY(1) }),
      createSvgElement("line", { x1: scaleX(0), x2: scaleX(1), y1: scaleY(fraction), y2: scaleY(fraction) }),
      createSvgElement("text", { x: scaleX(fraction), y: scaleY(0) + 14 }, label),
      createSvgElement("text", { class: "y-tick-label", x: PLOT_AREA.left - 4, y: scaleY(fraction) }, label),
    ];
  }

  function createMarker([actualBin, predictedBin, rowCount]) {
    const center = { cx: scaleX((actualBin + 0.5) / bins), cy: scaleY((predictedBin + 0.5) / bins) };
    return createSvgElement("circle", { ...center, r: 1.1 + 2 * Math.sqrt(rowCount / maxRowCount) });
  }

  function createPlot([method, binCounts]) {
    const ariaAttributes = { role: "img", "aria-label": `Predicted against actual for ${method}` };
    const plot = createSvgElement("svg", { class: "scatter-plot", viewBox: "0 0 250 232", ...ariaAttributes }, [
      computeAxisTicks(low, high, 5).map(createGridLines),
      createSvgElement("line", { class: "diagonal", x1: scaleX(0), y1: scaleY(0), x2: scaleX(1), y2: scaleY(1) }),
      binCounts.map(createMarker),
      createSvgElement("text", { x: scaleX(0.5), y: scaleY(0) + 30 }, "actual"),
      createSvgElement("text", { transform: `translate(9 ${scaleY(0.5)}) rotate(-90)` }, "predicted"),
    ]);
    return createElement("figure", null, createElement("h3", null, method), plot);
  }

  return createCard("Predicted against actual", [
    createHint("Held-out rows. A perfect prediction lies on the dashed line, and a larger dot stands for more rows."),
    createElement("div", { class: "scatter-plots" }, Object.entries(counts).toReversed().map(createPlot)),
  ]);
}

function createPromotionCard(model, { version, waiting: promotionBlockers }) {
  const content = [
    createHint(`Version ${model.version} is live.`),
    createWarnings(promotionBlockers.map((reason) => `Not promoted, because ${reason}.`)),
  ];
  const url = encodePath`v1/models/${model.name}/versions/${version}/promote`;
  const confirmExposure = (error) => {
    if (error.problem?.code !== "version_exposes_hidden_column") throw error;
    showDialog({
      title: "Show a hidden column?",
      content: createHint(`Version ${version} shows a column that is now hidden. Every client will see its values.`),
      submitLabel: "Show it and make it live",
      onSubmit: () => postJson(url, { confirm: true }),
      isDestructive: true,
    }).then((isConfirmed) => isConfirmed && reloadRoute());
  };
  const promoteVersion = () => postJson(url).then(reloadRoute, confirmExposure);
  const form = createForm(content, createElement("button", null, "Make it live"), promoteVersion);
  return createCard("This version is not live", form);
}

function createVersionListCard(model) {
  const rows = model.versions.toReversed().map(({ version, created, waiting: promotionBlockers }) => {
    const link = createLink(`Version ${version}`, buildRouteUrl("model", model.name, { version }));
    const state = version === model.version ? createBadge("live") : promotionBlockers.length ? "waiting" : "kept";
    return [[link, createElement("small", null, formatDateTime(created))], state];
  });
  return createCard("Versions", createDataTable("Versions", ["Version", "State"], rows));
}

function createBatchScoringCard(model, pageSignal) {
  let file = null;
  const statusRegion = createStatusRegion();
  const errorAlert = createErrorAlert(statusRegion);
  const restartScoring = createRestartableTask(pageSignal, scoreFile, errorAlert.showError);
  const handleOptionChange = () => file && restartScoring();
  const methodSelect = createSelect(Object.keys(model.methods), model.default_method, { onchange: handleOptionChange });
  const parsingForm = createParsingOptionsForm(handleOptionChange);

  async function scoreFile(signal) {
    errorAlert.clearError();
    setChildren(statusRegion, createLoadingIndicator(`Scoring ${file.name}…`));
    const parameters = { method: methodSelect.value, ...parsingForm.getOptions() };
    const url = encodePath`v1/models/${model.name}/predict`;
    const csvBlob = await (await sendRequest("POST", url, { file, parameters, signal })).blob();
    const outputName = `${slugifyFileName(file.name)}-scored.csv`;
    setChildren(statusRegion, [
      createHint(`${outputName} is ready. A row that could not be scored has its reason in the column “error”.`),
      createButton("Download the result", () => saveBlob(csvBlob, outputName), "primary"),
    ]);
  }

  function handleFileSelect(selectedFile) {
    file = selectedFile;
    parsingForm.resetOptions();
    restartScoring();
  }

  return createCard("Score a file", [
    createHint("Each row gets a prediction and its interval."),
    createField("Method", methodSelect),
    createDropZone("Drop the rows to score, or choose a file", handleFileSelect),
    parsingForm.element,
    errorAlert.element,
    statusRegion,
  ]);
}
