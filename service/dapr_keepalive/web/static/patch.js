// Changes only the nodes that differ from a new copy of the page, so that focus, selection and scrolling are kept.
//
// The row that the reader is using is *pinned*: its content is updated, but it keeps its index in its list and its
// position on the screen. So a second click cannot reach another row's button.

let pointerType = "";
for (const name of ["pointerdown", "pointermove"]) addEventListener(name, (event) => (pointerType = event.pointerType));

export function patchPage(newPage) {
  const anchor = findAnchor();
  const top = anchor?.getBoundingClientRect().top;
  const focused = document.activeElement;
  const fallbacks = listFocusableAncestors(focused);
  const context = { anchor, nodesInUse: [anchor, focused] };

  document.title = newPage.title;
  for (const part of document.querySelectorAll("[data-live]")) patchNode(part, newPage.getElementById(part.id), context);
  restorePosition(anchor, top);
  if (focused.isConnected) return;
  (document.getElementById(focused.id) ?? fallbacks.find((each) => each.isConnected))?.focus({ preventScroll: true });
}

// A touch screen leaves `:hover` on the last element that was tapped, so only a mouse counts.
function findAnchor() {
  const selection = getSelection();
  const hovered = pointerType === "mouse" && document.querySelector("[data-row] :is(a, button):hover");
  const selected = !selection.isCollapsed && selection.anchorNode.parentElement?.closest("[data-row]");
  return hovered || selected || document.querySelector("[data-row] :focus-visible");
}

function listFocusableAncestors(element) {
  const ancestor = element.parentElement?.closest("[tabindex]");
  return ancestor ? [ancestor, ...listFocusableAncestors(ancestor)] : [];
}

function restorePosition(anchor, top) {
  const { style } = document.body;
  style.paddingTop = "";
  if (!anchor?.isConnected) return;
  const getOffset = () => anchor.getBoundingClientRect().top - top;
  scrollBy(0, getOffset());
  style.paddingTop = `${Math.max(0, -getOffset())}px`; // The page cannot scroll above its top.
}

function patchNode(node, newNode, context) {
  if (node.nodeType !== Node.ELEMENT_NODE) {
    if (node.data !== newNode.data) node.data = newNode.data;
    return;
  }
  if (node.matches(".search")) return; // It holds what the reader is typing.
  for (const { name } of [...node.attributes]) if (!newNode.hasAttribute(name)) node.removeAttribute(name);
  for (const { name, value } of newNode.attributes) if (node.getAttribute(name) !== value) node.setAttribute(name, value);
  placeChildren(node, matchChildren(node, newNode, context), context);
}

const getKey = (node) => `${node.nodeName} ${node.id || (node.dataset?.row ?? node.dataset?.key ?? "")}`;

// Return the children that `parent` should have. Each is an old child that has been patched, or else a new one.
function matchChildren(parent, newParent, context) {
  const pinnedRow = [...parent.children].find((child) => "row" in child.dataset && child.contains(context.anchor));
  const oldChildren = Map.groupBy(parent.childNodes, getKey);
  const children = [...newParent.childNodes].map((newChild) => {
    const oldChild = oldChildren.get(getKey(newChild))?.shift();
    if (oldChild) patchNode(oldChild, newChild, context);
    return oldChild ?? newChild;
  });
  if (!pinnedRow) return children;
  if (!children.includes(pinnedRow)) markAsGone(pinnedRow);
  const rows = children.filter((child) => child !== pinnedRow && child.nodeType === Node.ELEMENT_NODE);
  return rows.toSpliced([...parent.children].indexOf(pinnedRow), 0, pinnedRow);
}

// A node that is moved loses its focus and selection, so the other nodes are moved around those in use.
function placeChildren(parent, children, { nodesInUse }) {
  let next = parent.firstChild;
  const removeUntil = (end) => {
    while (next !== end) {
      const removed = next;
      next = next.nextSibling;
      removed.remove();
    }
  };
  for (const child of children) {
    if (child.parentNode === parent && nodesInUse.some((node) => child.contains(node))) removeUntil(child);
    if (child === next) next = next.nextSibling;
    else parent.insertBefore(child, next);
  }
  removeUntil(null);
}

function markAsGone(row) {
  row.classList.add("gone");
  row.querySelectorAll(".fresh").forEach((cell, index) => (cell.textContent = index ? "" : row.dataset.gone));
  for (const button of row.querySelectorAll("button[data-url]")) button.ariaDisabled = "true";
}
