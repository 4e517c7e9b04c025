// Study spec form: the fields of each study kind, and the codecs between input text and spec values.
import {
  createCheckboxGroup, createDisclosure, createElement, createField, createFieldGrid, createHint, parseNumberOrText,
} from "../shell/index.js";

const RANGE_PATTERN = /^(\S+)\s+to\s+(\S+)(?:\s+by\s+(\S+))?$/i;
const LEVELS_HELP = "Write levels as “1, 2, 5” or “2 to 402 by 10”";

const parseList = (text) => (text.match(/[^\s,;]+/g) ?? []).map((token) => parseNumberOrText(token));

/** Factor levels: a list ("1, 2, 5") or a range ("2 to 402 by 10"). The server validates non-numeric tokens. */
const LEVELS_CODEC = {
  parseText(text) {
    const rangeTokens = text.match(RANGE_PATTERN)?.slice(1) ?? [];
    const [min, max, step] = rangeTokens.map((token) => parseNumberOrText(token ?? "1"));
    return min == null ? parseList(text) : { min, max, step };
  },
  formatValue(levels) {
    if (Array.isArray(levels)) return levels.join(", ");
    return `${levels.min} to ${levels.max}${levels.step === 1 ? "" : ` by ${levels.step}`}`;
  },
};

/** Hidden layer sizes in the CLI's notation, with semicolons between networks: "50,30; 20,10" is two networks. */
const LAYERS_CODEC = {
  parseText: (text) => text.match(/[^;\s][^;]*/g)?.map(parseList) ?? [],
  formatValue: (networks) => networks.map((layerSizes) => layerSizes.join(",")).join("; "),
};

const SCALAR_CODEC = { parseText: parseNumberOrText, formatValue: String };

// `path` is the field's dotted key in the spec, and `placeholder` shows the server's default.
const COMMON_FIELDS = [
  { path: "seeds", label: "Seeds", codec: LEVELS_CODEC, placeholder: "1" },
  { path: "sample", label: "Rows to sample", codec: SCALAR_CODEC, placeholder: "all" },
];

export const STUDY_KINDS = {
  factorial: {
    title: "Factorial",
    hint: `Crosses each method with the levels of every factor. ${LEVELS_HELP}, and two networks as “50,30; 20,10”.`,
    checkboxField: { key: "methods", label: "Methods", defaultValues: ["base", "difference", "difference_context"] },
    textFields: [
      { path: "test_size", label: "Test size", codec: LEVELS_CODEC, placeholder: "0.2" },
      { path: "epochs", label: "Epochs", codec: LEVELS_CODEC, placeholder: "1, 2, 5, 10, 20, 50, 100" },
      { path: "ntr", label: "Sources in training (ntr)", codec: LEVELS_CODEC, placeholder: "3" },
      { path: "nte", label: "Sources per query (nte)", codec: LEVELS_CODEC, placeholder: "1, 3, 5" },
      { path: "hidden", label: "Hidden layers", codec: LAYERS_CODEC, placeholder: "50,30" },
      { path: "effort", label: "Effort of twin", codec: LEVELS_CODEC, placeholder: "1" },
      { path: "restarts", label: "Restarts", codec: SCALAR_CODEC, placeholder: "1" },
      ...COMMON_FIELDS,
    ],
  },
  learning_curve: {
    title: "Learning curve",
    hint: `Measures the error at growing numbers of rows, under noise, binning or fewer dimensions. ${LEVELS_HELP}.`,
    checkboxField: { key: "learners", label: "Learners", defaultValues: ["linear_svm"] },
    textFields: [
      { path: "folds", label: "Folds", codec: SCALAR_CODEC, placeholder: "5" },
      { path: "anchors", label: "Training sizes", codec: LEVELS_CODEC, placeholder: "16, 23, 32, …" },
      { path: "noise.levels", label: "Noise levels", codec: LEVELS_CODEC, placeholder: "none" },
      { path: "noise.distribution", label: "Noise distribution", codec: LEVELS_CODEC, placeholder: "normal" },
      { path: "binning.features", label: "Binned features", codec: LEVELS_CODEC, placeholder: "none" },
      { path: "binning.bins", label: "Bins", codec: SCALAR_CODEC, placeholder: "10" },
      { path: "components", label: "Principal components", codec: LEVELS_CODEC, placeholder: "no PCA" },
      { path: "two_classes", label: "Two classes, split at", codec: SCALAR_CODEC, placeholder: "no split" },
      ...COMMON_FIELDS,
    ],
  },
};

/** Creates the fields for the study `kind`, with checkboxes from `formChoices` and initial values from `preset`. */
export function createSpecForm(kind, formChoices, preset = {}) {
  const { hint, checkboxField, textFields } = STUDY_KINDS[kind];
  const checkedValues = preset[checkboxField.key] ?? checkboxField.defaultValues;
  const checkboxGroup = createCheckboxGroup(checkboxField.label, formChoices[checkboxField.key], checkedValues);
  const fields = textFields.map(({ path, label, codec, placeholder }) => {
    const [key, nestedKey] = path.split(".");
    const presetValue = nestedKey ? preset[key]?.[nestedKey] : preset[key];
    const value = presetValue == null ? "" : codec.formatValue(presetValue);
    return { key, nestedKey, label, codec, input: createElement("input", { placeholder, autocomplete: "off", value }) };
  });
  const fieldKeys = ["kind", "target", checkboxField.key, ...fields.map(({ key }) => key)];
  // Preset keys that have no field are edited as JSON.
  const extraEntries = Object.entries(preset).filter(([key]) => !fieldKeys.includes(key));
  const extraJson = extraEntries.length > 0 && JSON.stringify(Object.fromEntries(extraEntries));
  const jsonTextArea = createElement("textarea", { rows: 3, spellcheck: "false" }, extraJson);
  const jsonField = createField("As JSON", jsonTextArea, 'Any other key of a spec, such as {"ignore": ["id"]}.');
  const jsonDisclosure = createDisclosure("Other settings", jsonField);
  jsonDisclosure.open = extraEntries.length > 0;

  function getSpec() {
    const spec = { kind, [checkboxField.key]: checkboxGroup.getCheckedValues() };
    for (const { key, nestedKey, codec, input } of fields) {
      const text = input.value.trim();
      if (!text) continue;
      const value = codec.parseText(text);
      spec[key] = nestedKey ? { ...spec[key], [nestedKey]: value } : value;
    }
    try {
      return { ...spec, ...JSON.parse(jsonTextArea.value.trim() || "{}") };
    } catch (error) {
      throw new Error(`The other settings are not JSON: ${error.message}.`, { cause: error });
    }
  }

  const hintElement = createHint(`${hint} An empty field takes its default.`);
  const fieldGrid = createFieldGrid(checkboxGroup.element, fields.map(({ label, input }) => createField(label, input)));
  return { elements: [hintElement, fieldGrid, jsonDisclosure], getSpec };
}
