// The views of all nodes, and of one.

import { get, orNull } from "./api.js";
import { badge, facts, h, href, labels, muted, whole } from "./dom.js";
import { enforcement, everything, explainLink, link, listed, nodeTrouble, one, pageSize, reason, stateBadge, withUsage } from "./parts.js";
import { portMap } from "./portmap.js";

export const nodes = {
  filters: true,
  title: "Nodes",
  async load({ params }) {
    const overview = await get("overview", { ...params, limit: pageSize });
    return { ...overview, items: overview.items.map(({ node, troubles }) => ({ ...node, troubles })) };
  },
  draw: (overview, here) => [
    nodeTrouble(overview),
    listed(overview, here, {
      Node: (n) => link("nodes", n.name),
      Status: ({ status, troubles }) => [[...new Set([status.enforcement.firewall, ...troubles])].map(stateBadge), reason(status.enforcement.reason)],
      Address: (n) => [whole(n.address), n.publicAddress && muted([" public ", whole(n.publicAddress)])],
      Labels: (n) => labels(n.labels),
    }, "There are no nodes."),
  ],
};

// withFirewall adds the state of one range on a node. It is the node's, unless
// only another range makes that unguarded; then the servers are asked.
async function withFirewall(range, { name, status: { enforcement: { firewall } } }) {
  if (firewall !== "unguarded" || range.usage.notEnforced) return { ...range, firewall };
  const { lagging } = await get("wait", { node: name, ranges: range.name });
  return { ...range, firewall: lagging[0]?.firewall ?? "enforced" };
}

export const node = {
  filters: true,
  async load({ name }) {
    const [it, ports, list, usage] = await Promise.all([
      get(one("nodes", name)), orNull(get(`${one("nodes", name)}/ports`)), get("ranges", everything), get("usage", { ...everything, node: name }),
    ]);
    delete it.status.lastHeard; // it changes all the time, and is not shown
    const here = withUsage(list, usage).filter((range) => range.usage?.nodes);
    return { it, ports, here: await Promise.all(here.map((range) => withFirewall(range, it))) };
  },
  draw: ({ it, ports, here }, { params }) => [
    facts({
      Firewall: enforcement(it.status.enforcement),
      State: ["silent", "recovering", "draining"].filter((state) => it.status[state]).map(stateBadge),
      "Behind by": it.status.enforcement.firewall === "pending" && it.status.lag,
      Problem: it.status.problem,
      "Held back": it.status.heldBack?.map((name) => badge(name, "warn")),
      "Kept ranges": it.status.keptRanges?.map((range) => badge(`${range.name} ${range.ports}`, "warn")),
      Address: it.address,
      "Public address": it.publicAddress,
      Labels: labels(it.labels),
      Claims: h("a", { href: href("claims", "", { node: it.name }) }, "list them"),
      Explain: explainLink({ node: it.name }, "Does an address reach a port?"),
    }),
    ports ? portMap(it, ports, here, params) : h("p", { class: "empty" }, "You may not see the node's ports."),
  ],
};
