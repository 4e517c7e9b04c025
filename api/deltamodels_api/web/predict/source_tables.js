// The two tables of a prediction's source entries (see rounding.js): the comparison grid and the adaptation chart.
import {
  computeAxisTicks, createButton, createElement, createScreenReaderText, createScrollableTable, createSvgElement,
  formatCount, formatFixed, formatValue, getColumnsByRole, getColumnValue, getDecimalCount,
} from "../shell/index.js";
import {
  aggregateEntries, computeFeatureImportance, computeWeightedMean, HIDDEN_KEY, OFFSET_KEY, sumContributions,
  WEIGHT_DECIMALS,
} from "./rounding.js";

export const MIN_DISPLAY_ONLY_ROWS = 3; // Grid rows for columns with the role "shown", even beyond `maxRows`.
const AXIS_PADDING_RATIO = 0.06;

/**
 * Creates the grid that compares `query` with the source `entries` of `model`, with `target` amounts at `decimals`.
 * Entries outside `visibleEntries` share one column, and features beyond `maxRows` one row. Buttons call `onExclude`.
 */
export function createComparisonGrid({ model, target, query, decimals, entries, visibleEntries, maxRows, onExclude }) {
  const remainingEntries = entries.filter((entry) => !visibleEntries.includes(entry));
  const remainderColumns = remainingEntries.length ? [aggregateEntries(remainingEntries, decimals)] : [];
  const totalEntry = aggregateEntries(entries, decimals);
  const columnEntries = [...visibleEntries, ...remainderColumns, totalEntry];
  const getColumnClass = (entry) =>
    entry === totalEntry ? "total-column" : entry.source ? "source" : "aggregate-column";

  /** If `queryContent` is null, the row header also spans the query column. */
  function createRow(className, label, queryContent, createCellContent) {
    const hasQueryCell = queryContent != null;
    const queryTooltip = typeof queryContent === "string" && queryContent;
    return createElement("tr", { class: className }, [
      createElement("th", { scope: "row", colspan: !hasQueryCell && 2, title: hasQueryCell && label }, label),
      hasQueryCell && createElement("td", { class: "query", title: queryTooltip }, queryContent),
      columnEntries.map((entry) => createElement("td", { class: getColumnClass(entry) }, createCellContent(entry))),
    ]);
  }

  const createCombinedRow = (label, keys) =>
    createRow("contribution-row", label, "", (entry) => createSignedAmount(sumContributions(entry, keys), decimals));

  function createFeatureRow(name, queryContent) {
    const column = model.columns.find((modelColumn) => modelColumn.name === name) ?? { name };
    const formatFeature = (record) => formatValue(getColumnValue(record, name), column);
    return createRow("contribution-row", name, queryContent ?? formatFeature(query), (entry) => {
      const amount = entry.contributions.has(name) && createSignedAmount(entry.contributions.get(name), decimals);
      const createFeatureCell = (content) => createElement("div", { class: "feature-cell" }, content, amount);
      if (entry === totalEntry) return amount;
      if (entry.source) {
        const text = formatFeature(entry.source.features);
        return createFeatureCell(createElement(amount ? "mark" : "span", { title: text }, text));
      }
      return amount && createFeatureCell(createElement("small", null, summarizeFeature(remainingEntries, column)));
    });
  }

  function createColumnHeader(entry) {
    const title = entry.source
      ? [`Source ${entry.rank}`, createExcludeButton(entry, onExclude, "grid")]
      : `${entry === totalEntry ? "All" : "Other"} ${entry.sourceCount}`;
    const subtitle = entry.source ? entry.source.id : "weighted";
    return createElement("th", { scope: "col", class: getColumnClass(entry) }, [
      createElement("div", { class: "column-title" }, title),
      createElement("small", { title: subtitle }, subtitle),
    ]);
  }

  const featureNames = getComparedFeatureNames(model, query, entries[0].source);
  const topFeatureNames = selectTopFeatures(featureNames, entries, maxRows);
  // Include all contribution keys, since a query from the URL may spell a column name differently from the model.
  const allKeys = new Set([...featureNames, ...totalEntry.contributions.keys()]);
  const remainingKeys = [...allKeys].filter((key) => ![...topFeatureNames, OFFSET_KEY, HIDDEN_KEY].includes(key));
  const displayOnlyColumns = getColumnsByRole(model, "shown")
    .filter(({ name }) => !featureNames.includes(name))
    .slice(0, Math.max(MIN_DISPLAY_ONLY_ROWS, maxRows - topFeatureNames.length));
  const headerCells = [
    createElement("th", { scope: "col" }, createScreenReaderText("Column")),
    createElement("th", { scope: "col", class: "query" }, "Query"),
    columnEntries.map(createColumnHeader),
  ];
  const bodyRows = [
    createRow("value-row", ["Known ", target.name], null, (entry) => formatFixed(entry.value, decimals)),
    topFeatureNames.map((name) => createFeatureRow(name)),
    remainingKeys.length > 0 && createCombinedRow(formatCount(remainingKeys.length, "other column"), remainingKeys),
    totalEntry.contributions.has(HIDDEN_KEY) && createCombinedRow("Hidden columns", [HIDDEN_KEY]),
    entries.some(({ contributions }) => contributions.get(OFFSET_KEY)) && createCombinedRow("Offset", [OFFSET_KEY]),
    displayOnlyColumns.map(({ name }) => createFeatureRow(name, createElement("small", null, "not used"))),
  ];
  const footerRows = [
    createRow("subtotal", "Adjustment", null, (entry) => createSignedAmount(entry.adjustment, decimals)),
    createRow("value-row", "= Adapted value", null, (entry) => formatFixed(entry.adaptedValue, decimals)),
    createRow("weight-row", "× Weight", null, (entry) => formatWeight(entry, entries)),
    createRow("total", "= Share", null, (entry) => [
      entry !== columnEntries[0] && createElement("span", { class: "operator" }, entry === totalEntry ? "=" : "+"),
      formatFixed(entry.weightedValue, decimals),
    ]),
  ];
  return createScrollableTable("Comparison grid", { class: "comparison-grid" }, { headerCells, bodyRows, footerRows });
}

/** Summarizes `column` over `entries`: its weighted mean if numeric, else how many sources differ from the query. */
function summarizeFeature(entries, column) {
  const getFeatureValue = ({ source }) => getColumnValue(source.features, column.name);
  const numericEntries = column.kind === "number" ? entries.filter((entry) => getFeatureValue(entry) != null) : [];
  if (numericEntries.length) {
    const decimals = Math.max(0, getDecimalCount(column.max - column.min) - 1);
    const mean = computeWeightedMean(numericEntries, getFeatureValue);
    return `mean ${formatValue(Number(mean.toFixed(decimals)), column)}`;
  }
  const differingCount = entries.filter(({ contributions }) => contributions.has(column.name)).length;
  return `${differingCount} ${differingCount === 1 ? "differs" : "differ"}`;
}

/** Returns the non-id columns in both `query` and `source`. A pinned version's features may differ from `model`'s. */
function getComparedFeatureNames(model, query, source) {
  const getColumnNames = (role) => getColumnsByRole(model, role).map(({ name }) => name);
  const isCompared = (name) => Object.hasOwn(source.features, name) && Object.hasOwn(query, name);
  const candidateNames = new Set([...getColumnNames("feature"), ...Object.keys(query)]);
  return [...candidateNames].filter((name) => isCompared(name) && !getColumnNames("id").includes(name));
}

/** Returns the `maxCount` most important of `featureNames`, in their original order. */
function selectTopFeatures(featureNames, entries, maxCount) {
  const rankedFeatures = featureNames.map((name) => ({ name, importance: computeFeatureImportance(entries, name) }));
  rankedFeatures.sort((left, right) => right.importance - left.importance);
  const topNames = new Set(rankedFeatures.slice(0, maxCount).map(({ name }) => name));
  return featureNames.filter((name) => topNames.has(name));
}

/**
 * Plots each of the source `entries` of `prediction` from its value to its adapted value, with `decimals` and about
 * `tickCount` axis ticks. Entries beyond `maxRows` share the last row. Buttons call `onExclude(sourceId)`.
 */
export function createAdaptationChart({ prediction, decimals, entries, maxRows, tickCount, onExclude }) {
  const rowEntries = [...entries];
  if (entries.length > maxRows) rowEntries.push(aggregateEntries(rowEntries.splice(maxRows - 1), decimals));
  const { lower, upper } = prediction.interval ?? { lower: prediction.value, upper: prediction.value };
  const plottedValues = rowEntries.flatMap(({ value, adaptedValue }) => [value, adaptedValue]);
  const [axisMin, axisMax] = computeAxisRange([lower, upper, ...plottedValues]);
  const toPercent = (value) => (100 * (value - axisMin)) / (axisMax - axisMin);
  const scaleX = (value) => `${toPercent(value)}%`;
  const maxWeight = Math.max(...entries.map(({ unrounded }) => unrounded.weight));
  const bandWidth = `${toPercent(upper) - toPercent(lower)}%`;
  const predictionX = scaleX(prediction.value);

  function createPlot({ value, adaptedValue, adjustment, source }) {
    const radius = source ? 2.5 + 3 * Math.sqrt(source.weight / maxWeight) : 4;
    const [startX, endX] = [value, adaptedValue].map(scaleX);
    return createSvgElement("svg", { class: `adaptation-plot ${getSignClass(adjustment)}`, "aria-hidden": "true" }, [
      createSvgElement("rect", { class: "interval-band", x: scaleX(lower), width: bandWidth, height: "100%" }),
      createSvgElement("line", { class: "prediction-line", x1: predictionX, x2: predictionX, y2: "100%" }),
      createSvgElement("line", { class: "adjustment-line", x1: startX, x2: endX, y1: "50%", y2: "50%" }),
      createSvgElement("circle", { class: "source-marker", cx: startX, cy: "50%", r: 3 }),
      createSvgElement("circle", { class: "adapted-marker", cx: endX, cy: "50%", r: radius }),
    ]);
  }

  function createRow(entry, label) {
    const createCell = (content, className) => createElement("td", { class: className }, content);
    return createElement("tr", null, [
      createElement("th", { scope: "row" }, label),
      createCell(createPlot(entry), "plot-cell"),
      createCell(formatFixed(entry.value, decimals), "mobile-hidden"),
      createCell(createSignedAmount(entry.adjustment, decimals), "mobile-hidden"),
      createCell(formatFixed(entry.adaptedValue, decimals)),
      createCell(formatWeight(entry, entries), "mobile-hidden"),
      createCell(formatFixed(entry.weightedValue, decimals), "mobile-hidden"),
      createCell(entry.source && createExcludeButton(entry, onExclude, "chart"), "action-cell"),
    ]);
  }

  function createRowLabel({ source, rank, sourceCount }) {
    if (!source) return `Other ${sourceCount}`;
    const idLabel = createElement("small", { class: "mobile-hidden", title: source.id }, source.id);
    return [createElement("b", null, rank), idLabel];
  }

  const createTickLabel = ([value, label]) => createSvgElement("text", { x: scaleX(value), y: "70%" }, label);
  const tickLabels = computeAxisTicks(axisMin, axisMax, tickCount).map(createTickLabel);
  const axis = createSvgElement("svg", { class: "adaptation-plot", "aria-hidden": "true" }, tickLabels);
  const headerCells = [
    ["Source"],
    [[createScreenReaderText("Movement"), axis], "plot-cell"],
    ["Known", "mobile-hidden"],
    ["Adjustment", "mobile-hidden"],
    ["Adapted"],
    ["Weight", "mobile-hidden"],
    ["Share", "mobile-hidden"],
    [createScreenReaderText("Exclude"), "action-cell"],
  ].map(([content, className]) => createElement("th", { scope: "col", class: className }, content));
  const bodyRows = rowEntries.map((entry) => createRow(entry, createRowLabel(entry)));
  const footerRows = [createRow(aggregateEntries(entries, decimals), `All ${entries.length}`)];
  return createScrollableTable("Sources", { class: "adaptation-chart" }, { headerCells, bodyRows, footerRows });
}

function computeAxisRange(values) {
  const [min, max] = [Math.min(...values), Math.max(...values)];
  const padding = AXIS_PADDING_RATIO * (max - min || Math.abs(max) || 1);
  return [min - padding, max + padding];
}

const getSignClass = (amount) => (amount > 0 ? "positive" : amount < 0 ? "negative" : "");

function createSignedAmount(amount, decimals) {
  const text = formatFixed(amount, decimals, { signDisplay: "exceptZero" });
  const hasNonZeroDigit = /[1-9]/.test(text);
  return createElement("span", { class: `signed-amount ${hasNonZeroDigit ? getSignClass(amount) : ""}` }, text);
}

/** Formats `weight` as a percentage, or as a fraction such as 1/3 if rounding would make equal weights differ. */
function formatWeight({ weight, sourceCount = 1 }, allEntries) {
  const isUniform = allEntries.every(({ unrounded }) => unrounded.weight === allEntries[0].unrounded.weight);
  const hasRoundingError = 10 ** WEIGHT_DECIMALS % allEntries.length !== 0;
  if (isUniform && hasRoundingError && sourceCount < allEntries.length) return `${sourceCount}/${allEntries.length}`;
  return `${formatFixed(100 * weight, WEIGHT_DECIMALS - 2).replace(/\.0+$/, "")}%`;
}

function createExcludeButton({ source, rank }, onExclude, focusKeyPrefix) {
  const attributes = { "aria-label": `Exclude source ${rank}`, "data-focus-key": `${focusKeyPrefix} ${rank}` };
  return createButton("×", () => onExclude(source.id), "icon-button", { title: "Exclude this source", ...attributes });
}
