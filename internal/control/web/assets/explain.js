// The views of one port: who holds it, and whether an address reaches it.

import { get } from "./api.js";
import { badge, facts, h, href, muted, table } from "./dom.js";
import { audience, claimColumns, enforcement, explainLink, historyLink, link, pageSize, pages } from "./parts.js";
import { withFields } from "./words.js";

export const port = {
  titlePrefix: "Port ",
  load: ({ name, params }) => get("claims", { ...params, port: name, limit: pageSize }),
  draw: ({ items, next }, { name, params }) => [
    facts({
      Node: params.node ? [link("nodes", params.node), " or ", h("a", { href: href("ports", name) }, "all nodes")] : "all",
      Only: [params.protocol, params.range && `range ${params.range}`, params.service && `service ${params.service}`].filter(Boolean).map((text) => badge(text)),
      Explain: explainLink({ node: params.node, port: name, protocol: params.protocol }),
      History: historyLink({ node: params.node, port: name }, "Who held it earlier?"),
    }),
    table(items, claimColumns, "No claim holds it."),
    pages("ports", name, params, next),
  ],
};

const outcomes = { gets_in: ["gets in"], dropped: ["is dropped"], no_answer: ["nothing answers", "warn"], unknown: ["not known", "warn"] };

function answer(e) {
  const holder = (it) => h("div", { "data-key": it.claim }, link("claims", it.claim), `, port ${it.port}, made by token ${it.owner}`);
  return facts({
    Packet: [`${e.from} to `, link("nodes", e.node), `:${e.port}/${e.protocol}`],
    Verdict: [badge(...outcomes[e.outcome]), h("div", {}, e.why)],
    Firewall: enforcement(e.status),
    Range: e.range ? [`${e.range.name} (${e.range.ports}). `, audience(e.range, e.status.firewall)] : muted("none"),
    Holders: e.holders.length ? e.holders.map(holder) : muted("none"),
    "To let it in": e.fix && h("code", {}, e.fix),
    Notes: e.caveats.filter((caveat) => caveat !== e.status.reason).map((caveat) => h("div", {}, withFields(caveat))),
  });
}

// The form is in index.html, where no redraw reaches what is being typed.
export const explain = {
  title: "Does an address reach a port?",
  load: async ({ params }) => (params.node && params.port && params.from ? get("explain", params) : null),
  draw: (e) => [
    e && h("section", { class: "answer", role: "status" }, answer(e)),
    h("p", { class: "muted" }, "The answer comes from the servers' state, and knows nothing of other firewalls. To try real connections, run ", h("code", {}, "berth verify"), "."),
  ],
};
