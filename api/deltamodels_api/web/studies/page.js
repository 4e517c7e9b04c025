// Studies page: a form that previews a study's size and submits it, and the list of earlier studies.
import {
  createCard, createElement, createErrorAlert, createField, createFieldGrid, createForm, createJobListCard,
  createPageHeader, createPageLayout, createRestartableTask, createSelect, createSidebarLayout, createStack,
  createTablePicker, fetchFormChoices, fetchJson, formatCount, navigateToRoute, postJson, setChildren, setSelectOptions,
  sleep,
} from "../shell/index.js";
import { createSpecForm, STUDY_KINDS } from "./spec_form.js";

// Plan requests are debounced, because the server reads the whole table for each one.
const PLAN_DEBOUNCE_MS = 300;
const NO_TABLE_OPTIONS = [["", "No table yet"]];

/** Creates the page with the table picker, the study form and the study jobs. `signal` aborts on navigation. */
export async function createStudiesPage({ signal }) {
  const [formChoices, presets, { jobs }, tablePicker] = await Promise.all([
    fetchFormChoices(),
    fetchJson("web/studies/presets.json"),
    fetchJson("v1/jobs", { parameters: { kind: "study" } }),
    createTablePicker(signal, (table) => studyForm.setTable(table)),
  ]);
  const studyForm = createStudyForm(formChoices, presets, signal);
  const formatJob = (job) => `${STUDY_KINDS[job.request.spec.kind].title}, ${formatCount(job.cells, "cell")}`;
  const header = createPageHeader("Studies", "Find out which settings matter, or how much more data would help.");
  const mainColumn = createStack(createCard("Table", tablePicker.elements), createCard("Grid", studyForm.element));
  const sidebar = createJobListCard("Earlier studies", jobs, "study", formatJob);
  return createPageLayout(header, createSidebarLayout(mainColumn, sidebar));
}

function createStudyForm(formChoices, presets, pageSignal) {
  let table = null;
  let specForm = null;
  const errorAlert = createErrorAlert();
  const specContainer = createStack();
  const sizeLabel = createElement("strong", { role: "status" });
  const submitButton = createElement("button", { class: "primary" }, "Start the study");
  const kindOptions = Object.entries(STUDY_KINDS).map(([kind, { title }]) => [kind, title]);
  const kindSelect = createSelect(kindOptions, null, { onchange: handleKindChange });
  const presetSelect = createSelect([], null, { onchange: handlePresetChange });
  const targetSelect = createSelect(NO_TABLE_OPTIONS);
  const updatePlan = createRestartableTask(pageSignal, requestPlan, (error) => {
    errorAlert.showError(error);
    setChildren(sizeLabel);
  });
  const buildSpec = () => ({ ...specForm.getSpec(), table: table.name, target: targetSelect.value });

  async function requestPlan(signal) {
    submitButton.disabled = true;
    errorAlert.clearError();
    const hasTarget = table && targetSelect.value;
    setChildren(sizeLabel, hasTarget ? "Sizing…" : "Choose a table and its target to see the study’s size.");
    if (!hasTarget) return;
    await sleep(PLAN_DEBOUNCE_MS);
    signal.throwIfAborted();
    const { units: fitCount, cells: cellCount } = await postJson("v1/studies/plan", buildSpec(), { signal });
    submitButton.disabled = false;
    setChildren(sizeLabel, `${formatCount(fitCount, "fit")} will give ${formatCount(cellCount, "cell")}`);
  }

  function handleKindChange() {
    const presetNames = Object.keys(presets).filter((name) => presets[name].kind === kindSelect.value);
    setSelectOptions(presetSelect, [["", "None"], ...presetNames]);
    handlePresetChange();
  }

  function handlePresetChange() {
    specForm = createSpecForm(kindSelect.value, formChoices, presets[presetSelect.value]);
    setChildren(specContainer, specForm.elements);
    applyPresetTarget();
  }

  function applyPresetTarget() {
    const presetTarget = presets[presetSelect.value]?.target;
    if (table?.columns.some(({ name }) => name === presetTarget)) targetSelect.value = presetTarget;
    updatePlan();
  }

  function setTable(newTable) {
    table = newTable;
    const columnNames = table?.columns.map(({ name }) => name);
    setSelectOptions(targetSelect, table ? [["", "Choose…"], ...columnNames] : NO_TABLE_OPTIONS);
    applyPresetTarget();
  }

  const submitStudy = async () => navigateToRoute("study", (await postJson("v1/studies", buildSpec())).id);
  const fieldGrid = createFieldGrid(
    createField("Kind", kindSelect),
    createField("Preset", presetSelect, "The papers’ grids."),
    createField("Target", targetSelect),
  );
  const element = createForm([fieldGrid, specContainer], [submitButton, sizeLabel], submitStudy, errorAlert);
  element.addEventListener("input", updatePlan);
  handleKindChange();
  return { element, setTable };
}
