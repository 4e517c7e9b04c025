// Hash routing: #/page/name?parameters. Browsers do not send the fragment, so linked queries stay out of server logs.

/** Builds the URL fragment for `page`, an optional resource `name` and query `parameters`. */
export const buildRouteUrl = (page, name, parameters = {}) =>
  `#/${page}${name ? `/${encodeURIComponent(name)}` : ""}${buildQueryString(parameters)}`;

/** Serializes `parameters` and omits empty values: { a: 1, b: [2, 3], c: null } becomes "?a=1&b=2&b=3". */
export function buildQueryString(parameters) {
  const entries = Object.entries(parameters).flatMap(([name, values]) => [values].flat().map((value) => [name, value]));
  const queryString = String(new URLSearchParams(entries.filter(([, value]) => value != null && value !== "")));
  return queryString && `?${queryString}`;
}

/** Parses the URL fragment into `{ page, name, parameters }`. */
export function getCurrentRoute() {
  const [, page, name, queryString] = location.hash.match(/^#?\/?([^/?]*)\/?([^?]*)(.*)$/);
  return { page, name, parameters: new URLSearchParams(queryString) };
}

/** Navigates to `route` (the arguments of `buildRouteUrl`) and adds a history entry. */
export const navigateToRoute = (...route) => location.assign(buildRouteUrl(...route));

/** Replaces the current history entry with `route` (the arguments of `buildRouteUrl`) without rendering it. */
export const replaceRoute = (...route) => history.replaceState(null, "", buildRouteUrl(...route));

/** Renders the current route again. */
export const reloadRoute = () => dispatchEvent(new HashChangeEvent("hashchange"));
