// The pieces that several views share. Each shows what the servers decided, and decides nothing.

import { get } from "./api.js";
import { badge, h, href, muted, number, table, whole } from "./dom.js";
import { may } from "./visitor.js";

export const pageSize = 50;
export const everything = { limit: 10000 };
export const one = (section, name) => `${section}/${encodeURIComponent(name)}`;

// link gives plain text for a thing that the visitor's role may not open.
export const link = (section, name) => name && (may(`GET /v1/${section}/{name}`) ? h("a", { href: href(section, name) }, whole(name)) : whole(name));
export const section = (title, ...content) => h("section", { class: "part", "data-key": title }, h("h2", {}, title), content);
export const rangePorts = (r) => h("code", {}, whole(r.protocol ? `${r.ports}/${r.protocol}` : r.ports));
export const withUsage = (list, usage) => list.items.map((range) => ({ ...range, usage: usage?.items.find((u) => u.range === range.name) }));

const tones = { enforced: "good", pending: "warn", draining: "warn", degraded: "warn", idle: "warn" };
export const stateBadge = (state) => badge(state, tones[state] ?? "bad");
export const reason = (text) => text && h("div", { class: "reason muted" }, text);
export const enforcement = (status) => [stateBadge(status.firewall), reason(status.reason)];
export const notEnforced = (why, where = "") => [badge(`not enforced${where}`, "bad"), reason(why)];
export const explainLink = (question, text = "Does an address reach it?") => may("GET /v1/explain") && h("a", { href: href("explain", "", question) }, text);

export const inRanges = ({ ranges }) => ranges && muted(` in ${ranges.join(", ")}`);

// keptBans resolves to sentences about the bans that only nodes still know, which no list has.
export const keptBans = () => get("wait").then(({ caveats = [] }) => caveats);
export const caveats = (texts) => texts.map((text) => h("p", { class: "warn", "data-key": text }, `This is incomplete: ${text}.`));

export const historyLink = (filter, text) => h("a", { href: href("history", "", filter) }, text);

export function sources({ allow }) {
  const shown = 8;
  if (!allow.length) return muted("this host only ");
  if (allow.includes("any")) return badge("anyone", "warn");
  const badges = allow.map((source) => badge(source));
  if (allow.length <= shown) return badges;
  return [badges.slice(0, shown), h("details", {}, h("summary", {}, `${allow.length - shown} more`), badges.slice(shown))];
}

// audience never gives a range's sources without saying so if they are not enforced.
export function audience(range, firewall) {
  if (firewall === "enforced") return ["Open to ", sources(range)];
  const doubt = { pending: "not confirmed yet", unknown: "not known" }[firewall];
  return ["Meant to be open to ", sources(range), doubt ? badge(doubt, "warn") : notEnforced()];
}

export const hostPorts = (p) => p.hostPort && `${p.hostPort}${p.count > 1 ? `-${p.hostPort + p.count - 1}` : ""}/${p.protocol}`;

export const claimNotes = (c) => [
  c.service && (c.status.published ? badge("published") : badge("not published", "warn")),
  !c.ready && badge("not ready", "warn"),
  c.managedBy && badge(`observed from ${c.managedBy}`),
  c.overlaps && badge("overlaps", "bad"),
];

export const claimColumns = {
  Claim: (c) => link("claims", c.name),
  Node: (c) => link("nodes", c.node),
  Service: (c) => link("services", c.service),
  Ports: (c) => [c.ports.slice(0, 6).map((p) => badge(`${p.name} ${hostPorts(p) ?? ""}`)), c.ports.length > 6 && muted(`and ${c.ports.length - 6} more`)],
  Status: (c) => [stateBadge(c.status.firewall), claimNotes(c), reason(c.status.reason)],
};

export const pages = (section, name, params, next) => h("p", { class: "pages" },
  params.after && h("a", { href: href(section, name, { ...params, after: "" }) }, "First page"),
  next && h("a", { href: href(section, name, { ...params, after: next }), rel: "next", "data-key": "next" }, "Next page"));

// troubleSummary sums up the overview of a section, which counts under that section's name. Each count leads to its things.
export function troubleSummary(within, noun, overview, note) {
  const { [within]: count, inTrouble, troubles } = overview;
  if (!count) return null;
  const all = `${number(count)} ${count === 1 ? noun : within}`;
  if (!inTrouble) return h("p", { class: "summary" }, h("span", {}, `${all}, none in trouble`), note);
  const only = (name, attributes, text) => h("a", { href: href(within, "", { only: name }), "data-key": name, ...attributes }, text);
  return h("p", { class: "summary" },
    only("trouble", { class: "bad" }, `${number(inTrouble)} of ${all} in trouble`),
    troubles.map((t) => only(t.trouble, { class: `badge ${tones[t.trouble] ?? "bad"}` }, `${number(t[within])} ${t.trouble}`)),
    note);
}

export const nodeTrouble = (overview) => troubleSummary("nodes", "node", overview, overview.confirming > 0 && muted(`${number(overview.confirming)} yet to confirm the latest change`));

// listed draws one page of a collection, below the filters that are set.
export function listed({ items, next }, { section: within, params }, columns, empty) {
  const remove = (name) => h("a", { class: "badge", href: href(within, "", { ...params, [name]: "", after: "" }), title: "Remove this filter" }, `${name}: ${params[name]} ×`);
  return [
    ["only", "range", "node", "service", "port", "protocol", "claim", "source"].filter((name) => params[name]).map(remove),
    table(items, columns, Object.values(params).some(Boolean) ? "Nothing matches." : empty),
    pages(within, "", params, next),
  ];
}

// listing is the view of a collection of the API. Columns that depend on the visitor come as a function.
export const listing = (path, title, columns, empty) => ({
  title,
  filters: true,
  load: ({ params }) => get(path, { ...params, limit: pageSize }),
  draw: (list, here) => listed(list, here, typeof columns === "function" ? columns() : columns, empty),
});
