// Draws a node's ports: a square for each number, with TCP above it and UDP below.

import { spans } from "./api.js";
import { h, href, muted, number } from "./dom.js";
import { audience, notEnforced, rangePorts, reason } from "./parts.js";
import { momentText } from "./time.js";

// A wide range is shown a window at a time.
const windowSize = 1024;
const protocols = ["tcp", "udp"];
const free = { state: "free", text: "free", claims: [] };
const inRange = { ...free, text: "in a range" };

const numbersOf = (text) => spans(text).flatMap(([first, last]) => Array.from({ length: last - first + 1 }, (_, i) => first + i));

// heldBy adds a holder to what is known of a number. Observed claims may share one.
function heldBy({ claim, port, range }, before = free) {
  const shared = before.claims.length > 0;
  const text = `${shared ? `${before.text}, and` : "held"} by ${claim} as ${port}`;
  return { state: shared ? "shared" : "held", text, range, claims: [...before.claims, claim] };
}

// uses returns, for each protocol, a map from a number to what it is used for.
function uses(node, ports) {
  const used = { tcp: new Map(), udp: new Map() };
  const mark = (protocol, text, describe) => {
    for (const one of protocol.split("+")) {
      for (const n of numbersOf(text)) used[one].set(n, describe(used[one].get(n)));
    }
  };
  for (const use of ports.cooling) {
    const text = `cooling after ${use.claim}, until ${momentText(use.until)}`;
    mark(use.protocol, use.ports, () => ({ state: "cooling", text, claims: [] }));
  }
  for (const use of ports.blocks ?? []) mark(use.protocol, use.ports, () => ({ state: "reserved", text: "the rest of a block that is in use", claims: [] }));
  for (const use of ports.reserved ?? []) mark(use.protocol, use.ports, () => ({ state: "reserved", text: `reserved for ${use.claim}`, reservation: use.claim, claims: [] }));
  for (const protocol of protocols) mark(protocol, node.status.strangers?.[protocol], () => ({ state: "stranger", text: "another program listens", claims: [] }));
  for (const use of ports.held) mark(use.protocol, use.ports, (before) => heldBy(use, before));
  return used;
}

// square leads to a number's one holder, and otherwise to the list of them. Its uses are TCP's and UDP's, or one for both halves.
function square(node, n, [tcp, udp = tcp]) {
  const label = tcp.text === udp.text ? `${n}: ${tcp.text}` : `${n}: TCP ${tcp.text}; UDP ${udp.text}`;
  const holders = [...new Set([...tcp.claims, ...udp.claims])];
  return h("a", {
    class: `port tcp-${tcp.state} udp-${udp.state}`,
    href: holders.length === 1 ? href("claims", holders[0]) : href("ports", String(n), { node: node.name }),
    title: label, "aria-label": label, "data-key": n, tabindex: -1,
  }, n);
}

// grid draws one window of the numbers. It is one stop for Tab.
function grid({ node, params }, name, all, usesOf) {
  const search = params.search?.toLowerCase();
  const named = (n) => usesOf(n).some((use) => [...use.claims, use.reservation ?? ""].some((it) => it.toLowerCase().includes(search)));
  const numbers = search ? all.filter((n) => String(n).startsWith(search) || named(n)) : all;
  if (!numbers.length) return search && h("p", { class: "muted" }, "No number or holder here matches.");
  const param = `from.${name}`;
  const start = Math.max(0, numbers.indexOf(Number(params[param])));
  const shown = numbers.slice(start, start + windowSize);
  const squares = shown.map((n) => square(node, n, usesOf(n)));
  squares[0].tabIndex = 0;
  const turn = (index, text) => h("a", { href: href("nodes", node.name, { ...params, [param]: numbers[index] }) }, text);
  // The caption follows the focus, so a redraw has to say the same.
  const focused = squares.find((it) => document.activeElement.matches(`.port[data-key="${it.dataset.key}"]`));
  return [
    h("div", { class: "ports", role: "group", "aria-label": `Ports of ${name}; move with the arrow keys` }, squares),
    h("p", { class: "caption muted" }, focused?.title ?? "\u00a0"),
    numbers.length > windowSize && h("p", { class: "pages" },
      muted(`${shown[0]} to ${shown.at(-1)}`),
      start > 0 && turn(Math.max(0, start - windowSize), "Lower"),
      start + windowSize < numbers.length && turn(start + windowSize, "Higher")),
  ];
}

// steerPortMaps moves the focus in the grids below root with the arrow keys.
export function steerPortMaps(root) {
  root.addEventListener("focusin", ({ target }) => {
    const ports = target.closest(".ports");
    if (!ports) return;
    for (const stop of ports.querySelectorAll('[tabindex="0"]')) stop.tabIndex = -1;
    target.tabIndex = 0;
    ports.nextElementSibling.textContent = target.title;
  });
  root.addEventListener("keydown", (event) => {
    const ports = event.target.closest(".ports");
    if (!ports || event.altKey) return;
    const squares = [...ports.children];
    const at = squares.indexOf(event.target);
    const width = getComputedStyle(ports).gridTemplateColumns.split(" ").length;
    const to = { ArrowLeft: at - 1, ArrowRight: at + 1, ArrowUp: at - width, ArrowDown: at + width, Home: 0, End: squares.length - 1 }[event.key];
    if (to === undefined) return;
    event.preventDefault();
    squares[to]?.focus();
  });
}

// heldNumbers returns, in order, those for which usesOf gives a holder.
const heldNumbers = ({ used }, usesOf) => [...new Set(protocols.flatMap((protocol) => [...used[protocol].keys()]))]
  .filter((n) => usesOf(n).some((use) => use.claims.length)).sort((a, b) => a - b);

// The count is the servers', as in the view of ranges.
function rangeMap(map, range) {
  const other = range.ports === "other";
  const usesOf = (n) => (range.protocol ? [range.protocol] : protocols).map((protocol) => map.used[protocol].get(n))
    .map((use) => (use && (!other || use.range === range.name) ? use : free));
  const numbers = other ? heldNumbers(map, usesOf) : numbersOf(range.ports);
  const kept = numbers.filter((n) => !usesOf(n).some((use) => use.claims.length) && usesOf(n).some((use) => use.state === "reserved")).length;
  const count = `${number(range.usage.used)}${other ? "" : ` of ${number(range.usage.size)}`} held${kept ? `, ${number(kept)} of them by reservations or as the rest of a block` : ""}. `;
  return h("section", { class: "range", "data-key": range.name },
    h("h2", {}, range.name, " ", rangePorts(range)),
    h("div", { class: "about" }, count, audience(range, range.firewall), reason(range.usage.reason)),
    grid(map, range.name, numbers, usesOf));
}

function outsideMap(map, ranges) {
  const ranged = ranges.map((range) => ({ ...range, spans: spans(range.ports) }));
  const has = (range, n, protocol, use) => (range.ports === "other" ? use.range === range.name
    : (range.protocol ?? protocol) === protocol && range.spans.some(([first, last]) => first <= n && n <= last));
  const usesOf = (n) => protocols.map((protocol) => {
    const use = map.used[protocol].get(n) ?? free;
    return ranged.some((range) => has(range, n, protocol, use)) ? inRange : use;
  });
  const numbers = heldNumbers(map, usesOf);
  return numbers.length > 0 && h("section", { class: "range outside" },
    h("h2", {}, "In no range"),
    h("div", { class: "about" }, `${number(numbers.length)} held. `, notEnforced("Berth filters only the ports of its ranges.")),
    grid(map, "no range", numbers, usesOf));
}

// portMap takes the node's ranges, each with its usage and firewall state on that node.
export function portMap(node, ports, ranges, params) {
  const map = { node, params, used: uses(node, ports) };
  const key = (state, text) => h("span", {}, h("span", { class: `port tcp-${state} udp-${state}` }), text);
  return [
    h("p", { class: "legend" },
      key("held", "held"), key("shared", "several holders"), key("reserved", "reserved, or the rest of a block"), key("cooling", "cooling"), key("stranger", "another program"), key("free", "free"),
      muted("TCP is above the number, UDP below.")),
    ranges.map((range) => rangeMap(map, range)),
    outsideMap(map, ranges),
  ];
}
