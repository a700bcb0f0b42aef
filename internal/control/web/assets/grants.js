// The view of grants.

import { muted, whole } from "./dom.js";
import { link, listing } from "./parts.js";
import { sourceList, terms } from "./terms.js";

export const grantColumns = {
  Grant: (g) => whole(g.name),
  Claim: (g) => link("claims", g.claim),
  Port: (g) => g.port ?? muted("all"),
  From: (g) => sourceList(g.from),
  ...terms,
};

export const grants = listing("grants", "Grants", grantColumns, "There are no grants.");
