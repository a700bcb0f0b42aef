// Shows everything that covers an address, and what decides.

import { banColumns } from "./bans.js";
import { badge, h, href, muted, table } from "./dom.js";
import { grantColumns } from "./grants.js";
import { explainLink, historyLink, pageSize, pages, reason, rangePorts, section } from "./parts.js";
import { ifMay } from "./visitor.js";

function verdict(r) {
  if (r.allowed) return badge("gets in", "good");
  if (r.shutOut) return badge("shut out", "bad");
  return r.grants.length ? badge("only at granted ports", "warn") : badge("not allowed");
}

const someGrants = (names) => `grant ${names.slice(0, 3).join(", ")}${names.length > 3 ? ` and ${names.length - 3} more` : ""}`;

const rangeColumns = {
  Range: (r) => h("a", { href: href("claims", "", { range: r.name }) }, r.name),
  Ports: rangePorts,
  Verdict: verdict,
  "Decided by": (r) => (r.grants.length ? [someGrants(r.grants), reason(r.why)] : r.why),
};

// A network has no one verdict, so it gets only the grants and bans that cover all of it.
export const address = {
  async load({ source }) {
    const single = !source.includes("/");
    const [grants, bans, judged] = await Promise.all([
      ifMay("grants", { source, limit: pageSize }), ifMay("bans", { source, limit: pageSize }), single && ifMay("overview/address", { source }),
    ]);
    return { grants, bans, judged };
  },
  draw: ({ grants, bans, judged }, { source }) => [
    judged && section(`What the ranges do with ${source}`, table(judged.ranges, rangeColumns, "There are no ranges."),
      h("p", {}, muted("This is by the rules, for a claimed port without sources of its own. "), explainLink({ from: source }, "Ask about one port of a node"))),
    bans && section("Bans that cover it", table(bans.items, banColumns(), "None."), pages("bans", "", { source }, bans.next)),
    grants && section("Grants that cover it", table(grants.items, grantColumns, "None."), pages("grants", "", { source }, grants.next)),
    h("p", {}, historyLink({ source }, "What could it reach earlier?")),
  ],
};
