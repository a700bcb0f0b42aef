// Carries out what a visitor asks for. A view draws a form with data-action, and
// registers that action here. Requests carry the token in a header, which
// another site's page can neither read nor have the browser add.

import { refusalText } from "./words.js";

const actions = new Map();

// onAction registers act(fields, form), which resolves to a sentence about what it has done, or
// to {sentence, tone, holds}. The sentence then goes once holds(the view's data) is false.
export const onAction = (name, act) => actions.set(name, act);

async function outcomeOf(form) {
  const fields = Object.fromEntries([...new FormData(form)].map(([name, value]) => [name, value.trim()]));
  try {
    const done = await actions.get(form.dataset.action)(fields, form);
    return { tone: "good", ...(typeof done === "object" ? done : { sentence: done ?? "" }) };
  } catch (error) {
    return { tone: "bad", sentence: error.status ? refusalText(error) : `The server did not answer, so this may or may not have been done: ${error.message}` };
  }
}

// steerActions listens below root. It calls tell(outcome) as an action begins, and as it ends.
export function steerActions(root, tell) {
  // A redrawing may give a form another action while its first is under way. Only a repeat is dropped.
  const underWay = new WeakMap();
  root.addEventListener("submit", async (event) => {
    const form = event.target;
    event.preventDefault();
    if (underWay.get(form)?.action === form.dataset.action) return;
    const mine = { action: form.dataset.action };
    underWay.set(form, mine);
    tell({ tone: "muted", sentence: "Working…" });
    const outcome = await outcomeOf(form);
    const latest = underWay.get(form) === mine;
    if (latest) underWay.delete(form);
    if (latest || outcome.tone === "bad") tell(outcome);
  });
}
