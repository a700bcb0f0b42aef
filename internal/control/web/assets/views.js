// The sections of the page, in the order of their tabs.
//
// A section has a view of all its things, perhaps a view of one, and the route
// that a role needs for them. A view has:
//
//   title       or titlePrefix, which stands before the thing's name
//   load(here)  reads what it shows; here is {section, name, params}
//   draw(data, here)
//   filters     set if it narrows itself to params.search
//   above()     if set, draws what stays during a search

import { bans } from "./bans.js";
import { claim, claims } from "./claims.js";
import { doors } from "./doors.js";
import { explain, port } from "./explain.js";
import { grants } from "./grants.js";
import { history } from "./history.js";
import { node, nodes } from "./nodes.js";
import { ranges } from "./ranges.js";
import { servers } from "./servers.js";
import { service, services } from "./services.js";
import { namedSources } from "./sources.js";

export const sections = {
  ranges: { tab: "Ranges", needs: "GET /v1/ranges", all: ranges },
  nodes: { tab: "Nodes", needs: "GET /v1/overview", all: nodes, one: node },
  claims: { tab: "Claims", needs: "GET /v1/claims", all: claims, one: claim },
  services: { tab: "Services", needs: "GET /v1/services", all: services, one: service },
  "let-me-in": { tab: "Let me in", needs: "GET /v1/overview/doors", all: doors },
  grants: { tab: "Grants", needs: "GET /v1/grants", all: grants },
  bans: { tab: "Bans", needs: "GET /v1/bans", all: bans },
  sources: { tab: "Sources", needs: "GET /v1/sources", all: namedSources },
  ports: { needs: "GET /v1/claims", all: claims, one: port },
  explain: { tab: "Explain", needs: "GET /v1/explain", all: explain },
  history: { tab: "History", needs: "GET /v1/history", all: history },
  servers: { tab: "Servers", needs: "GET /v1/servers", all: servers },
};

// firstSection names a role's first screen.
export const firstSection = (role) => (role === "access" ? "let-me-in" : "ranges");
