// The views. Each loads what it shows, and draws that.

import { banColumns, grantColumns, grantsOf, sourceColumns } from "./access.js";
import { get, orNull } from "./api.js";
import { badge, facts, h, href, labels, link, muted, number, table } from "./dom.js";
import { explain, port } from "./explain.js";
import {
  audience, claimColumns, claimNotes, enforcement, everything, explainLink, hostPorts, notEnforced,
  one, pageSize, pages, reason, searchable, sources, stateBadge, trouble,
} from "./parts.js";
import { portMap } from "./portmap.js";

// listed draws one page of a collection, below the filters that are set.
function listed({ items, next }, { section, params }, columns, empty) {
  const remove = (name) => h("a", { class: "badge", href: href(section, "", { ...params, [name]: "", after: "" }), title: "Remove this filter" }, `${name}: ${params[name]} ×`);
  return [
    ["only", "range", "node", "service", "port", "claim"].filter((name) => params[name]).map(remove),
    table(items, columns, Object.values(params).some(Boolean) ? "Nothing matches." : empty),
    pages(section, "", params, next),
  ];
}

const listing = (section, title, columns, empty) => searchable({
  title,
  load: ({ params }) => get(section, { ...params, limit: pageSize }),
  draw: (list, here) => listed(list, here, columns, empty),
});

function fill(used, size, name) {
  const meter = h("meter", { value: used, max: size || 1, low: size * 0.75, high: size * 0.9, optimum: 0, "aria-label": name });
  return [meter, ` ${number(used)} of ${number(size)}`];
}

const withUsage = (list, usage) => list.items.map((range) => ({ ...range, usage: usage?.items.find((u) => u.range === range.name) }));

function rangeCaveat(usage) {
  if (!usage) return reason("This token may not see whether that is enforced.");
  if (!usage.nodes) return notEnforced("no node has this range");
  return usage.notEnforced > 0 && notEnforced(usage.reason, ` on ${number(usage.notEnforced)} of ${number(usage.nodes)} nodes`);
}

const otherSources = (r) => ["deny", "exempt", "permit"].filter((key) => r[key]).map((key) => h("div", { "data-key": key }, muted(`${key} `), sources({ allow: r[key] })));

const ranges = searchable({
  title: "Ranges",
  async load({ params: { search } }) {
    const [list, usage, overview] = await Promise.all([get("ranges", { ...everything, search }), orNull(get("usage", everything)), get("overview", { limit: 1 })]);
    return { items: withUsage(list, usage), overview };
  },
  draw: (list, here) => [
    trouble(list.overview),
    listed(list, here, {
      Range: (r) => h("a", { href: href("claims", "", { range: r.name }) }, r.name),
      Ports: (r) => h("code", {}, r.protocol ? `${r.ports}/${r.protocol}` : r.ports),
      Allows: (r) => [sources(r), otherSources(r), rangeCaveat(r.usage)],
      "In use": ({ name, usage }) => usage && fill(usage.used, usage.used + usage.free, `${name}, all nodes`),
      "Fullest node": ({ name, usage }) => usage?.fullest && [fill(usage.fullestUsed, usage.size, `${name}, fullest node`), " on ", link("nodes", usage.fullest)],
      Notes: (r) => [r.managedBy !== "berth" && badge(`managed by ${r.managedBy}`), r.open === "always" && badge("always open"), r.network && badge(`at ${r.network}`),
        r.grantable && badge(`grantable for ${r.grantable}`), r.perSource && badge("limited for each source"), labels(r.nodes)],
    }, "There are no ranges. Add some with: berth apply -f berth.yaml"),
  ],
});

const nodes = searchable({
  title: "Nodes",
  async load({ params }) {
    const overview = await get("overview", { ...params, limit: pageSize });
    return { ...overview, items: overview.items.map(({ node, troubles }) => ({ ...node, troubles })) };
  },
  draw: (overview, here) => [
    trouble(overview),
    listed(overview, here, {
      Node: (n) => link("nodes", n.name),
      Status: ({ status, troubles }) => [[...new Set([status.enforcement.firewall, ...troubles])].map(stateBadge), reason(status.enforcement.reason)],
      Address: (n) => [n.address, n.publicAddress && muted(` public ${n.publicAddress}`)],
      Labels: (n) => labels(n.labels),
    }, "There are no nodes. Start berth agent on one."),
  ],
});

// withFirewall adds the state of one range on a node. It is the node's, unless
// only another range makes that unguarded; then the servers are asked.
async function withFirewall(range, { name, status: { enforcement: { firewall } } }) {
  if (firewall !== "unguarded" || range.usage.notEnforced) return { ...range, firewall };
  const { lagging } = await get("wait", { node: name, ranges: range.name });
  return { ...range, firewall: lagging[0]?.firewall ?? "enforced" };
}

const node = {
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
    ports ? portMap(it, ports, here, params) : h("p", { class: "empty" }, "This token may not see the node's ports."),
  ],
};

function portSources(c, p) {
  if (!p.hostPort) return null;
  if (p.shut) return ["Behind its sidecar. ", audience({ allow: [] }, c.status.firewall)];
  if (!p.ranges.length) return badge("in no range: not filtered", "warn");
  if (p.allow) {
    const within = (range) => h("div", { "data-key": range.name }, muted("as far as its range permits: "), sources({ allow: range.permit ?? range.allow }));
    return [audience({ allow: p.allow.filter((source) => source !== "none") }, c.status.firewall), p.ranges.map(within)];
  }
  return p.ranges.map((range) => h("div", { "data-key": range.name }, audience(range, c.status.firewall)));
}

const claim = {
  async load({ name }) {
    const [c, access, grants] = await Promise.all([get(one("claims", name)), get(`${one("claims", name)}/access`), orNull(grantsOf(name))]);
    return { ...c, grants, ports: c.ports.map((p) => ({ ranges: [], ...p, ...access.ports.find((it) => it.name === p.name) })) };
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
      Created: new Date(c.created).toLocaleString(),
      Expires: c.expires && new Date(c.expires).toLocaleString(),
      UID: h("code", {}, c.uid),
    }),
    table(c.ports, {
      Port: (p) => [p.name, " ", (p.aliases ?? []).map((alias) => badge(alias))],
      "Host port": (p) => [p.hostPort ? h("a", { href: href("ports", String(p.hostPort), { node: c.node }) }, hostPorts(p)) : muted("none"), reason(p.policy)],
      Dial: (p) => [p.dial && h("code", {}, p.dial), p.publicDial && h("div", {}, muted("public "), h("code", {}, p.publicDial))],
      Range: (p) => p.range,
      Sources: (p) => portSources(c, p),
      "Target port": (p) => p.targetPort,
      Explain: (p) => p.hostPort && explainLink({ node: c.node, port: p.hostPort, protocol: p.protocol.split("+")[0], to: p.hostAddress }),
    }),
    c.grants?.items.length > 0 && [h("h2", {}, "Also open to"), table(c.grants.items, grantColumns), pages("grants", "", { claim: c.name }, c.grants.next)],
  ],
};

const dial = ({ address, port }) => (address.includes(":") ? `[${address}]:${port}` : `${address}:${port}`);

const published = ({ published = 0, claims = 0 }) => badge(`${number(published)} of ${number(claims)} published`, published < claims ? "warn" : "");

// part is a heading and a table, which says so if it has only the first rows.
const part = (title, { rows, total }, columns, empty) => h("section", { class: "part", "data-key": title },
  h("h2", {}, title, total > rows.length && muted(` the first ${number(rows.length)} of ${number(total)}`)),
  table(rows, columns, empty));

const firstRows = (all = []) => ({ rows: all.slice(0, 10 * pageSize), total: all.length });

const service = {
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
    part("Claims", s.members, claimColumns, "There is none that this token may see."),
    part("Endpoints", s.endpoints, { Claim: (e) => link("claims", e.claim), Port: (e) => e.name, Dial: (e) => h("code", {}, dial(e)), Protocol: (e) => e.protocol }, "No endpoint is ready."),
  ],
};

const services = listing("services", "Services", {
  Service: (s) => link("services", s.name),
  Claims: published,
  Ports: (s) => [...new Set(s.endpoints.map((e) => e.name))].slice(0, 12).map((name) => badge(name)),
  Problems: (s) => [s.problems && badge(`${s.problems.length} in its labels`, "warn"), s.clashes && badge("public address shared", "warn")],
}, "No claim names a service.");

const servers = {
  title: "Servers",
  load: () => get("servers", everything),
  draw({ items }) {
    const total = items.reduce((sum, s) => sum + s.xdsStreams, 0);
    const share = (s) => [h("meter", { value: s.xdsStreams, max: total || 1, "aria-label": `share of ${s.name}` }), ` ${number(s.xdsStreams)}`];
    return table(items, { Server: (s) => s.name, Version: (s) => s.version, "xDS streams": share }, "No server has announced itself yet.");
  },
};

const claims = listing("claims", "Claims", claimColumns, "There are no claims. Make one with berth run.");

export const views = {
  ranges: { all: ranges },
  nodes: { all: nodes, one: node },
  claims: { all: claims, one: claim },
  services: { all: services, one: service },
  grants: { all: listing("grants", "Grants", grantColumns, "There are no grants. Make one with berth allow.") },
  bans: { all: listing("bans", "Bans", banColumns, "There are no bans.") },
  sources: { all: listing("sources", "Sources", sourceColumns, "There are no named sources. Define them in berth.yaml.") },
  ports: { all: claims, one: port },
  explain: { all: explain },
  servers: { all: servers },
};
