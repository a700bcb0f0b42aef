// The view of bans, where an admin also makes and lifts them.

import { onAction } from "./actions.js";
import { send } from "./api.js";
import { h, muted, number, whole } from "./dom.js";
import { caveats, keptBans, listing, one } from "./parts.js";
import { sourceList, terms } from "./terms.js";
import { may } from "./visitor.js";

const namedFrom = (b) => [!b.source.startsWith("ban.") && h("div", {}, whole(b.source)), muted(`${number(b.size ?? 0)} networks`)];

// Lifting takes two presses, since it lets somebody in.
const lift = (b) => h("details", {},
  h("summary", { class: "whole", "aria-label": `Lift ban ${b.name}` }, "Lift"),
  h("form", { "data-action": "lift" }, h("input", { type: "hidden", name: "ban", value: b.name }), h("button", { class: "whole" }, "Lift it now")));

export const banColumns = () => ({
  Ban: (b) => whole(b.name),
  From: (b) => (b.source ? namedFrom(b) : sourceList(b.from)),
  Range: (b) => b.range ?? muted("all"),
  ...terms,
  ...(may("DELETE /v1/bans/{name}") && { End: lift }),
});

const field = (label, attributes) => h("label", { "data-key": attributes.name }, label, h("input", attributes));

const banForm = () => may("PUT /v1/bans/{name}") && h("details", { class: "new" },
  h("summary", {}, "Ban an address"),
  h("form", { class: "fields", "data-action": "ban", autocomplete: "off", autocapitalize: "none", spellcheck: "false" },
    field("From", { name: "from", placeholder: "Address or CIDR", required: "" }),
    field("Range", { name: "range", placeholder: "All ranges" }),
    field("For", { name: "for", placeholder: "24h, or no end" }),
    field("Reason", { name: "reason", maxlength: 200 }),
    h("label", { class: "check" }, h("input", { type: "checkbox", name: "force" }), "Even if it leaves a range nobody"),
    h("button", {}, "Ban")));

// A ban replaces one of the same name, which could shorten that. So each gets a new name.
function newName(source) {
  const random = [...crypto.getRandomValues(new Uint8Array(4))].map((byte) => byte.toString(16).padStart(2, "0")).join("");
  return `${source.replace(/[^A-Za-z0-9.]/g, "_").replace(/^[._]+/, "").slice(0, 60) || "ban"}-${random}`;
}

onAction("ban", async (fields, form) => {
  const from = fields.from.split(/[\s,]+/).filter(Boolean);
  const request = { from, range: fields.range || undefined, for: fields.for || undefined, reason: fields.reason };
  try {
    const ban = await send("PUT", one("bans", newName(from[0] ?? "")), { force: fields.force && "true" }, request);
    form.reset();
    return `Ban ${ban.name} is made. Its status says when the nodes have it.`;
  } catch (error) {
    error.message = error.message.replace(/(?<=\. )[^.]*--force.*/s, 'To ban even so, tick "Even if it leaves a range nobody"');
    throw error;
  }
});

onAction("lift", async ({ ban }) => {
  await send("DELETE", one("bans", ban));
  return `Ban ${ban} is lifted.`;
});

const list = listing("bans", "Bans", banColumns, "There are no bans.");

export const bans = {
  ...list,
  above: banForm,
  async load(here) {
    const [page, kept] = await Promise.all([list.load(here), keptBans()]);
    return { ...page, kept };
  },
  draw: (page, here) => [caveats(page.kept), list.draw(page, here)],
};
