//go:build e2e && linux

package web_test

import (
	"testing"

	"github.com/chromedp/chromedp"
	"github.com/chromedp/chromedp/kb"
)

func TestTheHistoryTellsWhoHadAPortAndWhoWasLetIn(t *testing.T) {
	s := smallSite(t, 1)
	s.put(arena(1, 1))
	s.put(arena(2, 1))
	s.grant("home", "arena-1", "198.51.100.7")
	s.ban("flood", "game", "198.51.0.0/16")
	must(t, s.berth.RemoveGrant(t.Context(), "home"))
	must(t, s.berth.Release(t.Context(), "arena-1", ""))

	s.search("edge-1:7101")
	s.follow(`#content a[href^="#/history"]`)
	s.await(firstColumn, "[home arena-1 tools]")
	s.await(row("arena-1"), "released, by admin")

	s.visit("history")
	s.eval(`document.querySelector("#content [name=source]").focus()`)
	s.do(chromedp.KeyEvent("198.51.100.7" + kb.Enter))
	s.await(firstColumn, "[flood home game]")
	for _, text := range []string{"arena-1", "7101/tcp", "removed, by admin", "crashes in round 3"} {
		s.await(row("home"), text)
	}
	s.await(row("flood"), "holds now")
	s.photographEveryWay("history")

	s.open("#/history?since=soon")
	s.shows(`Since: "soon" is not a duration`)
	s.await(`document.querySelector("#content [name=since]").value`, "soon")
}
