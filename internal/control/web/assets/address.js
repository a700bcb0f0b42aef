// Shows everything that covers an address, and what decides.

import { banColumns } from "./bans.js";
import { badge, h, href, muted, table } from "./dom.js";
import { grantColumns } from "./grants.js";
import { caveats, explainLink, historyLink, keptBans, pageSize, pages, reason, rangePorts, section } from "./parts.js";
import { ifMay } from "./visitor.js";

function verdict(r, unsure) {
  if (unsure && (r.allowed || r.grants.length)) return [badge("not known", "warn"), reason("A ban that only a node keeps may shut it out.")];
  if (r.allowed) return badge("gets in", "good");
  if (r.shutOut) return badge("shut out", "bad");
  return r.grants.length ? badge("only at granted ports", "warn") : badge("not allowed");
}

const someGrants = (names) => `grant ${names.slice(0, 3).join(", ")}${names.length > 3 ? ` and ${names.length - 3} more` : ""}`;

const rangeColumns = (unsure) => ({
  Range: (r) => h("a", { href: href("claims", "", { range: r.name }) }, r.name),
  Ports: rangePorts,
  Verdict: (r) => verdict(r, unsure),
  "Decided by": (r) => (r.grants.length ? [someGrants(r.grants), reason(r.why)] : r.why),
});

// A network has no one verdict, so it gets only the grants and bans that have any of it.
export const address = {
  async load({ source }) {
    const single = !source.includes("/");
    const filter = { source, inside: !single && "true" };
    const [grants, bans, judged, kept] = await Promise.all([
      ifMay("grants", { ...filter, limit: pageSize }), ifMay("bans", { ...filter, limit: pageSize }), single && ifMay("overview/address", { source }), keptBans(),
    ]);
    return { grants, bans, judged, kept, filter };
  },
  draw: ({ grants, bans, judged, kept, filter }, { source }) => [
    caveats(kept),
    judged && section(`What the ranges do with ${source}`, table(judged.ranges, rangeColumns(kept.length > 0), "There are no ranges."),
      h("p", {}, muted("This is by the rules, for a claimed port without sources of its own. "), explainLink({ from: source }, "Ask about one port of a node"))),
    bans && section(`Bans that cover ${filter.inside ? "any of " : ""}it`, table(bans.items, banColumns(), kept.length ? "None that the servers know." : "None."), pages("bans", "", filter, bans.next)),
    grants && section(`Grants that cover ${filter.inside ? "any of " : ""}it`, table(grants.items, grantColumns, "None."), pages("grants", "", filter, grants.next)),
    h("p", {}, historyLink({ source }, "What could it reach earlier?")),
  ],
};
