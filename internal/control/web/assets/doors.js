// The view in which a developer is let in to a server.

import { onAction } from "./actions.js";
import { get, send } from "./api.js";
import { badge, h, muted, whole } from "./dom.js";
import { link, one, pageSize, pages, reason, stateBadge } from "./parts.js";
import { grantLeft, inWords, timeLeft } from "./time.js";

const hour = 3600;
const lengthInWords = (seconds) => (seconds === hour ? "1 h" : inWords(seconds * 1000));
const hidden = (fields) => Object.entries(fields).map(([name, value]) => h("input", { type: "hidden", name, value, "data-key": name }));

function lengths(longest) {
  const offered = [...new Set([900, hour, 4 * hour, 8 * hour].map((seconds) => Math.min(seconds, longest)))];
  const option = (seconds) => h("option", { value: `${seconds}s`, selected: seconds === Math.min(hour, longest) && "" }, `for ${lengthInWords(seconds)}`);
  return h("select", { name: "for", "aria-label": "For how long" }, offered.map(option));
}

// The address to dial shows only once the node's kernel has the grant.
function admitted({ grant, dial }) {
  const { state, reason: why } = grant.status;
  const addresses = dial.map((address, i) => h("div", {}, muted(i ? "or, from its own network, " : "Dial "), h("code", { class: "dial" }, address)));
  return h("div", { class: "admitted" },
    state === "enforced" ? addresses : stateBadge(state),
    timeLeft(grant.expires),
    reason(why),
    grant.warnings?.map((text) => h("div", { class: "warn" }, `This may not let you in: ${text.split("; ")[0]}.`)));
}

const endForm = (c, door, grant, ...before) => h("form", { "data-action": "end-grant" },
  hidden({ claim: c.name, port: door.name, grant: grant.name, other: grant === door.grant ? "" : grant.from.join(", ") }), before,
  h("button", { "aria-label": `End ${grant.service ? `your access to service ${grant.service}` : `your access to ${door.name} of ${c.name}`}` }, grant.service ? "End it for the service" : "End it"));

const openForm = (c, door) => h("form", { "data-action": "let-in" },
  hidden({ claim: c.name, uid: c.uid, port: door.name, grant: door.grantName }),
  h("button", { "aria-label": `Let me in to ${door.name} of ${c.name}` }, "Let me in"), lengths(door.longest));

// The two forms take the same place, so the button keeps the focus.
const doorRow = (c, door) => h("div", { class: "door", "data-key": door.name },
  h("h3", {}, whole(door.name), " ", badge(door.protocol)),
  door.grant && admitted(door),
  door.grant ? endForm(c, door, door.grant) : openForm(c, door),
  door.others?.map((g) => h("div", { class: "other", "data-key": g.name }, endForm(c, door, g, h("span", {}, muted(`Your grant for ${g.from.join(", ")}: `), grantLeft(g))))));

const card = (c) => h("section", { class: "range", "data-key": c.name },
  h("h2", {}, link("claims", c.name)),
  h("p", { class: "caption muted" }, [c.service && `service ${c.service}`, `on ${c.node}`].filter(Boolean).join(", ")),
  c.ports.map((door) => doorRow(c, door)));

export const doors = {
  title: "Let me in",
  filters: true,
  load: ({ params }) => get("overview/doors", { search: params.search, after: params.after, limit: pageSize }),
  draw: ({ address, proxy, items, next }, { section, params }) => [
    address ? h("p", {}, "The server sees you at ", h("code", {}, address), ". That is the address that will be let in.") : h("p", { class: "bad" }, "The server cannot tell your address, so it cannot let you in. Ask an admin."),
    proxy && h("p", { class: "warn" }, "That seems to be a proxy's address, and not yours. An admin can list the proxy in trustedProxies."),
    items.length ? h("div", { class: "doors" }, items.map(card)) : h("p", { class: "empty" }, params.search ? "Nothing matches." : "There is no server that you may be let in to."),
    pages(section, "", params, next),
  ],
};

// confirmed resolves to why the node, or a cloud in front of it, has not confirmed a change, or to nothing once it has.
const confirmed = (claim, port, grant) => get("wait", { claim, port, grant, for: "5s", untilSettled: "true" }).then(({ lagging }) => lagging[0]?.reason, (error) => error.message);

// whileDoor makes an outcome's test from one of the door that it is about.
const whileDoor = (claim, port, test) => (data) => test(data?.items?.find((c) => c.name === claim)?.ports.find((door) => door.name === port) ?? {});

onAction("let-in", async ({ claim, uid, port, grant, for: lasts }) => {
  const { from } = await send("PUT", one("grants", grant), {}, { claim, uid, port, from: ["me"], for: lasts });
  const doubt = await confirmed(claim, port, grant);
  if (!doubt) return { sentence: `Port ${port} of ${claim} has a grant for ${from[0]}.`, holds: whileDoor(claim, port, (door) => Boolean(door.grant)) };
  const unconfirmed = (door) => Boolean(door.grant) && door.grant.status.state !== "enforced";
  return { sentence: `The grant is made, but its node has not confirmed it: ${doubt}.`, tone: "warn", holds: whileDoor(claim, port, unconfirmed) };
});

onAction("end-grant", async ({ claim, port, grant, other }) => {
  await send("DELETE", one("grants", grant));
  const doubt = await confirmed(claim, port, grant);
  const without = (door) => ![door.grant, ...(door.others ?? [])].some((g) => g?.name === grant);
  if (doubt) return { sentence: `The grant is removed, but its node has not confirmed that: ${doubt}.`, tone: "warn", holds: whileDoor(claim, port, without) };
  if (other) return { sentence: `Your grant for ${other} has ended.`, holds: whileDoor(claim, port, without) };
  return { sentence: `Your access to port ${port} of ${claim} has ended.`, holds: whileDoor(claim, port, (door) => !door.grant) };
});
