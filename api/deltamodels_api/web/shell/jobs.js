// Components for training and study jobs: the progress card and the job list.
import { encodePath, fetchJson, postJson, sleep } from "./api.js";
import {
  createActionBar, createBadge, createButton, createCard, createDataTable, createErrorAlert, createHint, createLink,
  createNotice,
} from "./components.js";
import { createElement, setChildren } from "./dom.js";
import { formatCount, formatDateTime, formatDuration, formatFixed } from "./format.js";
import { buildRouteUrl, reloadRoute } from "./router.js";

const POLL_INTERVAL_MS = 500;

/** Returns whether `job` has succeeded, failed or been cancelled. */
export const isJobFinished = (job) => !["queued", "running"].includes(job.state);

const createStateBadge = (job) => createBadge(job.state, job.state);

/** Creates a card that polls `initialJob` until it finishes or `signal` aborts. Each render calls `onUpdate(job)`. */
export function createJobProgressCard(initialJob, signal, onUpdate) {
  const errorAlert = createErrorAlert();
  const stateLabel = createElement("span", { role: "status" });
  const progressLabel = createElement("span");
  const progressBar = createElement("progress", { "aria-label": "Progress" });
  const jobErrorContainer = createElement("div");
  const actionBar = createActionBar();
  const cancelJob = () => postJson(encodePath`v1/jobs/${initialJob.id}/cancel`);
  const resumeJob = () => postJson(encodePath`v1/jobs/${initialJob.id}/resume`).then(reloadRoute);
  const cancelButton = createButton("Cancel", errorAlert.wrapHandler(cancelJob));
  const resumeButton = createButton("Resume", errorAlert.wrapHandler(resumeJob));

  function renderJob(job) {
    const { state, progress, error } = job;
    if (stateLabel.textContent !== state) {
      const isResumable = state !== "succeeded" || progress.failed > 0;
      setChildren(stateLabel, createStateBadge(job));
      setChildren(actionBar, isJobFinished(job) ? isResumable && resumeButton : cancelButton);
      setChildren(jobErrorContainer, error && createNotice(error, "error"));
    }
    Object.assign(progressBar, { max: progress.total || 1, value: progress.done, hidden: state === "succeeded" });
    setChildren(progressLabel, formatProgress(job));
    onUpdate(job);
  }

  async function pollJob(job) {
    let hasPollError = false;
    renderJob(job);
    while (!isJobFinished(job) && !signal.aborted) {
      await sleep(POLL_INTERVAL_MS);
      try {
        job = await fetchJson(encodePath`v1/jobs/${job.id}`, { signal });
        renderJob(job);
        if (hasPollError) errorAlert.clearError();
        hasPollError = false;
      } catch (error) {
        errorAlert.showError(error);
        hasPollError = true;
        // Jobs persist across server restarts, so retry after network errors, rate limiting and server errors.
        if (error.status >= 400 && error.status < 429) return;
      }
    }
  }

  pollJob(initialJob);
  const statusRow = createElement("div", { class: "job-status" }, stateLabel, progressLabel, actionBar);
  return createCard(null, statusRow, progressBar, jobErrorContainer, errorAlert.element);
}

function formatProgress(job) {
  const { done, total, failed, cells_done: cellsDone, stage, seconds_left: secondsLeft } = job.progress;
  const formatRatio = (count, totalCount, noun) => `${formatFixed(count, 0)} of ${formatCount(totalCount, noun)}`;
  const completion =
    job.kind === "study" ? [formatRatio(done, total, "fit"), formatRatio(cellsDone, job.cells, "cell")] : [`${done}%`];
  const elapsedMs = job.finished_at && job.started_at && new Date(job.finished_at) - new Date(job.started_at);
  const timing = isJobFinished(job)
    ? [elapsedMs && formatDuration(elapsedMs / 1000)]
    : [stage, secondsLeft && `about ${formatDuration(secondsLeft)} left`];
  return [...completion, failed && `${formatFixed(failed, 0)} failed`, ...timing].filter(Boolean).join(" · ");
}

/** Creates a card with `title` that lists `jobs`, each with a link to `detailPage` and the text `formatJob(job)`. */
export function createJobListCard(title, jobs, detailPage, formatJob) {
  if (!jobs.length) return createCard(title, createHint("None yet."));
  const rows = jobs.map((job) => [
    [createLink(job.name, buildRouteUrl(detailPage, job.id)), createElement("small", null, formatJob(job))],
    [createStateBadge(job), createElement("small", null, formatDateTime(job.submitted_at))],
  ]);
  return createCard(title, createDataTable(title, ["Name", "State"], rows, () => false));
}
