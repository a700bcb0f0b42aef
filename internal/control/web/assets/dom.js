// Builds elements. Strings only ever become text nodes or attribute values, so
// nothing that a user wrote can turn into markup. An element's data-key tells
// it from its siblings when the view is redrawn.

export function h(tag, attributes = {}, ...children) {
  const element = document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) {
    if (value !== undefined && value !== false) element.setAttribute(name, value);
  }
  element.append(...children.flat(Infinity).filter((child) => child || child === 0));
  return element;
}

// href returns the address of a view, leaving out empty parameters.
export function href(section, name = "", params = {}) {
  const query = new URLSearchParams(Object.entries(params).filter(([, value]) => value)).toString();
  return `#/${section}${name && "/" + encodeURIComponent(name)}${query && "?" + query}`;
}

// whole keeps a word or an address on one line, unless it is too long for a column. Then it may break after its dots.
const fits = (text) => text.length <= 24;
export const whole = (text) => text && (fits(text) ? h("span", { class: "whole" }, text) : h("span", {}, text.split(/(?<=\.)/).map((part) => [part, h("wbr")])));
export const badge = (text, tone = "") => h("span", { class: `badge ${tone} ${fits(text) ? "whole" : ""}`, "data-key": text }, text);
export const muted = (text) => h("span", { class: "muted" }, text);
export const number = (n) => n.toLocaleString("en");
export const labels = (pairs = {}) => Object.keys(pairs).sort().map((key) => badge(`${key}=${pairs[key]}`));

// table takes columns as {heading: row => cell}. On a narrow screen each row
// becomes a card, whose cells are labelled from data-label.
export function table(rows, columns, empty) {
  if (!rows.length) return h("p", { class: "empty" }, empty);
  const entries = Object.entries(columns);
  const key = (row) => row.key ?? [row.claim, row.name].join(" ");
  return h("table", {},
    h("thead", {}, h("tr", {}, entries.map(([heading]) => h("th", { scope: "col" }, heading)))),
    h("tbody", {}, rows.map((row) => h("tr", { "data-key": key(row) }, entries.map(([heading, cell]) => {
      const content = h("div", {}, cell(row));
      return h("td", { "data-label": heading }, content.hasChildNodes() && content);
    })))));
}

export function facts(pairs) {
  const shown = Object.entries(pairs).filter(([, value]) => value && value.length !== 0);
  return h("dl", {}, shown.map(([term, value]) => [h("dt", { "data-key": term }, term), h("dd", { "data-key": term }, value)]));
}
