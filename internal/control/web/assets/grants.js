// The view of grants.

import { muted, whole } from "./dom.js";
import { inRanges, link, listing, reason } from "./parts.js";
import { sourceList, terms } from "./terms.js";
import { grantLeft, moment } from "./time.js";

export const grantColumns = {
  Grant: (g) => whole(g.name),
  Claim: (g) => (g.service ? [muted("service "), link("services", g.service)] : link("claims", g.claim)),
  Port: (g) => [g.port ?? muted("all"), inRanges(g)],
  From: (g) => sourceList(g.from),
  ...terms,
  Until: (g) => [grantLeft(g), reason(moment(g.expires)), g.keepOpen && reason(`open connections ${g.keepOpen} more`)],
};

export const grants = listing("grants", "Grants", grantColumns, "There are no grants.");
