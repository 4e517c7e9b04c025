// Rounds a prediction's terms so that the displayed numbers sum exactly to their displayed totals.
// An entry describes one source (it has `source` and `rank`) or an aggregate of sources (it has `sourceCount`).
// Its rounded fields are `value`, `contributions` (a Map by column name), `adjustment`, `adaptedValue`, `weight` and
// `weightedValue`. `unrounded` holds the values before rounding.
import { getDecimalCount } from "../shell/index.js";

export const WEIGHT_DECIMALS = 5; // With fewer, the displayed weight × adapted value differs from the weighted value.
export const OFFSET_KEY = Symbol("offset");
export const HIDDEN_KEY = "(hidden)"; // The API's key for the combined contribution of all hidden columns.

const computeSum = (numbers) => numbers.reduce((total, number) => total + number, 0);

const roundNumber = (number, decimals) => Math.round(number * 10 ** decimals) / 10 ** decimals;

/** Rounds `terms` to `decimals` so that they sum to `total`, by the largest remainder method. Zeros stay zero. */
function roundPreservingSum(terms, total, decimals) {
  const scale = 10 ** decimals;
  const scaledTerms = terms.map((term) => term * scale);
  const roundedTerms = scaledTerms.map(Math.round);
  const deficit = Math.round(total * scale) - computeSum(roundedTerms);
  const step = Math.sign(deficit);
  const getRemainder = (index) => step * (scaledTerms[index] - roundedTerms[index]);
  const indices = [...terms.keys()].filter((index) => terms[index] !== 0);
  indices.sort((left, right) => getRemainder(right) - getRemainder(left));
  for (const index of indices.slice(0, Math.abs(deficit))) roundedTerms[index] += step;
  return roundedTerms.map((term) => term / scale);
}

function roundAdaptation(unrounded, decimals) {
  const value = roundNumber(unrounded.value, decimals);
  const adaptedValue = roundNumber(unrounded.adaptedValue, decimals);
  const adjustment = adaptedValue - value;
  const amounts = roundPreservingSum([...unrounded.contributions.values()], adjustment, decimals);
  const contributions = new Map([...unrounded.contributions.keys()].map((key, index) => [key, amounts[index]]));
  return { unrounded, value, adaptedValue, adjustment, contributions };
}

/** Returns the decimals to display for the largest value in `prediction`, or for the range of `target` if smaller. */
export function getPredictionDecimals(prediction, target) {
  const maxMagnitude = Math.max(Math.abs(prediction.value), ...prediction.sources.map(({ value }) => Math.abs(value)));
  return getDecimalCount(Math.min(maxMagnitude || Infinity, target.max - target.min || maxMagnitude));
}

/** Returns one entry for each source of `prediction`, rounded to `decimals`. */
export function buildSourceEntries(prediction, decimals) {
  const { sources } = prediction;
  const weights = roundPreservingSum(sources.map(({ weight }) => weight), 1, WEIGHT_DECIMALS);
  const unroundedWeightedValues = sources.map((source) => source.weight * source.adapted_value);
  const weightedValues = roundPreservingSum(unroundedWeightedValues, prediction.value, decimals);
  return sources.map((source, index) => {
    const contributions = new Map([...Object.entries(source.contributions ?? {}), [OFFSET_KEY, source.offset ?? 0]]);
    const unrounded = { value: source.value, adaptedValue: source.adapted_value, weight: source.weight, contributions };
    const adaptation = roundAdaptation(unrounded, decimals);
    return { ...adaptation, source, rank: index + 1, weight: weights[index], weightedValue: weightedValues[index] };
  });
}

/** Returns the aggregate entry for the weighted mean of the source `entries`, rounded to `decimals`. */
export function aggregateEntries(entries, decimals) {
  const computeMean = (getValue) => computeWeightedMean(entries, ({ unrounded }) => getValue(unrounded));
  const computeMeanContribution = (key) => computeMean((unrounded) => getContribution(unrounded, key));
  const keys = new Set(entries.flatMap(({ contributions }) => [...contributions.keys()]));
  const means = {
    value: computeMean(({ value }) => value),
    adaptedValue: computeMean(({ adaptedValue }) => adaptedValue),
    contributions: new Map([...keys].map((key) => [key, computeMeanContribution(key)])),
  };
  return {
    ...roundAdaptation(means, decimals),
    sourceCount: entries.length,
    weight: computeSum(entries.map(({ weight }) => weight)),
    weightedValue: computeSum(entries.map(({ weightedValue }) => weightedValue)),
  };
}

/** Returns the weighted mean of `getValue(entry)` over `entries`, or the unweighted mean if all weights are zero. */
export function computeWeightedMean(entries, getValue) {
  const totalWeight = computeSum(entries.map(({ unrounded }) => unrounded.weight));
  const normalizeWeight = ({ unrounded }) => (totalWeight ? unrounded.weight / totalWeight : 1 / entries.length);
  return computeSum(entries.map((entry) => getValue(entry) * normalizeWeight(entry)));
}

/** Returns the weighted sum over `entries` of the absolute contribution of the feature `featureName`. */
export const computeFeatureImportance = (entries, featureName) =>
  computeSum(entries.map(({ unrounded }) => unrounded.weight * Math.abs(getContribution(unrounded, featureName))));

/** Returns the sum of the rounded contributions of `entry` for `keys`. */
export const sumContributions = (entry, keys) => computeSum(keys.map((key) => getContribution(entry, key)));

const getContribution = ({ contributions }, key) => contributions.get(key) ?? 0;
