// Puts the server's messages in the page's terms. The server advises commands and flags, which a visitor does not have.

import { token } from "./api.js";

const capital = (text) => text.charAt(0).toUpperCase() + text.slice(1);

// withoutCommands keeps a message's clauses up to the first that advises a command or a flag.
function withoutCommands(text) {
  const clauses = text.split("; ");
  const first = clauses.findIndex((clause) => /\bberth [a-z]|(^|\s)--[a-z]|BERTH_/.test(clause));
  return clauses.slice(0, first > 0 ? first : undefined).join("; ");
}

// A form has a field for each of a question's flags.
export const withFields = (text) => text.replace(/\bgive --(\w+)( \S+$)?/, (_, flag) => `fill in ${capital(flag)}`);

// failureText is for a sign-in. It may start with a person's name, which stays as it is.
export const failureText = (error) => (error.status ? `You are not signed in: ${withoutCommands(error.message).replace(/^the sign-in failed: /, "")}.` : `The server does not answer: ${error.message}`);

export function refusalText(error) {
  if (error.status === 401 && error.message.startsWith("your sign-in")) return "Your sign-in has ended.";
  if (error.status === 401) return token.get() ? "This token is unknown or has been revoked, or its time is over. Ask an admin for a new one." : "";
  const text = withoutCommands(error.message).replace(/^(\w+)=(.*?) is not /, (_, name, value) => `${name}: "${value}" is not `);
  return `${capital(text)}.`;
}
