// Knows who is signed in, and what the server lets that role do.

import { get } from "./api.js";

let known = null;

export const visitor = () => known;
export const forgetVisitor = () => { known = null; };
export const loadVisitor = () => get("overview/visitor");
export const setVisitor = (it) => { known = it; };

// may takes a route as the server names it, such as "PUT /v1/bans/{name}".
export const may = (route) => known?.may.includes(route) ?? false;

// ifMay reads a path only if the role may, and otherwise gives null.
export const ifMay = (path, params) => (may(`GET /v1/${path}`) ? get(path, params) : null);
