// The view of ranges.

import { get, orNull } from "./api.js";
import { badge, h, href, labels, muted, number } from "./dom.js";
import { everything, link, listed, nodeTrouble, notEnforced, rangePorts, reason, sources, withUsage } from "./parts.js";
import { ifMay } from "./visitor.js";

function fill(used, size, name) {
  const meter = h("meter", { value: used, max: size || 1, low: size * 0.75, high: size * 0.9, optimum: 0, "aria-label": name });
  return [meter, ` ${number(used)} of ${number(size)}`];
}

function rangeCaveat(usage) {
  if (!usage) return reason("You may not see whether that is enforced.");
  if (!usage.nodes) return notEnforced("no node has this range");
  const { unknown = 0, notEnforced: doubted = 0 } = usage;
  const on = (nodes) => ` on ${number(nodes)} of ${number(usage.nodes)} nodes`;
  return [doubted > unknown && notEnforced("", on(doubted - unknown)), unknown > 0 && badge(`not known${on(unknown)}`, "warn"), reason(usage.reason)];
}

const otherSources = (r) => ["deny", "exempt", "permit"].filter((key) => r[key]).map((key) => h("div", { "data-key": key }, muted(`${key} `), sources({ allow: r[key] })));

export const ranges = {
  filters: true,
  title: "Ranges",
  async load({ params: { search } }) {
    const [list, usage, overview] = await Promise.all([get("ranges", { ...everything, search }), orNull(ifMay("usage", everything)), ifMay("overview", { limit: 1 })]);
    return { items: withUsage(list, usage), overview };
  },
  draw: (list, here) => [
    list.overview && nodeTrouble(list.overview),
    listed(list, here, {
      Range: (r) => h("a", { href: href("claims", "", { range: r.name }) }, r.name),
      Ports: rangePorts,
      Allows: (r) => [sources(r), otherSources(r), rangeCaveat(r.usage)],
      "In use": ({ name, usage }) => usage && fill(usage.used, usage.used + usage.free, `${name}, all nodes`),
      "Fullest node": ({ name, usage }) => usage?.fullest && [fill(usage.fullestUsed, usage.size, `${name}, fullest node`), " on ", link("nodes", usage.fullest)],
      Notes: (r) => [r.managedBy !== "berth" && badge(`managed by ${r.managedBy}`), r.open === "always" && badge("always open"), r.network && badge(`at ${r.network}`),
        r.grantable && badge(`grantable for ${r.grantable}`), r.perSource && badge("limited for each source"), labels(r.nodes)],
    }, "There are no ranges. Define them in berth.yaml."),
  ],
};
