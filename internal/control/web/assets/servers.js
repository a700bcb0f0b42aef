// The view of servers.

import { get } from "./api.js";
import { h, number, table } from "./dom.js";
import { everything } from "./parts.js";

export const servers = {
  title: "Servers",
  load: () => get("servers", everything),
  draw({ items }) {
    const total = items.reduce((sum, s) => sum + s.xdsStreams, 0);
    const share = (s) => [h("meter", { value: s.xdsStreams, max: total || 1, "aria-label": `share of ${s.name}` }), ` ${number(s.xdsStreams)}`];
    return table(items, { Server: (s) => s.name, Version: (s) => s.version, "xDS streams": share }, "No server has announced itself yet.");
  },
};
