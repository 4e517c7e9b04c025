// Entry point: renders the page for the current route and sets up the header's controls.
import { createCasesPage } from "./cases/page.js";
import { createPredictPage } from "./predict/page.js";
import {
  captureFocus, createButton, createElement, createEmptyState, createField, createLink, createLoadingIndicator,
  getCurrentRoute, reloadRoute, setApiKey, showDialog,
} from "./shell/index.js";
import { createStudiesPage } from "./studies/page.js";
import { createStudyPage } from "./studies/study_page.js";
import { createModelPage } from "./train/model_page.js";
import { createTrainingJobPage, createTrainPage } from "./train/page.js";

const THEME_STORAGE_KEY = "deltamodels-theme";

// `createPage({ name, parameters, signal })` resolves to the page's root element. `signal` aborts on navigation.
const PAGES = new Map([
  ["predict", { tab: "Predict", createPage: createPredictPage }],
  ["train", { tab: "Train", createPage: createTrainPage }],
  ["training", { tab: "Train", createPage: createTrainingJobPage }],
  ["model", { tab: "Train", createPage: createModelPage }],
  ["studies", { tab: "Studies", createPage: createStudiesPage }],
  ["study", { tab: "Studies", createPage: createStudyPage }],
  ["cases", { tab: "Cases", createPage: createCasesPage }],
]);

const mainElement = document.querySelector("main");
let pageController;

async function renderCurrentRoute() {
  const isInitialRender = !pageController;
  pageController?.abort();
  pageController = new AbortController();
  const { signal } = pageController;
  const route = getCurrentRoute();
  const page = PAGES.get(route.page || "predict");
  for (const link of document.querySelectorAll("nav a")) {
    link.ariaCurrent = link.textContent === page?.tab ? "page" : null;
  }
  for (const dialog of document.querySelectorAll("dialog")) dialog.close();
  document.title = [route.name, page?.tab, "deltamodels"].filter(Boolean).join(" · ");
  const findFocusTarget = captureFocus(mainElement);
  mainElement.replaceChildren(createLoadingIndicator());
  const content = page ? await page.createPage({ ...route, signal }).catch(createErrorPage) : createNotFoundPage();
  if (signal.aborted) return;
  mainElement.replaceChildren(content);
  if (isInitialRender || document.querySelector("dialog")) return;
  (findFocusTarget() ?? mainElement).focus({ preventScroll: true });
}

function createErrorPage({ status, message }) {
  if (status === 401 || status === 403) {
    const title = status === 401 ? "API key required" : "Permission denied";
    return createEmptyState(title, message, createButton("Enter a key", showApiKeyDialog, "primary"));
  }
  return createEmptyState("The page failed to load", message, createButton("Try again", reloadRoute, "primary"));
}

const createNotFoundPage = () =>
  createEmptyState("Page not found", "The URL may be truncated.", createLink("Go to Predict", "#/predict"));

async function showApiKeyDialog() {
  const attributes = { type: "password", autocomplete: "off", pattern: "\\s*[!-~]*\\s*", autofocus: true };
  const keyInput = createElement("input", attributes);
  const isSubmitted = await showDialog({
    title: "API key",
    content: createField("Key", keyInput, "Kept in this tab until you close it. Leave it empty to remove the key."),
    submitLabel: "Use key",
    onSubmit: () => setApiKey(keyInput.value.trim()),
  });
  if (isSubmitted) reloadRoute();
}

/** Follows the system's colour scheme unless `toggleButton` has stored an override in localStorage. */
function initializeThemeToggle(toggleButton) {
  const darkSchemeQuery = matchMedia("(prefers-color-scheme: dark)");
  const getSystemTheme = () => (darkSchemeQuery.matches ? "dark" : "light");
  const getStoredTheme = () => localStorage.getItem(THEME_STORAGE_KEY);
  const getInactiveTheme = () => ((getStoredTheme() ?? getSystemTheme()) === "dark" ? "light" : "dark");

  function applyTheme() {
    document.documentElement.dataset.theme = getStoredTheme() ?? "";
    toggleButton.textContent = getInactiveTheme() === "dark" ? "Dark" : "Light";
  }

  toggleButton.addEventListener("click", () => {
    if (getInactiveTheme() === getSystemTheme()) localStorage.removeItem(THEME_STORAGE_KEY);
    else localStorage.setItem(THEME_STORAGE_KEY, getInactiveTheme());
    applyTheme();
  });
  darkSchemeQuery.addEventListener("change", applyTheme);
  applyTheme();
}

document.querySelector("#skip-link").addEventListener("click", () => mainElement.focus());
document.querySelector("#api-key-button").addEventListener("click", showApiKeyDialog);
initializeThemeToggle(document.querySelector("#theme-toggle"));
// Prevent the browser from navigating to a file that is dropped outside a drop zone.
for (const eventType of ["dragover", "drop"]) {
  addEventListener(eventType, (event) => event.dataTransfer.types.includes("Files") && event.preventDefault());
}
addEventListener("hashchange", renderCurrentRoute);
renderCurrentRoute();
