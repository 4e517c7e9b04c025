// Outlier card of the model page: the cases that the live version excludes, each with a dialog to accept it.
import {
  createButton, createCard, createDataTable, createDescriptionList, createElement, createField, createHint,
  createTruncatedText, encodePath, fetchJson, formatCount, formatValue, getTargetColumn, ignoreForbiddenError,
  parseNumberOrText, reloadRoute, sendRequest, showDialog,
} from "../shell/index.js";

const MAX_ROWS = 25;

/** Creates the card for `model`, or resolves to null if it has no outliers or the key may not read cases. */
export async function createOutlierCard(model) {
  if (!model.outliers.length) return null;
  const options = { parameters: { outliers: true, limit: MAX_ROWS } };
  const page = await fetchJson(encodePath`v1/models/${model.name}/cases`, options).catch(ignoreForbiddenError);
  if (!page) return null;
  const rows = page.cases.map((caseRecord) => [
    createButton(createTruncatedText(caseRecord.id), () => showOutlierDialog(model, caseRecord), "link-button"),
    formatValue(caseRecord.value, getTargetColumn(model)),
  ]);
  return createCard("Outliers", [
    createHint(`Predictions exclude ${formatCount(page.total, "case")}. Open one to correct or confirm its value.`),
    createDataTable("Outliers", ["Case", model.target], rows),
  ]);
}

async function showOutlierDialog(model, { id, value, features }) {
  const valueInput = createElement("input", { autocomplete: "off" });
  const { decimal } = getTargetColumn(model);
  const url = () => encodePath`v1/models/${model.name}/cases/${id}`;
  const buildRequest = (text) => (text ? { value: parseNumberOrText(text, decimal) } : { confirm: true });
  const isAccepted = await showDialog({
    title: `Case ${id}`,
    content: [
      createDescriptionList([[model.target, value], ...Object.entries(features)]),
      createField(`Corrected ${model.target}`, valueInput, "Leave it empty to confirm the current value."),
    ],
    submitLabel: "Use this case",
    onSubmit: () => sendRequest("PATCH", url(), { json: buildRequest(valueInput.value.trim()) }),
  });
  if (isAccepted) await reloadRoute();
}
