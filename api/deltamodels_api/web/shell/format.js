// Formatting and parsing of numbers and times. Number formats match those in the server's messages.
const numberFormatCache = new Map();

function formatNumber(number, options) {
  const cacheKey = JSON.stringify(options);
  if (!numberFormatCache.has(cacheKey)) {
    numberFormatCache.set(cacheKey, new Intl.NumberFormat("en-US", { signDisplay: "negative", ...options }));
  }
  return numberFormatCache.get(cacheKey).format(number).replace("-", "−");
}

/** Formats `number` with exactly `decimals` fraction digits and further Intl `options`. Null becomes a dash. */
export function formatFixed(number, decimals, options) {
  if (number == null) return "–";
  return formatNumber(number, { minimumFractionDigits: decimals, maximumFractionDigits: decimals, ...options });
}

/** Formats `count` followed by `noun`, pluralized unless `count` is 1. */
export const formatCount = (count, noun) => `${formatFixed(count, 0)} ${noun}${count === 1 ? "" : "s"}`;

/** Returns the number of decimals that gives four significant digits to values of the order of `magnitude`. */
export const getDecimalCount = (magnitude) =>
  magnitude > 0 ? Math.min(20, Math.max(0, 3 - Math.floor(Math.log10(magnitude)))) : 0;

/** Formats a table `value` of a column with the given `role` and `max`. */
export function formatValue(value, { role, max } = {}) {
  if (value == null) return "–";
  if (typeof value === "boolean") return value ? "yes" : "no";
  if (typeof value !== "number") return String(value);
  if (Math.abs(value) >= 1e6) return formatNumber(value, { maximumFractionDigits: 2 });
  // Four-digit numbers may be years, so group their digits only in the target column or when `max` has five digits.
  return formatNumber(value, { useGrouping: role === "target" || max >= 1e4 || "min2", maximumSignificantDigits: 8 });
}

/** Formats the `min` and `max` of `column` as a range. */
export const formatRange = (column) => `${formatValue(column.min, column)} to ${formatValue(column.max, column)}`;

/** Adds `unit` to `numberText`: a currency symbol as a prefix after the sign, any other unit as a suffix. */
export function addUnit(numberText, unit) {
  if (!unit) return numberText;
  return /^\p{Sc}$/u.test(unit) ? numberText.replace(/^−?/, (sign) => sign + unit) : `${numberText} ${unit}`;
}

/** Formats `timestamp` (an ISO 8601 string or epoch milliseconds) in the local time zone. */
export const formatDateTime = (timestamp) =>
  new Date(timestamp).toLocaleString("en-GB", { dateStyle: "medium", timeStyle: "short" });

/** Formats a duration of `seconds` in seconds, minutes or hours. */
export function formatDuration(seconds) {
  if (seconds < 90) return `${Math.ceil(seconds)} s`;
  return seconds < 5400 ? `${Math.round(seconds / 60)} min` : `${formatFixed(seconds / 3600, 1)} h`;
}

/** Returns about `tickCount` (at least two) `[value, label]` axis ticks at round numbers between `min` and `max`. */
export function computeAxisTicks(min, max, tickCount) {
  const minStep = (max - min) / tickCount;
  const powerOfTen = 10 ** Math.floor(Math.log10(minStep));
  const step = [1, 2, 5, 10].find((factor) => factor * powerOfTen >= minStep) * powerOfTen;
  const firstMultiple = Math.ceil(min / step);
  const length = Math.floor(max / step) - firstMultiple + 1;
  const values = Array.from({ length }, (_, index) => (firstMultiple + index) * step);
  if (values.length < 2) return computeAxisTicks(min, max, tickCount + 1);
  const options = { notation: Math.max(-min, max) < 1e4 ? "standard" : "compact", maximumSignificantDigits: 8 };
  return values.map((value) => [value, formatNumber(value, options)]);
}

/** Parses `text` as a number with `decimalSeparator`. Blank text gives null; other text is left to the server. */
export function parseNumberOrText(text, decimalSeparator = ".") {
  const trimmedText = text.trim().replace(/^−/, "-");
  if (!trimmedText) return null;
  const literal = trimmedText.replace(decimalSeparator, ".");
  const isNumeric = /^[-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?$/i.test(literal) && Number.isFinite(Number(literal));
  const mayHaveGroupSeparator = decimalSeparator === "," && trimmedText.includes(".");
  return isNumeric && !mayHaveGroupSeparator ? Number(literal) : trimmedText;
}
