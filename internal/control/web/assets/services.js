// The views of all services, and of one.

import { get } from "./api.js";
import { badge, facts, h, href, muted, number, table } from "./dom.js";
import { claimColumns, link, listed, one, pageSize, troubleSummary } from "./parts.js";

const dial = ({ address, port }) => (address.includes(":") ? `[${address}]:${port}` : `${address}:${port}`);

const published = ({ published = 0, claims = 0 }) => badge(`${number(published)} of ${number(claims)} published`, published < claims ? "warn" : "");

// part is a heading and a table, which says so if it has only the first rows.
const part = (title, { rows, total }, columns, empty) => h("section", { class: "part", "data-key": title },
  h("h2", {}, title, total > rows.length && muted(` the first ${number(rows.length)} of ${number(total)}`)),
  table(rows, columns, empty));

const firstRows = (all = []) => ({ rows: all.slice(0, 10 * pageSize), total: all.length });

export const service = {
  async load({ name }) {
    const [it, list] = await Promise.all([get(one("services", name)), get("claims", { service: name, limit: pageSize })]);
    return { ...it, endpoints: firstRows(it.endpoints), missing: firstRows(it.missing), members: { rows: list.items, total: it.claims } };
  },
  draw: (s) => [
    facts({
      Claims: [published(s), h("a", { href: href("claims", "", { service: s.name }) }, "list them")],
      Clashes: s.clashes?.map((clash) => h("div", { class: "warn" }, clash)),
      Problems: s.problems?.map((problem) => h("div", {}, problem)),
    }),
    s.missing.total > 0 && part("Not published", s.missing, { Claim: (m) => link("claims", m.claim), Why: (m) => m.reason }),
    part("Claims", s.members, claimColumns, "There is none that you may see."),
    part("Endpoints", s.endpoints, { Claim: (e) => link("claims", e.claim), Port: (e) => e.name, Dial: (e) => h("code", {}, dial(e)), Protocol: (e) => e.protocol }, "No endpoint is ready."),
  ],
};

const troubleBadges = { down: ["no endpoint", "bad"], gone: ["lost all its claims", "bad"] };

export const services = {
  title: "Services",
  filters: true,
  load: ({ params }) => get("overview/services", { ...params, limit: pageSize }),
  draw: (overview, here) => [
    troubleSummary("services", "service", overview),
    listed(overview, here, {
      Service: (s) => link("services", s.name),
      Claims: (s) => [troubleBadges[s.trouble] && badge(...troubleBadges[s.trouble]), s.claims > 0 && published(s)],
      Ports: (s) => s.ports.map((name) => badge(name)),
      Problems: (s) => [s.problems > 0 && badge(`${s.problems} in its labels`, "warn"), s.clashes > 0 && badge("public address shared", "warn")],
    }, "No claim names a service."),
  ],
};
