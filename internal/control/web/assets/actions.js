// Carries out what a visitor asks for. A view draws a form with data-action, and
// registers that action here. Requests carry the token in a header, which
// another site's page can neither read nor have the browser add.

import { refusalText } from "./words.js";

const actions = new Map();

// onAction registers act(fields, form), which resolves to a sentence about what it has done.
export const onAction = (name, act) => actions.set(name, act);

// steerActions listens below root. It calls done(sentence, failed) after each action.
export function steerActions(root, done) {
  const underWay = new WeakSet();
  root.addEventListener("submit", async (event) => {
    const form = event.target;
    event.preventDefault();
    if (underWay.has(form)) return;
    underWay.add(form);
    const fields = Object.fromEntries([...new FormData(form)].map(([name, value]) => [name, value.trim()]));
    try {
      done(await actions.get(form.dataset.action)(fields, form), false);
    } catch (error) {
      done(error.status ? refusalText(error) : `The server did not answer, so this may or may not have been done: ${error.message}`, true);
    } finally {
      underWay.delete(form);
    }
  });
}
