// Train page, which submits a training job for a table, and the page that shows that job's progress.
import {
  buildRouteUrl, createCard, createDataTable, createElement, createHint, createJobListCard, createJobProgressCard,
  createLink, createPageHeader, createPageLayout, createSidebarLayout, createStack, createTablePicker, encodePath,
  fetchFormChoices, fetchJson, formatCount, reloadRoute, replaceRoute, setChildren,
} from "../shell/index.js";
import { createTrainingForm } from "./training_form.js";

const MAX_LISTED_JOBS = 8;

/** Creates the page with the table picker, the training form and recent jobs. `signal` aborts on navigation. */
export async function createTrainPage({ signal }) {
  const formContainer = createStack();
  let trainingForm = null;
  const [formChoices, { models }, { jobs }, tablePicker] = await Promise.all([
    fetchFormChoices(),
    fetchJson("v1/models"),
    fetchJson("v1/jobs", { parameters: { kind: "training", limit: MAX_LISTED_JOBS } }),
    createTablePicker(signal, handleTableChange),
  ]);

  function handleTableChange(table, defaultModelName) {
    if (!table || !trainingForm) {
      trainingForm = table && createTrainingForm({ defaultModelName, formChoices, models, tablePicker });
      setChildren(formContainer, trainingForm?.elements);
    }
    trainingForm?.renderTable(table);
  }

  const formatJob = ({ result }) => result && `version ${result.version}`;
  const header = createPageHeader("Train", "Make a model from a table that has one known case in each row.");
  const mainColumn = createStack(createCard("Table", tablePicker.elements), formContainer);
  const sidebar = createStack(createModelListCard(models), createJobListCard("Trainings", jobs, "training", formatJob));
  return createPageLayout(header, createSidebarLayout(mainColumn, sidebar));
}

function createModelListCard(models) {
  if (!models.length) return createCard("Models", createHint("None yet."));
  const rows = models.map(({ name, target, cases: caseCount }) => [
    [createLink(name, buildRouteUrl("model", name)), createElement("small", { class: "truncated" }, target)],
    formatCount(caseCount, "case"),
  ]);
  const hint = createHint("Open one to compare its methods or to score a file.");
  return createCard("Models", hint, createDataTable("Models", ["Name", "Size"], rows));
}

/** Creates the progress page for the job with id `name`, which redirects on success. `signal` aborts on navigation. */
export async function createTrainingJobPage({ name: jobId, signal }) {
  const job = await fetchJson(encodePath`v1/jobs/${jobId}`, { signal });
  function handleJobUpdate({ state, result }) {
    if (state !== "succeeded") return;
    replaceRoute("model", result.model, { version: result.version });
    reloadRoute();
  }
  const header = createPageHeader(`Training ${job.name}`, "The training continues if you leave this page.");
  return createPageLayout(header, createJobProgressCard(job, signal, handleJobUpdate));
}
