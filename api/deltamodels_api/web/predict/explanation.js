// Explanation view: fits the comparison grid and the adaptation chart to the screen width or to one printed page.
import {
  createButton, createCard, createDescriptionList, createElement, createHint, createPaginationButton, createToolbar,
  formatCount, getColumnsByRole, getColumnValue, setChildren,
} from "../shell/index.js";
import { buildSourceEntries } from "./rounding.js";
import { createAdaptationChart, createComparisonGrid, MIN_DISPLAY_ONLY_ROWS } from "./source_tables.js";

const MAX_COLLAPSED_FEATURE_ROWS = 22;
const PRINT_ROW_BUDGET = 21;
const PRINT_ROWS_PER_WARNING = 3;
const SOURCE_COLUMN_WIDTH_PX = 140;
const FIXED_COLUMNS_WIDTH_PX = 380;

/** Creates the view for `model`. Exclude buttons call `onExclude(sourceId)`, and `signal` removes its listeners. */
export function createExplanationView(model, onExclude, signal) {
  const element = createElement("div", { class: "explanation stack" });
  const features = getColumnsByRole(model, "feature");
  const state = { result: null, sourceOffset: 0, isExpanded: false };
  let measuredWidth = 0;
  let sourceColumnCount = 1;

  /** Removes source columns until the grid no longer overflows, so that the totals column stays visible. */
  function renderForScreen() {
    if (measuredWidth !== element.clientWidth) {
      measuredWidth = element.clientWidth;
      sourceColumnCount = Math.max(1, Math.floor((measuredWidth - FIXED_COLUMNS_WIDTH_PX) / SOURCE_COLUMN_WIDTH_PX));
    }
    renderLayout({
      offset: state.sourceOffset,
      maxSourceColumns: sourceColumnCount,
      maxFeatureRows: state.isExpanded ? Infinity : MAX_COLLAPSED_FEATURE_ROWS,
      maxChartRows: Infinity,
      tickCount: measuredWidth < 700 ? 3 : 6,
    });
    const gridContainer = element.querySelector(".scroll-container");
    if (sourceColumnCount > 1 && gridContainer?.scrollWidth > gridContainer?.clientWidth) {
      sourceColumnCount -= 1;
      renderForScreen();
    }
  }

  /** Limits the feature rows to the part of `PRINT_ROW_BUDGET` that warnings and display-only columns do not use. */
  function renderForPrint({ prediction, query }) {
    const warningRowCount = PRINT_ROWS_PER_WARNING * prediction.warnings.length;
    const displayOnlyRowCount = Math.min(MIN_DISPLAY_ONLY_ROWS, getColumnsByRole(model, "shown").length);
    const maxFeatureRows = Math.max(1, PRINT_ROW_BUDGET - warningRowCount - displayOnlyRowCount);
    const hasLongValues = features.some(({ name }) => String(getColumnValue(query, name)).length > 10);
    renderLayout({ maxSourceColumns: hasLongValues ? 3 : 4, maxFeatureRows, maxChartRows: 10, tickCount: 5 });
  }

  function renderLayout(layout) {
    const { result } = state;
    if (!result) return setChildren(element);
    if (!result.prediction.sources.length) return setChildren(element, createNoSourcesCard(result.query));
    const entries = buildSourceEntries(result.prediction, result.decimals);
    setChildren(element, createGridCard(result, entries, layout), createChartCard(result, entries, layout));
  }

  function createGridCard(result, entries, { offset = 0, maxSourceColumns, maxFeatureRows }) {
    const sourceCount = entries.length;
    // An aggregate of one source would use a column too, so show that source instead.
    const pageSize = sourceCount === maxSourceColumns + 1 ? sourceCount : maxSourceColumns;
    const startIndex = offset >= sourceCount || pageSize >= sourceCount ? 0 : offset;
    const visibleEntries = entries.slice(startIndex, startIndex + pageSize);
    const toggleLabel = state.isExpanded ? "Fewer columns" : `All ${features.length} columns`;
    const toggleRows = () => updateState({ isExpanded: !state.isExpanded });
    const toggleButton = createButton(toggleLabel, toggleRows, "text-button", { "data-focus-key": "columns" });
    return createCard(null, [
      createToolbar(
        createElement("h2", null, "Comparison grid"),
        features.length > MAX_COLLAPSED_FEATURE_ROWS && toggleButton,
        sourceCount > pageSize && createPagination(startIndex, pageSize, sourceCount),
      ),
      createComparisonGrid({ ...result, model, entries, visibleEntries, maxRows: maxFeatureRows, onExclude }),
      createHint(
        "A ",
        createElement("mark", null, "marked"),
        " value differs from the query’s, and the amount with it is what that difference is worth. ",
        "Each column adds up downwards, and the shares add up to the prediction.",
        pageSize < sourceCount && " Other is the weighted mean of the sources that have no column of their own.",
      ),
    ]);
  }

  function createChartCard(result, entries, { maxChartRows, tickCount }) {
    return createCard("From known to adapted value", [
      createAdaptationChart({ ...result, entries, maxRows: maxChartRows, tickCount, onExclude }),
      createHint(
        "Each source moves from its known value (ring) to its adapted value (dot, larger with more weight). ",
        `The line is the prediction${result.prediction.interval ? " and the band its interval" : ""}.`,
      ),
    ]);
  }

  function createPagination(startIndex, pageSize, sourceCount) {
    function createPageButton(ariaLabel, label, targetIndex) {
      const isEnabled = targetIndex !== startIndex && targetIndex < sourceCount;
      const onClick = () => updateState({ sourceOffset: targetIndex });
      return createPaginationButton({ label, ariaLabel, className: "icon-button outlined", isEnabled, onClick });
    }
    const endIndex = Math.min(startIndex + pageSize, sourceCount);
    const rankRange = endIndex > startIndex + 1 ? `${startIndex + 1}–${endIndex}` : endIndex;
    return [
      createElement("span", { class: "hint" }, `${rankRange} of ${formatCount(sourceCount, "source")}`),
      createPageButton("Nearer sources", "‹", Math.max(0, startIndex - pageSize)),
      createPageButton("Further sources", "›", startIndex + pageSize),
    ];
  }

  function updateState(changes) {
    Object.assign(state, changes);
    renderForScreen();
  }

  const handleResize = () => element.clientWidth !== measuredWidth && renderForScreen();
  const resizeObserver = new ResizeObserver(() => requestAnimationFrame(handleResize));
  resizeObserver.observe(element);
  signal.addEventListener("abort", () => resizeObserver.disconnect());
  addEventListener("beforeprint", () => state.result && renderForPrint(state.result), { signal });
  addEventListener("afterprint", renderForScreen, { signal });
  return { element, setResult: (result) => updateState({ result }) };
}

function createNoSourcesCard(query) {
  const hint = "This method predicts straight from the query and uses no cases. " +
    "Choose another to see a comparison grid.";
  return createCard("No sources", createHint(hint), createDescriptionList(Object.entries(query)));
}
