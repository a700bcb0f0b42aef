// The view of who held a port, and who was let in or banned.

import { onAction } from "./actions.js";
import { get } from "./api.js";
import { badge, h, href, muted, number, table, whole } from "./dom.js";
import { inRanges, link, pageSize, pages, rangePorts, reason } from "./parts.js";
import { lastCut, moment } from "./time.js";
import { refusalText } from "./words.js";

const filters = { node: ["Node", "Any"], port: ["Port", "Any"], source: ["Source", "Address or CIDR"], since: ["Since", "24h"] };

// The key has the values, so that another question gets a new form.
const form = (params) => h("form", {
  class: "fields", "data-action": "history", "data-key": Object.keys(filters).map((name) => params[name]).join(), autocomplete: "off", autocapitalize: "none", spellcheck: "false",
}, Object.entries(filters).map(([name, [label, placeholder]]) => h("label", { "data-key": name }, label, h("input", { name, placeholder, value: params[name] }))), h("button", {}, "Show"));

onAction("history", (fields) => {
  location.hash = href("history", "", fields);
});

const heldPorts = ({ ports = [] }) => [ports.slice(0, 6).map((p) => badge(`${p.name} ${p.ports}/${p.protocol}`)), ports.length > 6 && muted(`and ${ports.length - 6} more`)];

const reach = ({ reached = [], reachedMore }) => [
  reached.map((c) => h("div", {}, whole(c.claim), " on ", link("nodes", c.node), " ", heldPorts(c))),
  reason(reachedMore ? "and more" : !reached.length && "It opened no claim in this period."),
];

const lasting = (e) => (e.closed ? badge("open connections only", "warn") : badge("holds now", "good"));

function where(e) {
  if (e.range) return rangePorts(e.range);
  if (e.ban) return e.ban.range ? `range ${e.ban.range}` : "all ranges";
  if (e.grant && !e.grant.claim) return ["service ", link("services", e.service), e.grant.port && `, port ${e.grant.port}`, inRanges(e.grant), reach(e)];
  return [h("div", {}, e.grant && [whole(e.grant.claim), " on "], link("nodes", e.node)), heldPorts(e)];
}

const sourcesOf = (verb, sources) => sources?.length > 0 && h("div", { "data-key": verb }, muted(`${verb} `), sources.map((source) => [whole(source), " "]));

const whom = ({ grant, ended, closed, ban, range, ports = [], omitted, unsure }) => [
  sourcesOf("lets in", grant?.from),
  grant?.keepOpen && (closed || !ended) && reason(["until ", moment(grant.expires), "and keeps open TCP connections until ", moment(ended ?? lastCut(grant))]),
  sourcesOf("shuts out", ban?.source ? [ban.source] : ban?.from),
  range && [sourcesOf("allows", range.allow.length ? range.allow : ["this host only"]), sourcesOf("denies", range.deny), sourcesOf("exempts", range.exempt), sourcesOf("permits", range.permit)],
  ports.map((p) => sourcesOf(`${p.name} allows`, p.allow)),
  omitted > 0 && muted(`and ${number(omitted)} more`),
  unsure && reason("Whether it had this source is no longer known."),
];

const columns = {
  Name: (e) => (e.kind === "claim" && !e.ended ? link("claims", e.name) : whole(e.name)),
  Kind: (e) => badge(e.kind),
  Where: where,
  Whom: whom,
  Began: (e) => (e.began ? moment(e.began) : muted("earlier")),
  By: (e) => [whole(e.by), reason((e.grant ?? e.ban)?.reason)],
  Ended: (e) => (e.ended ? [moment(e.ended), reason(e.endedBy ? `${e.how}, by ${e.endedBy}` : e.how)] : lasting(e)),
};

export const history = {
  title: "History",
  // A refusal is drawn below the form, so that the question can be mended.
  async load({ params: { node, port, source, since, after } }) {
    try {
      return await get("history", { node, port, source, since, after, limit: pageSize });
    } catch (error) {
      if (error.status !== 422) throw error;
      return { refusal: refusalText(error) };
    }
  },
  draw: ({ items, next, incomplete, refusal }, { params }) => [
    form(params),
    refusal && h("p", { class: "bad", role: "alert" }, refusal),
    incomplete && h("p", { class: "warn" }, `This may be incomplete: ${incomplete}.`),
    items && [table(items.map((e) => ({ ...e, key: [e.kind, e.began, e.name].join(" ") })), columns, "Nothing of the kind was in force then."), pages("history", "", params, next)],
  ],
};
