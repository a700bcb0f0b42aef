// Shows moments and the time left.

import { now } from "./api.js";
import { h, muted } from "./dom.js";

export function inWords(milliseconds) {
  const seconds = Math.floor(milliseconds / 1000);
  if (seconds < 120) return `${seconds} s`;
  if (seconds < 7200) return `${Math.floor(seconds / 60)} min`;
  const hours = Math.floor(seconds / 3600);
  return hours < 48 ? `${hours} h` : `${Math.floor(hours / 24)} days${hours % 24 ? ` ${hours % 24} h` : ""}`;
}

// Swedish writes dates as ISO 8601 does.
const clock = new Intl.DateTimeFormat("sv", { dateStyle: "short", timeStyle: "medium" });
const zone = new Intl.DateTimeFormat("en", { timeZoneName: "short" });

// momentText is in the visitor's time zone, and names that.
export const momentText = (text) => `${clock.format(new Date(text))} ${zone.formatToParts(new Date(text)).at(-1).value}`;
export const moment = (text) => h("time", { datetime: text }, momentText(text).split(" ").map((part) => [h("span", { class: "whole" }, part), " "]));

// timeLeft counts down, since a view that has one is redrawn at every refresh.
export function timeLeft(expires) {
  const left = new Date(expires) - now();
  return h("span", { class: "countdown whole" }, left > 0 ? `${inWords(left)} left` : "ended");
}

// The server writes a duration of a second or more in these units, as in 1h30m.
const units = { h: 3600000, m: 60000, s: 1000 };
const milliseconds = (duration = "") => [...duration.matchAll(/([\d.]+)([hms])/g)].reduce((sum, [, count, unit]) => sum + count * units[unit], 0);

// lastCut is when the last of a grant's connections ends.
export const lastCut = ({ expires, keepOpen }) => new Date(Date.parse(expires) + milliseconds(keepOpen)).toISOString();

export const grantLeft = (g) => (g.keepOpen && new Date(g.expires) <= now() ? h("span", {}, "open connections only, ", timeLeft(lastCut(g))) : timeLeft(g.expires));

export const until = (expires) => (expires ? [timeLeft(expires), h("div", { class: "reason muted" }, moment(expires))] : muted("no end"));
