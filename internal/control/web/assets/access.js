// The views of grants, bans and named sources.

import { get } from "./api.js";
import { badge, link, muted, number } from "./dom.js";
import { pageSize, reason } from "./parts.js";

const shown = 8;
const from = (it) => [it.from.slice(0, shown).map((source) => badge(source)), it.from.length > shown && muted(`and ${number(it.from.length - shown)} more`)];

const namedFrom = (b) => [!b.source.startsWith("ban.") && badge(b.source), muted(`${number(b.size ?? 0)} networks`)];

const terms = {
  Until: (it) => (it.expires ? new Date(it.expires).toLocaleString() : muted("no end")),
  By: (it) => it.owner,
  Reason: (it) => it.reason,
};

export const grantColumns = { Grant: (g) => g.name, Claim: (g) => link("claims", g.claim), Port: (g) => g.port ?? muted("all"), From: from, ...terms };
export const banColumns = { Ban: (b) => b.name, From: (b) => (b.source ? namedFrom(b) : from(b)), Range: (b) => b.range ?? muted("all"), ...terms };

const origin = (s) => ["dns", "url", "interface", "file"].filter((kind) => s[kind]).map((kind) => `${kind} ${s[kind]}`)[0] ?? (s.ofBan ? "list of a ban" : "list");

export const sourceColumns = {
  Source: (s) => s.name,
  From: origin,
  Networks: (s) => !s.interface && number(s.status?.size ?? 0),
  Refreshed: ({ status }) => (status?.refreshed ? new Date(status.refreshed).toLocaleString() : badge("never: it has nobody", "bad")),
  Problem: ({ status }) => status?.error && [status.refreshed && badge("keeps its last value", "warn"), reason(status.error)],
};

export const grantsOf = (claim) => get("grants", { claim, limit: pageSize });
