// HTTP client for the REST API. URLs are relative, so the page also works behind a reverse proxy's path prefix.
import { createElement } from "./dom.js";
import { buildQueryString } from "./router.js";

const API_KEY_STORAGE_KEY = "deltamodels-key";
const OBJECT_URL_LIFETIME_MS = 60_000;

/** A failed request. `status` is the HTTP status (0 for a network error) and `problem` holds the problem details. */
class ApiError extends Error {
  constructor(status, problem) {
    // Requests carry one query or case, so prefer its row errors to `problem.detail`, which has a "Query 0" prefix.
    const rowErrors = problem.errors?.filter(({ query }) => query === 0) ?? [];
    super(rowErrors.map(({ cause }) => cause).join(" ") || problem.detail);
    this.status = status;
    this.problem = problem;
  }
}

/** Stores `apiKey` in sessionStorage as the bearer token for later requests. An empty string disables it. */
export const setApiKey = (apiKey) => sessionStorage.setItem(API_KEY_STORAGE_KEY, apiKey);

/** Template tag that joins the literal `strings` with the percent-encoded path `segments`. */
export function encodePath(strings, ...segments) {
  // Browsers normalize dot segments even when they are percent-encoded, which would select a different route.
  const dotSegment = segments.find((segment) => segment === "." || segment === "..");
  if (dotSegment) throw new Error(`A browser cannot put "${dotSegment}" into an address.`);
  return String.raw({ raw: strings }, ...segments.map(encodeURIComponent));
}

/** Sends a `method` request to `url` with query `parameters` and a `json` or `file` body, until `signal` aborts. */
export async function sendRequest(method, url, { json, file, parameters = {}, signal } = {}) {
  const apiKey = sessionStorage.getItem(API_KEY_STORAGE_KEY);
  const headers = {};
  if (apiKey) headers.Authorization = `Bearer ${apiKey}`;
  if (json || file) headers["Content-Type"] = file ? "application/octet-stream" : "application/json";
  const body = file ?? JSON.stringify(json);
  const response = await fetch(url + buildQueryString(parameters), { method, headers, body, signal }).catch((error) => {
    if (signal?.aborted) throw error;
    const causes = file ? "it is not running, or the file has changed since it was chosen" : "it may not be running";
    throw new ApiError(0, { detail: `The request failed: ${causes}.` });
  });
  if (response.ok) return response;
  const problem = await response.json().catch(() => ({}));
  throw new ApiError(response.status, { detail: `The server returned status ${response.status}.`, ...problem });
}

/** Sends a GET request to `url` and parses the JSON response. `options` are those of `sendRequest`. */
export const fetchJson = async (url, options) => (await sendRequest("GET", url, options)).json();

/** Posts `json` to `url` and parses the JSON response. `options` are those of `sendRequest`. */
export const postJson = async (url, json, options) => (await sendRequest("POST", url, { json, ...options })).json();

/** Fetches the values that the forms offer: `methods`, `learners`, `kinds`, `roles` and `max_nte`. */
export const fetchFormChoices = () => fetchJson("web/choices.json");

/** Rejection handler for optional data: returns null if `error` has status 403, and rethrows it otherwise. */
export function ignoreForbiddenError(error) {
  if (error.status !== 403) throw error;
  return null;
}

/** Downloads `url` as `fileName`. Uses fetch because a plain link cannot send the Authorization header. */
export const downloadFile = async (url, fileName) => saveBlob(await (await sendRequest("GET", url)).blob(), fileName);

/** Starts a browser download of `blob` as `fileName`. */
export function saveBlob(blob, fileName) {
  const objectUrl = URL.createObjectURL(blob);
  createElement("a", { href: objectUrl, download: fileName }).click();
  setTimeout(() => URL.revokeObjectURL(objectUrl), OBJECT_URL_LIFETIME_MS);
}

/** Wraps `task(signal)` so that a new run or `pageSignal` aborts the previous run. Other failures call `onError`. */
export function createRestartableTask(pageSignal, task, onError) {
  let controller;
  return async () => {
    controller?.abort();
    controller = new AbortController();
    const signal = AbortSignal.any([pageSignal, controller.signal]);
    try {
      await task(signal);
    } catch (error) {
      if (!signal.aborted) onError(error);
    }
  };
}

/** Resolves after `milliseconds`. */
export const sleep = (milliseconds) => new Promise((resolve) => setTimeout(resolve, milliseconds));
