// DOM construction. String children always become text nodes, so user input is never parsed as HTML.
const SVG_NAMESPACE = "http://www.w3.org/2000/svg";

const isPresent = (value) => value != null && value !== false;
const flattenChildren = (children) => children.flat(Infinity).filter(isPresent);

/** Adds function-valued `attributes` (`onclick`) as listeners. Skips null, undefined and false, also in `children`. */
function populateElement(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes ?? {})) {
    if (!isPresent(value)) continue;
    if (typeof value === "function") element.addEventListener(name.slice("on".length), value);
    else element.setAttribute(name, value === true ? "" : value);
  }
  element.append(...flattenChildren(children));
  return element;
}

/** Creates an HTML `tagName` element with `attributes` and `children`, as described for `populateElement`. */
export const createElement = (tagName, attributes, ...children) =>
  populateElement(document.createElement(tagName), attributes, children);

/** Creates an SVG `tagName` element. `attributes` and `children` are handled as in `createElement`. */
export const createSvgElement = (tagName, attributes, ...children) =>
  populateElement(document.createElementNS(SVG_NAMESPACE, tagName), attributes, children);

/** Replaces the children of `element` with `children`, and restores the focus by `data-focus-key`. */
export function setChildren(element, ...children) {
  const findFocusTarget = captureFocus(element);
  element.replaceChildren(...flattenChildren(children));
  findFocusTarget()?.focus({ preventScroll: true });
}

/** Records the focused control's `data-focus-key`. Returns a function that finds that key in `container` again. */
export function captureFocus(container) {
  const focusKey = container.contains(document.activeElement) ? document.activeElement.dataset.focusKey : null;
  return () => (focusKey ? container.querySelector(`[data-focus-key="${CSS.escape(focusKey)}"]`) : null);
}
