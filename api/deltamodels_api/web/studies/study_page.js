// Study page: one study's progress, its report or partial scores, and its downloads.
import {
  createActionBar, createButton, createCard, createDataTable, createElement, createErrorAlert, createField, createHint,
  createJobProgressCard, createLoadingIndicator, createPageHeader, createPageLayout, createRestartableTask,
  downloadFile, encodePath, fetchJson, formatDateTime, formatFixed, formatValue, isJobFinished, navigateToRoute,
  postJson, sendRequest, setChildren, showDialog,
} from "../shell/index.js";
import { STUDY_KINDS } from "./spec_form.js";

/** Creates the page for the study job with id `name`. `signal` aborts on navigation. */
export async function createStudyPage({ name: jobId, signal }) {
  const initialJob = await fetchJson(encodePath`v1/jobs/${jobId}`);
  if (initialJob.kind !== "study") throw new Error(`Job ${jobId} is not a study.`);
  let job = null;
  const errorAlert = createErrorAlert();
  const resultsContainer = createElement("div", { class: "stack report" });
  const actionBar = createActionBar();
  const reloadResults = createRestartableTask(signal, loadResults, (error) => {
    errorAlert.showError(error);
    if (isJobFinished(job)) setChildren(resultsContainer);
  });
  // Partial scores are not polled, because the process that computes them also serves predictions.
  const scoresButton = createButton("Show the scores so far", errorAlert.wrapHandler(reloadResults), null, {
    "data-focus-key": "partial-scores",
  });

  async function loadResults(requestSignal) {
    if (job.state === "succeeded") return setChildren(resultsContainer, await loadReportCards(job, signal));
    const scoresCard = await loadPartialScoresCard(job, requestSignal);
    setChildren(resultsContainer, scoresCard, !isJobFinished(job) && createActionBar(scoresButton));
  }

  function handleJobUpdate(updatedJob) {
    const hasStateChanged = updatedJob.state !== job?.state;
    job = updatedJob;
    if (!hasStateChanged) return;
    setChildren(actionBar, createActionButtons(job, errorAlert));
    setChildren(resultsContainer, isJobFinished(job) ? createLoadingIndicator() : createActionBar(scoresButton));
    if (isJobFinished(job)) reloadResults();
  }

  const { spec } = initialJob.request;
  const title = `${STUDY_KINDS[spec.kind].title} study of ${spec.target} in ${initialJob.name}`;
  return createPageLayout(
    createPageHeader(title, `Submitted ${formatDateTime(initialJob.submitted_at)}`, actionBar),
    createJobProgressCard(initialJob, signal, handleJobUpdate),
    errorAlert.element,
    resultsContainer,
  );
}

/** Resolves to one card for each section of the report of `job`. `signal` also revokes the images' object URLs. */
async function loadReportCards(job, signal) {
  const buildFileUrl = (fileName) => encodePath`v1/studies/${job.id}/files/${fileName}`;

  async function loadImage(fileName, caption) {
    const response = await sendRequest("GET", buildFileUrl(fileName), { signal });
    const objectUrl = URL.createObjectURL(await response.blob());
    signal.addEventListener("abort", () => URL.revokeObjectURL(objectUrl));
    const image = createElement("img", { src: objectUrl, alt: caption });
    return createElement("a", { href: objectUrl, download: fileName, title: `Download ${fileName}` }, image);
  }

  async function loadPart({ text, image, header, rows, caption }, title) {
    if (text != null) return createElement("p", null, text);
    const formatRow = (row) => row.map((value) => formatValue(value));
    const content = image ? await loadImage(image, caption) : createDataTable(title, header, rows.map(formatRow));
    return createElement("figure", null, content, caption && createElement("figcaption", null, caption));
  }

  const loadSection = async ({ title, parts }) =>
    createCard(title, await Promise.all(parts.map((part) => loadPart(part, title))));
  const { sections } = await fetchJson(buildFileUrl("report.json"), { signal });
  return Promise.all(sections.map(loadSection));
}

/** The summary has `peaks` for a factorial study, and `curves` and `metric` for a learning curve study. */
async function loadPartialScoresCard(job, signal) {
  const { peaks, curves, metric } = await fetchJson(encodePath`v1/studies/${job.id}/summary`, { signal });
  const formatPeakRow = (peak) => [peak.method, formatValue(peak.test_size), formatFixed(peak.best_r2, 4)];
  const formatCurveRow = ({ name, folds, anchors, test_error: testErrors }) =>
    [name, folds, formatFixed(anchors.at(-1), 0), formatFixed(testErrors.at(-1), 4)];
  const rows = peaks ? peaks.map(formatPeakRow) : curves.map(formatCurveRow);
  if (!rows.length) return createCard("So far", createHint("No scores."));
  const headers = peaks
    ? ["Method", "Test size", "Best R²"]
    : ["Curve", "Folds", "Most rows", `Test ${metric?.replace("_", " ")}`];
  const hint = createHint("From the finished fits only. Figures come when the study is complete.");
  return createCard("So far", hint, createDataTable("So far", headers, rows));
}

function createActionButtons(job, errorAlert) {
  const hasSucceeded = job.state === "succeeded";
  const isFactorial = job.request.spec.kind === "factorial";
  function createDownloadButton(endpoint, fileName) {
    const label = hasSucceeded ? fileName : `partial-${fileName}`;
    const startDownload = () => downloadFile(encodePath`v1/studies/${job.id}/${endpoint}`, `${job.name}-${label}`);
    return createButton(`↓ ${label}`, errorAlert.wrapHandler(startDownload));
  }
  return [
    createDownloadButton("results", "results.csv"),
    createDownloadButton("summary", "summary.json"),
    hasSucceeded && createDownloadButton("report", "report.html"),
    hasSucceeded && isFactorial && createButton("Train the best cell…", () => showTrainDialog(job)),
    isJobFinished(job) && createButton("Delete…", () => showDeleteDialog(job), "danger"),
  ];
}

function showTrainDialog(job) {
  const nameInput = createElement("input", { required: true, value: job.name, autofocus: true });
  async function submitTrainingJob() {
    const trainingJob = await postJson(encodePath`v1/studies/${job.id}/train`, { model: nameInput.value.trim() });
    navigateToRoute("training", trainingJob.id);
  }
  const hint = createHint("Trains a model with the settings that scored best.");
  const content = [hint, createField("Model name", nameInput)];
  return showDialog({ title: "Train the best cell", content, submitLabel: "Train", onSubmit: submitTrainingJob });
}

function showDeleteDialog(job) {
  const content = createElement("p", null, "Its results and figures are removed. This cannot be undone.");
  const onSubmit = () => sendRequest("DELETE", encodePath`v1/jobs/${job.id}`).then(() => navigateToRoute("studies"));
  return showDialog({ title: "Delete this study?", content, submitLabel: "Delete", isDestructive: true, onSubmit });
}
