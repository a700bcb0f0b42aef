// The columns that grants and bans share.

import { h, number, whole } from "./dom.js";
import { reason, stateBadge } from "./parts.js";
import { until } from "./time.js";

const shown = 8;

// The rest is one text, since a list may have thousands.
export const sourceList = (from) => [
  from.slice(0, shown).map((source) => h("div", {}, whole(source))),
  from.length > shown && h("details", {}, h("summary", {}, `and ${number(from.length - shown)} more`), h("div", { class: "rest" }, from.slice(shown).join("\n"))),
];

export const terms = {
  Status: ({ status }) => [stateBadge(status.state), reason(status.reason)],
  Until: (it) => until(it.expires),
  By: (it) => whole(it.owner),
  Reason: (it) => it.reason,
};
