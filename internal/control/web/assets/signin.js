// Signs a person in through the cluster's provider. The attempt's secret stays in
// this tab, so an answer that another site sends the browser here with is refused.

import { Refusal, get, send, token } from "./api.js";

const attemptKey = "berth-attempt";
const beginPrefix = "#sign-in?";
const answerPrefix = "#signed-in?";

// loadOffer resolves to {issuer, url}, which are absent where nobody can sign in.
export const loadOffer = () => get("sign-in").catch(() => ({}));

// beginSignIn calls waitsFor(host) once it knows the provider.
export async function beginSignIn(waitsFor) {
  const { url: home, issuer } = await get("sign-in");
  // The provider answers only to that address, and a tab's storage is for one.
  if (home && new URL(home).origin !== location.origin) {
    location.assign(`${home}/${beginPrefix}${encodeURIComponent(location.hash)}`);
    return;
  }
  if (issuer) waitsFor(new URL(issuer).host);
  const { url, secret } = await send("POST", "sign-in", {}, {});
  sessionStorage.setItem(attemptKey, JSON.stringify({ secret, view: location.hash }));
  location.assign(url);
}

// wasSentHere reports whether the visitor asked to sign in at another of the server's addresses. It goes back to the view that was asked for.
export function wasSentHere() {
  if (!location.hash.startsWith(beginPrefix)) return false;
  const view = new URLSearchParams(`view=${location.hash.slice(beginPrefix.length)}`).get("view");
  history.replaceState(null, "", view.startsWith("#/") ? view : "#/");
  return true;
}

export const hasAnswer = () => location.hash.startsWith(answerPrefix);

// finishSignIn takes the provider's answer out of the address, and goes back to the view that was asked for.
export async function finishSignIn() {
  const answer = new URLSearchParams(location.hash.slice(answerPrefix.length));
  const attempt = JSON.parse(sessionStorage.getItem(attemptKey));
  sessionStorage.removeItem(attemptKey);
  history.replaceState(null, "", attempt?.view || "#/");
  if (!attempt) throw new Refusal(400, "that sign-in was not begun in this tab, so it does not count");
  if (answer.has("error")) throw new Refusal(400, `the provider refused the sign-in: ${answer.get("error_description") ?? answer.get("error")}`);
  const { secret } = await send("POST", "sign-ins", {}, { secret: attempt.secret, state: answer.get("state") ?? "", code: answer.get("code") ?? "" });
  token.set(secret);
}

export const endSignIn = () => send("DELETE", "sign-in");
