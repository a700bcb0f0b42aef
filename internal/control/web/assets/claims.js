// The views of all claims, and of one.

import { get, orNull } from "./api.js";
import { badge, facts, h, href, labels, muted, table, whole } from "./dom.js";
import { grantColumns } from "./grants.js";
import { audience, claimColumns, claimNotes, explainLink, hostPorts, link, listing, one, pageSize, pages, reason, section, sources, stateBadge } from "./parts.js";
import { moment, until } from "./time.js";
import { ifMay } from "./visitor.js";

export const claims = listing("claims", "Claims", claimColumns, "There are no claims.");

function portSources(p) {
  if (!p.hostPort) return null;
  if (p.shut) return ["Behind its sidecar. ", audience({ allow: [] }, p.status.firewall)];
  if (!p.ranges.length) return badge("in no range: not filtered", "warn");
  if (p.allow) {
    const within = (range) => h("div", { "data-key": range.name }, muted("as far as its range permits: "), sources({ allow: range.permit ?? range.allow }));
    return [audience({ allow: p.allow.filter((source) => source !== "none") }, p.status.firewall), p.ranges.map(within)];
  }
  return p.ranges.map((range) => h("div", { "data-key": range.name }, audience(range, p.status.firewall)));
}

export const claim = {
  async load({ name }) {
    const [c, access, grants] = await Promise.all([get(one("claims", name)), get(`${one("claims", name)}/access`), orNull(ifMay("grants", { claim: name, limit: pageSize }))]);
    return { ...c, grants, ports: c.ports.map((p, i) => ({ ranges: [], ...p, status: c.status.ports?.[i] ?? c.status, ...access.ports.find((it) => it.name === p.name) })) };
  },
  draw: (c) => [
    facts({
      Status: [stateBadge(c.status.firewall), claimNotes(c), reason(c.status.reason)],
      Overlaps: c.overlaps?.map((other) => [link("claims", other), " "]),
      Node: link("nodes", c.node),
      Service: link("services", c.service),
      "Target address": c.targetAddresses?.join(", ") ?? c.targetAddress,
      Labels: labels(c.labels),
      Token: c.owner,
      Created: moment(c.created),
      Expires: c.expires && until(c.expires),
      UID: h("code", {}, c.uid),
    }),
    table(c.ports, {
      Port: (p) => [p.name, " ", (p.aliases ?? []).map((alias) => badge(alias))],
      "Host port": (p) => [p.hostPort ? h("a", { href: href("ports", String(p.hostPort), { node: c.node }) }, hostPorts(p)) : muted("none"), reason(p.policy)],
      Dial: (p) => [p.dial && h("code", {}, whole(p.dial)), p.publicDial && h("div", {}, muted("public "), h("code", {}, whole(p.publicDial)))],
      Range: (p) => p.range,
      Firewall: (p) => p.hostPort && stateBadge(p.status.firewall),
      Sources: (p) => portSources(p),
      "Target port": (p) => p.targetPort,
      Explain: (p) => p.hostPort && explainLink({ node: c.node, port: p.hostPort, protocol: p.protocol.split("+")[0], to: p.hostAddress }),
    }),
    c.grants?.items.length > 0 && section("Grants", table(c.grants.items, grantColumns), pages("grants", "", { claim: c.name }, c.grants.next)),
  ],
};
