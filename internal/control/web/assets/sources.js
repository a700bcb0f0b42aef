// The view of named sources.

import { badge, number } from "./dom.js";
import { listing, reason } from "./parts.js";
import { moment } from "./time.js";

const origin = (s) => ["dns", "url", "interface", "file"].filter((kind) => s[kind]).map((kind) => `${kind} ${s[kind]}`)[0] ?? (s.ofBan ? "list of a ban" : "list");

export const namedSources = listing("sources", "Sources", {
  Source: (s) => s.name,
  From: origin,
  Networks: (s) => !s.interface && number(s.status?.size ?? 0),
  Refreshed: ({ status }) => (status?.refreshed ? moment(status.refreshed) : badge("never: it has nobody", "bad")),
  Problem: ({ status }) => status?.error && [status.refreshed && badge("keeps its last value", "warn"), reason(status.error)],
}, "There are no named sources. Define them in berth.yaml.");
