// The view of grants.

import { muted, whole } from "./dom.js";
import { link, listing, reason } from "./parts.js";
import { sourceList, terms } from "./terms.js";

export const grantColumns = {
  Grant: (g) => whole(g.name),
  Claim: (g) => (g.service ? [muted("service "), link("services", g.service)] : link("claims", g.claim)),
  Port: (g) => g.port ?? muted("all"),
  From: (g) => sourceList(g.from),
  ...terms,
  Until: (g) => [terms.Until(g), g.keepOpen && reason(`open connections ${g.keepOpen} more`)],
};

export const grants = listing("grants", "Grants", grantColumns, "There are no grants.");
