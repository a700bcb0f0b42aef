// Routes between the views, and keeps the one on screen up to date.
//
// A view asks for one page of what it shows, once a second, and is redrawn only
// when the answer differs. So the cost does not grow with the cluster.

import { steerActions } from "./actions.js";
import { Refusal, token } from "./api.js";
import { h, href } from "./dom.js";
import { patchChildren } from "./patch.js";
import { steerPortMaps } from "./portmap.js";
import { withSearch } from "./search.js";
import { beginSignIn, endSignIn, finishSignIn, hasAnswer, loadOffer, wasSentHere } from "./signin.js";
import { inWords } from "./time.js";
import { firstSection, sections } from "./views.js";
import { forgetVisitor, loadVisitor, may, setVisitor, visitor } from "./visitor.js";
import { failureText, refusalText } from "./words.js";

const refreshEvery = 1000;
// A server that hangs gives no error for a while, so age alone marks data as stale.
const staleAfter = 4000;
const $ = (id) => document.getElementById(id);

let timer;
let latest = 0; // counts refreshes, so that a slow answer cannot replace a newer one
let drawn = null; // what is on screen: {hash, json, at, failed}
let outcomeHolds = null; // says of a view's data whether the last action's sentence is still true

function route() {
  const [path, query] = location.hash.slice(2).split("?");
  const [given, encoded = ""] = path.split("/");
  const section = Object.hasOwn(sections, given) ? given : firstSection(visitor()?.role);
  const name = new URLSearchParams(`name=${encoded}`).get("name");
  const view = withSearch((name && sections[section].one) || sections[section].all);
  return { section, name, view, params: Object.fromEntries(new URLSearchParams(query)) };
}

function say(id, text) {
  $(id).hidden = !text;
  if ($(id).textContent !== text) $(id).textContent = text;
}

function markAge() {
  const stale = drawn !== null && (drawn.failed || Date.now() - drawn.at > staleAfter);
  $("content").classList.toggle("stale", stale);
  say("age", stale ? `This is ${inWords(Date.now() - drawn.at)} old, and may be out of date.` : "");
}

function markLoading(loading) {
  $("content").ariaBusy = loading;
  $("loading").hidden = !loading || $("content").hasChildNodes();
}

function clear() {
  drawn = null;
  $("content").replaceChildren();
  markAge();
}

function draw(data, here) {
  if (outcomeHolds?.(data.own) === false) say("outcome", "");
  const json = JSON.stringify(data);
  if (drawn?.hash !== location.hash || drawn.json !== json || $("content").querySelector(".countdown")) {
    const hadFocus = $("content").contains(document.activeElement);
    patchChildren($("content"), h("div", {}, here.view.draw(data, here)));
    if (hadFocus && !$("content").contains(document.activeElement)) $("title").focus({ preventScroll: true });
  }
  drawn = { hash: location.hash, json, at: Date.now(), failed: false };
  markAge();
}

function showView() {
  $("view").hidden = false;
  $("sign-in").hidden = true;
  $("sign-out").hidden = !token.get();
  say("person", visitor()?.person ? visitor().token : "");
}

// abandonRefresh drops the answers that are on their way, and asks for no more.
function abandonRefresh() {
  clearTimeout(timer);
  latest++;
}

// signOut needs no answer from the server.
function signOut(why) {
  abandonRefresh();
  token.clear();
  forgetVisitor();
  showHeading();
  clear();
  say("outcome", "");
  say("notice", why);
  say("incomplete", "");
  $("view").hidden = true;
  $("sign-out").hidden = true;
  say("person", "");
  $("sign-in").hidden = false;
  $("token").focus();
  offerProvider();
}

async function offerProvider() {
  const { issuer } = await loadOffer();
  say("provider", issuer ? `Sign in with ${new URL(issuer).host}` : "");
  say("token-use", issuer ? "Or give a token." : "This server needs a token.");
  if (issuer && !$("token").value) $("provider").focus();
}

// goToProvider leaves its words up, since the browser too may have to wait for the provider.
function goToProvider() {
  say("notice", "");
  beginSignIn((host) => say("waiting", `Waiting for ${host}…`)).catch((error) => {
    say("waiting", "");
    say("notice", failureText(error));
  });
}

// start takes in the provider's answer, if the visitor has come back with one.
async function start() {
  if (wasSentHere() && !token.get()) {
    signOut("");
    goToProvider();
    return;
  }
  try {
    if (hasAnswer()) {
      say("waiting", "Waiting for the provider to confirm who you are…");
      await finishSignIn().finally(() => say("waiting", ""));
    }
  } catch (error) {
    if (!token.get()) {
      signOut(failureText(error));
      return;
    }
  }
  navigate();
}

function failed(error, incomplete) {
  const refused = error.status >= 400 && error.status < 500;
  if (refused || drawn?.hash !== location.hash) clear();
  else drawn.failed = true;
  markAge();
  if (refused) say("notice", refusalText(error));
  else if (error.status === 503 && incomplete) say("notice", "This cannot be shown until the data is complete. Proxies keep the endpoints that they have.");
  else if (error.status) say("notice", `The server cannot answer now. ${refusalText(error)}`);
  else say("notice", `The server does not answer: ${error.message}`);
}

async function load(here) {
  if (!may(sections[here.section].needs)) throw new Refusal(403, `your role, ${visitor().role}, may not see this`);
  return here.view.load(here);
}

// greet learns who the visitor is, which decides the tabs and the first screen.
async function greet(mine) {
  const it = await loadVisitor();
  if (mine !== latest) return it;
  const changed = visitor()?.role !== it.role;
  setVisitor(it);
  if (changed) showHeading();
  return it;
}

async function refresh() {
  abandonRefresh();
  const mine = latest;
  const greeted = greet(mine);
  const [info, loaded] = await Promise.allSettled([greeted, visitor() ? load(route()) : greeted.then(() => load(route()))]);
  if (mine !== latest) return;
  markLoading(false);
  const error = loaded.reason ?? info.reason;
  if (error?.status === 401) {
    signOut(visitor()?.person ? "Your sign-in has ended." : refusalText(error));
    return;
  }
  timer = setTimeout(() => document.hidden || refresh(), refreshEvery);
  const incomplete = info.value?.incomplete;
  if (info.value) say("incomplete", incomplete ? `The data is incomplete: ${incomplete}` : "");
  showView();
  if (error) {
    failed(error, incomplete);
    return;
  }
  say("notice", "");
  draw(loaded.value, route());
}

const refreshIfSignedIn = () => $("sign-in").hidden && refresh();

function showHeading() {
  const { section, name, view } = route();
  const tabs = Object.entries(sections).filter(([, { tab, needs }]) => tab && may(needs));
  patchChildren($("tabs"), h("nav", {}, tabs.map(([key, { tab }]) => h("a", { href: href(key), "data-key": key, "aria-current": key === section && "page" }, tab))));
  const title = view.title ?? `${view.titlePrefix ?? ""}${name}`;
  $("title").textContent = title;
  document.title = `${title} · Berth`;
}

function navigate() {
  const { section, params } = route();
  showHeading();
  say("outcome", "");
  $("search").value = params.search ?? "";
  $("question").hidden = section !== "explain";
  for (const field of $("question").querySelectorAll("[name]")) {
    field.value = params[field.name] ?? field.dataset.default ?? "";
  }
  clear(); // the last view's data must not stand under this one's title
  say("notice", "");
  markLoading(true);
  refreshIfSignedIn();
}

addEventListener("hashchange", () => {
  navigate();
  const unanswered = !$("question").hidden && $("question").querySelector(":invalid");
  (unanswered || $("title")).focus();
});
document.addEventListener("visibilitychange", () => {
  markAge();
  if (!document.hidden) refreshIfSignedIn();
});
document.addEventListener("keydown", (event) => {
  if (event.key === "/" && !(event.target instanceof HTMLInputElement)) {
    event.preventDefault();
    $("search").focus();
  }
});
$("search").addEventListener("input", () => {
  const { section, name, params } = route();
  markLoading(true);
  history.replaceState(null, "", href(section, name, { ...params, search: $("search").value.trim(), after: "" }));
  abandonRefresh();
  timer = setTimeout(refresh, 120);
});
$("question").addEventListener("submit", (event) => {
  event.preventDefault();
  const answers = [...new FormData($("question"))].map(([name, value]) => [name, value.trim()]);
  history.replaceState(null, "", href("explain", "", Object.fromEntries(answers)));
  $("search").value = "";
  clear();
  markLoading(true);
  refresh();
});
$("sign-in").addEventListener("submit", async (event) => {
  event.preventDefault();
  token.set($("token").value.replace(/[^!-~]/g, "")); // pasting may bring spaces that no header can carry
  $("token").value = "";
  await refresh();
  $("title").focus();
});
$("provider").addEventListener("click", goToProvider);
addEventListener("pageshow", (event) => event.persisted && say("waiting", "")); // the visitor has come back with the browser's button
$("sign-out").addEventListener("click", () => {
  if (visitor()?.person) endSignIn().catch((error) => say("notice", `This tab has forgotten your sign-in, but the server has not ended it: ${error.message}`));
  signOut("");
});
setInterval(markAge, refreshEvery);
steerPortMaps($("content"));
steerActions($("content"), ({ sentence, tone, holds }) => {
  say("outcome", sentence);
  $("outcome").className = tone;
  outcomeHolds = holds;
  if (tone !== "muted") refreshIfSignedIn();
});
start();
