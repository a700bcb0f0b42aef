// Calls the HTTP API with the visitor's token.

const key = "berth-token";

export const token = {
  get: () => sessionStorage.getItem(key),
  set: (secret) => sessionStorage.setItem(key, secret),
  clear: () => sessionStorage.removeItem(key),
};

export class Refusal extends Error {
  constructor(status, detail) {
    super(detail);
    this.status = status;
  }
}

// skew is how far the server's clock is ahead of the visitor's.
let skew = 0;
export const now = () => Date.now() + skew;

// send takes a path below v1/. It is relative, so the page works behind a proxy's prefix.
export async function send(method, path, params = {}, body = undefined) {
  const query = new URLSearchParams(Object.entries(params).filter(([, value]) => value));
  const headers = { ...(token.get() && { Authorization: `Bearer ${token.get()}` }), ...(body && { "Content-Type": "application/json" }) };
  const response = await fetch(`v1/${path}?${query}`, { method, headers, body: body && JSON.stringify(body), cache: "no-store", signal: AbortSignal.timeout(10000) });
  const ahead = Date.parse(response.headers.get("Date")) - Date.now();
  skew = Math.abs(ahead) > 5000 ? ahead : 0; // the header has whole seconds, and takes time to arrive
  if (response.ok) return response.status === 204 ? null : response.json();
  const problem = await response.json().catch(() => null); // a proxy's error is not JSON
  throw new Refusal(response.status, problem?.detail ?? `HTTP status ${response.status}`);
}

export const get = (path, params) => send("GET", path, params);

// orNull is for facts that a limited token may not read.
export const orNull = (request) => Promise.resolve(request).catch((error) => {
  if (error.status === 403) return null;
  throw error;
});

// spans turns "7000-7099,7300" into [[7000, 7099], [7300, 7300]].
export const spans = (text = "") => text.split(",").filter(Boolean).map((span) => {
  const [first, last = first] = span.split("-").map(Number);
  return [first, last];
});
