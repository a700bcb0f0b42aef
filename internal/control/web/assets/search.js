// The one search box. It takes a name, a port, node:port or an address.

import { address } from "./address.js";
import { get } from "./api.js";
import { facts, h, href, table } from "./dom.js";
import { claimColumns, explainLink, historyLink, link, pageSize, pages, section } from "./parts.js";
import { understand } from "./query.js";
import { ifMay, may, visitor } from "./visitor.js";

// nodeNamed takes a node's name or one of its addresses.
async function nodeNamed(text) {
  if (!understand(text).source) return text.toLowerCase();
  const found = await ifMay("nodes", { address: text, limit: 1 });
  return found?.items[0]?.name ?? text;
}

const seesAllClaims = () => ["admin", "adapter", "reader"].includes(visitor().role);

// A port is looked for within what the view is narrowed to.
const holders = {
  async load({ port, protocol, node }, { section: within, name, params }) {
    const filter = { protocol, range: params.range, service: params.service, node: node ? await nodeNamed(node) : (within === "nodes" && name) || params.node };
    return { filter, list: await get("claims", { ...filter, port, limit: pageSize }) };
  },
  draw: ({ filter, list }, { port, protocol }) => h("section", { class: "holders" },
    h("h2", {}, "Holders of ", h("a", { href: href("ports", port, filter) }, `port ${port}${protocol ? `/${protocol}` : ""}`),
      filter.node && ` on ${filter.node}`, filter.range && ` in range ${filter.range}`, filter.service && ` in service ${filter.service}`),
    table(list.items, claimColumns, seesAllClaims() ? "No claim holds it." : "No claim that you may see holds it."),
    pages("ports", port, filter, list.next),
    h("p", { class: "pages" }, historyLink({ node: filter.node, port }, "Who held it earlier?"), filter.node && explainLink({ node: filter.node, port, protocol }))),
};

// Each list is read from this path, and says whether its items have views of their own.
const lists = {
  Claims: ["claims", true], Nodes: ["nodes", true], Services: ["overview/services", true], Ranges: ["ranges"], Grants: ["grants"], Bans: ["bans"], Sources: ["sources"],
};

const names = {
  async load({ text }, here) {
    const others = Object.entries(lists).filter(([title]) => here.name || title.toLowerCase() !== here.section);
    const found = await Promise.allSettled(others.map(([, [path]]) => ifMay(path, { search: text, limit: 5 })));
    // A list that cannot be read now says why in its own view.
    return others.map(([title], i) => ({ title, names: found[i].value?.items.map((it) => it.name) ?? [], more: Boolean(found[i].value?.next) })).filter((it) => it.names.length);
  },
  draw(found, { text }, alone) {
    const row = ({ title, names: items, more }) => {
      const within = title.toLowerCase();
      const item = (name) => (lists[title][1] ? link(within, name) : h("a", { href: href(within, "", { search: name }) }, name));
      return [title, [items.map((name) => [item(name), " "]), more && h("a", { href: href(within, "", { search: text }) }, "and more")]];
    };
    if (!found.length) return alone && h("p", { class: "empty" }, "Nothing matches.");
    return section(alone ? `Names with ${text}` : "Also found", h("div", { class: "found" }, facts(Object.fromEntries(found.map(row)))));
  },
};

const nodesAt = (list, { source }) => list && list.items.length > 0 && h("p", {}, `${source} is an address of `, list.items.map((n) => [link("nodes", n.name), " "]));

// withSearch puts what the search box finds round a view. A view that filters
// itself by a name or a number stays, and any other gives way.
export const withSearch = (view) => ({
  ...view,
  async load(here) {
    const query = understand(here.params.search);
    if (!query.text) return { own: await view.load(here) };
    if (query.source) {
      const [covered, nodes] = await Promise.all([address.load(query), !query.source.includes("/") && ifMay("nodes", { address: query.source })]);
      return { covered, nodes };
    }
    const stays = view.filters && !query.node && !query.protocol;
    const first = !here.params.after;
    const [own, held, named] = await Promise.all([
      stays && view.load(here), first && query.port && may("GET /v1/claims") && holders.load(query, here), first && !query.port && names.load(query, stays ? here : {}),
    ]);
    return { own, held, named };
  },
  draw({ own: drawn, covered, nodes, held, named }, here) {
    const query = understand(here.params.search);
    if (!query.text) return [view.above?.(), view.draw(drawn, here)];
    // An empty list would say that nothing matches, beside what does.
    const own = drawn?.items?.length === 0 && (held || named?.length) ? null : drawn;
    return [
      view.above?.(),
      covered && [nodesAt(nodes, query), address.draw(covered, query)],
      held && [holders.draw(held, query), own && !here.name && h("h2", {}, `Names with ${query.text}`)],
      own && view.draw(own, here),
      named && names.draw(named, query, !own),
    ];
  },
});
