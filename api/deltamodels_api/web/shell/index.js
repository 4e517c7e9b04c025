// Re-exports the modules that all pages share.
export * from "./api.js";
export * from "./components.js";
export * from "./dom.js";
export * from "./format.js";
export * from "./jobs.js";
export * from "./models.js";
export * from "./router.js";
export * from "./uploads.js";
