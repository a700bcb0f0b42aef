//go:build e2e && linux

package web_test

import (
	"fmt"
	"testing"
	"time"

	"github.com/chromedp/chromedp"
	"github.com/chromedp/chromedp/kb"

	"github.com/berth/berth/api"
	"github.com/berth/berth/client"
)

func (s *site) grant(name, claim string, from api.Source) {
	_, err := s.berth.PutGrant(s.t.Context(), api.Grant{Name: name, Claim: claim, Port: "admin", From: []api.Source{from}, For: api.Duration(time.Hour), Reason: "the server crashes in round 3, and nobody knows why yet"})
	must(s.t, err)
}

func (s *site) ban(name, rangeName string, from ...api.Source) {
	_, err := s.berth.PutBan(s.t.Context(), api.Ban{Name: name, Range: rangeName, From: from})
	must(s.t, err)
}

// visit opens a view, and waits until it is drawn.
func (s *site) visit(view string) {
	s.t.Helper()
	s.eval(`document.querySelector("#content").ariaBusy = true`)
	s.open("#/" + view)
	s.await(`document.querySelector("#content").ariaBusy`, "false")
}

// search replaces the text in the search box.
func (s *site) search(text string) {
	s.t.Helper()
	s.await(`(document.querySelector("#search").focus(), document.querySelector("#search").select(), document.activeElement.id)`, "search")
	s.do(chromedp.KeyEvent(text))
}

func TestAnAddressFindsWhatCoversItAndWhatDecides(t *testing.T) {
	s := smallSite(t, 1)
	s.put(arena(1, 1))
	s.grant("home", "arena-1", "198.51.100.0/24")
	s.grant("other", "arena-1", "192.0.2.1")
	s.ban("flood", "game", "198.51.0.0/16")
	var many []api.Source
	for i := range api.MaxSources {
		many = append(many, api.Source(fmt.Sprintf("100.64.%d.%d", i/256, i%256)))
	}
	s.ban("list", "", many...)
	for _, c := range [][3]string{
		{"grants", "198.51.100.7", "home"}, {"grants", "198.51.100.0/24", "home"}, {"grants", "192.0.", "other"},
		{"bans", "198.51.100.7", "flood"}, {"bans", "198.51.0.0/16", "flood"}, {"bans", "100.64.15.255", "list"},
		{"claims/arena-1", "198.51.100.7", "home"},
	} {
		s.visit(c[0])
		s.search(c[1])
		s.await(`document.querySelectorAll("tr[data-key$=list], tr[data-key$=flood]").length < 2 && document.querySelectorAll("tr[data-key$=home], tr[data-key$=other]").length < 2`, "true")
		s.await(row(c[2]), "admin")
	}
	s.await(row("game"), `ban "flood" shuts 198.51.0.0/16 out`)
	s.await(row("tools"), "only at granted ports")
	s.await(row("tools"), "home")
	s.photographEveryWay("address")
	s.search("10.1.0.7")
	s.await(row("tools"), "allows 10.1.0.0/24")
	s.search("10.1.0.777")
	s.shows("10.1.0.777", "is not an")

	s.open("#/bans")
	s.follow("tr[data-key$=list] summary")
	s.shows("4,088 more", "100.64.15.255")
}

func TestABanIsShownToWinOverAGrant(t *testing.T) {
	s := smallSite(t, 1)
	s.startAgent(1)
	s.put(arena(1, 1))
	s.grant("home", "arena-1", "198.51.100.7")
	s.open("#/claims/arena-1")
	s.await(row("home"), "enforced")
	s.ban("flood", "", "198.51.100.0/24")
	s.await(row("home"), "banned")
	s.await(row("home"), `ban "flood"`)
	s.lacks("Also open to")
}

func TestWhatASilentAgentHasIsNotKnown(t *testing.T) {
	s := smallSite(t, 1, "--silent-after", "3s")
	agent := s.startAgent(1)
	c := arena(1, 1)
	c.Ports = append(c.Ports, api.Port{Name: "loose", HostPort: 9999})
	s.put(c)
	s.open("#/claims/arena-1")
	s.await(row("admin"), "Open to 10.1.0.0/24")
	s.await(row("loose"), "unguarded")
	agent.Kill()
	s.await(row("admin"), "unknown")
	s.lacks("not enforced")
	s.open("#/ranges")
	s.await(row("tools"), "not known on 1 of 1 nodes")
	s.lacks("not enforced")

	s.grant("home", "arena-1", "198.51.100.7")
	s.ban("flood", "game", "203.0.113.0/24")
	for view, name := range map[string]string{"grants": "home", "bans": "flood"} {
		s.open("#/" + view)
		s.await(row(name), "unknown")
	}
}

func TestExplainHasAThirdState(t *testing.T) {
	s := smallSite(t, 1)
	s.startAgent(1)
	s.put(api.Claim{Name: "four", Node: "edge-1", ManagedBy: "nomad", Ports: []api.Port{{HostPort: 7005, Family: api.IPv4}}})
	s.open("#/explain?node=edge-1&port=7005&from=2001:db8::7")
	s.shows("nothing answers over")
	s.await(`document.querySelector("dd[data-key=Verdict] .badge").innerText`, "nothing answers")
}

func TestGrantsKeepWordsWholeAndShowTheTimeLeft(t *testing.T) {
	s := smallSite(t, 1)
	c := arena(1, 1)
	c.Name = "arena-x7k2p-9fq4w.games.0f3c2a"
	s.put(c)
	s.grant(c.Name+".admin.4f09c2", c.Name, "2001:db8:1234:5678::/64")
	s.do(chromedp.EmulateViewport(1280, 800))
	s.open("#/grants")
	s.shows("59 min left", "UTC")
	broken := s.eval(`(() => {
		const broken = [], texts = document.createTreeWalker(document.querySelector("tbody"), NodeFilter.SHOW_TEXT);
		while (texts.nextNode()) for (const word of texts.currentNode.data.matchAll(/[\w:\/]+/g)) {
			const range = new Range();
			range.setStart(texts.currentNode, word.index);
			range.setEnd(texts.currentNode, word.index + word[0].length);
			if (range.getClientRects().length > 1) broken.push(word[0]);
		}
		const content = document.querySelector("#content");
		return content.scrollWidth > content.clientWidth ? "the table is too wide" : broken;
	})()`)
	if broken != "" {
		t.Errorf("at 1280 pixels these are broken: %s", broken)
	}
	s.photographEveryWay("grants")
}

func TestRoleAccessSeesItsOwnPart(t *testing.T) {
	s := newSite(t)
	s.addRanges(api.Span{First: 7000, Last: 7099}, api.Span{First: 7100, Last: 7299}, 1)
	s.put(arena(1, 1))
	s.ban("flood", "", "203.0.113.0/24")
	dev, err := s.berth.CreateToken(t.Context(), api.Token{Name: "dev", Role: api.RoleAccess})
	must(t, err)
	s.signIn(dev.Secret)
	s.shows("no server that you may be let in to")
	s.open("#/claims")
	s.shows("arena-1")
	for _, view := range []string{"ranges", "claims/arena-1", "grants", "claims?search=203.0.113.9", "claims?search=arena"} {
		s.open("#/" + view)
		s.await(`location.hash + " " + document.querySelector("#content").ariaBusy + " " + document.querySelector("#notice").hidden`, view+" false true")
		if n := s.eval(`document.querySelectorAll('a[href^="#/nodes"], a[href^="#/bans"], a[href^="#/services"]').length`); n != "0" {
			t.Errorf("%s has %s links to what the role may not see", view, n)
		}
	}
	s.open("#/claims/arena-1")
	s.await(row("admin"), "10.0.0.1:7101")
	s.open("#/bans")
	s.shows("Your role, access, may not see this")
	s.lacks("/v1/")
}

func TestAnAdminBansAndLifts(t *testing.T) {
	s := smallSite(t, 1)
	s.open("#/bans")
	s.follow(".new summary")
	s.do(chromedp.KeyEvent("\t10.1.0.5/24" + kb.Enter))
	s.shows("has host bits set")
	s.eval(`document.activeElement.select()`)
	s.do(chromedp.KeyEvent("203.0.113.0/24\tgame\t2h\t" + markup + kb.Enter))
	s.await(`document.querySelector("tbody")?.innerText`, markup)
	bans, err := s.berth.Bans(t.Context())
	if err != nil || len(bans) != 1 || bans[0].Range != "game" || bans[0].For != api.Duration(2*time.Hour) || s.eval(`document.querySelectorAll("main img").length`) != "0" {
		t.Fatalf("the bans are %+v, %v, or the reason made an element", bans, err)
	}
	s.photographEveryWay("bans")

	t.Log("a ban that leaves a private range nobody is asked for by name")
	s.eval(`document.querySelector(".new [name=from]").focus()`)
	s.do(chromedp.KeyEvent("any" + kb.Enter))
	s.shows("To ban even so")
	s.lacks("--force")

	s.follow("tbody summary")
	s.follow("tbody button")
	s.shows("There are no bans")

	t.Log("a reader has no buttons")
	s.ban("flood", "", "203.0.113.0/24")
	reader, err := s.berth.CreateToken(t.Context(), api.Token{Name: "dashboard", Role: api.RoleReader})
	must(t, err)
	s.follow("#sign-out")
	s.signIn(reader.Secret)
	s.await(row("flood"), "203.0.113.0/24")
	if n := s.eval(`document.querySelectorAll("#content form").length`); n != "0" {
		t.Errorf("a reader has %s forms", n)
	}

	t.Log("another site's page cannot use the visitor's sign-in")
	s.follow("#sign-out")
	s.signIn(adminSecret)
	s.shows("Ban an address")
	s.do(chromedp.Navigate("http://localhost:4780/healthz"))
	_, err = chromedp.Run(s.browser, chromedp.Evaluate[bool](fmt.Sprintf(`Promise.allSettled([
		fetch("%[1]s/v1/bans/flood", { method: "DELETE", credentials: "include" }),
		fetch("%[1]s/v1/bans/theirs", { method: "PUT", credentials: "include", body: '{"from":["192.0.2.1"]}' }),
	]).then(() => true)`, client.DefaultServer), chromedp.EvalAwaitPromise))
	must(t, err)
	if bans, err = s.berth.Bans(t.Context()); err != nil || len(bans) != 1 || bans[0].Name != "flood" {
		t.Errorf("the bans are %+v, %v", bans, err)
	}
}
