//go:build e2e && linux

package web_test

import (
	"context"
	"fmt"
	"net/netip"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/chromedp/chromedp"
	"github.com/chromedp/chromedp/kb"

	"github.com/berth/berth/api"
	"github.com/berth/berth/client"
	"github.com/berth/berth/internal/testkit/lab"
)

// startAgent runs a real agent on the site's host, as the node with this number.
func (s *site) startAgent(node int, flags ...string) *lab.Process {
	args := []string{"agent", "--node", fmt.Sprint("edge-", node), "--address", fmt.Sprint("10.0.0.", node), "--data", s.t.TempDir(), "--token-file", s.tokenFile}
	return s.host.Start(lab.Build(s.t, "./cmd/berth"), append(args, flags...)...)
}

// smallSite has two ranges and nodes without agents, and is signed in.
func smallSite(t *testing.T, nodes int, serverFlags ...string) *site {
	s := newSite(t, serverFlags...)
	s.addRanges(api.Span{First: 7000, Last: 7099}, api.Span{First: 7100, Last: 7299}, nodes)
	s.signIn(adminSecret)
	s.shows("Sign out")
	return s
}

// row is an expression for the text of the first row about something.
func row(name string) string {
	return fmt.Sprintf(`[...document.querySelectorAll("tbody tr")].find((tr) => tr.cells[0].innerText === %q)?.innerText`, name)
}

const firstColumn = `"[" + [...document.querySelectorAll("tbody tr")].map((tr) => tr.cells[0].innerText).join(" ") + "]"`

// follow focuses the first link that matches a selector, and presses Enter.
func (s *site) follow(selector string) {
	s.t.Helper()
	s.await(fmt.Sprintf(`(document.querySelector(%[1]q)?.focus(), document.activeElement.matches(%[1]q))`, selector), "true")
	s.do(chromedp.KeyEvent(kb.Enter))
}

func (s *site) lacks(text string) {
	s.t.Helper()
	if page := s.eval("document.body.textContent"); strings.Contains(page, text) {
		s.t.Errorf("the page has %q: %s", text, page)
	}
}

func (s *site) drain(node string) {
	_, err := s.berth.Drain(s.t.Context(), node, true)
	must(s.t, err)
}

func TestClaimsAndServicesShowTheirStatus(t *testing.T) {
	s := smallSite(t, 3, "--silent-after", "6s")
	agent := s.startAgent(1)
	for i, node := range []int{1, 1, 2, 3, 3} {
		s.put(arena(i+1, node))
	}
	s.open("#/claims")
	s.await(row("arena-1"), "enforced")
	s.await(row("arena-3"), "node edge-2 has no agent")

	t.Log("a claim has an address and sources")
	s.open("#/claims/arena-1")
	s.await(row("admin"), "10.0.0.1:7101")
	s.await(row("admin"), "Open to 10.1.0.0/24")
	s.lacks("not enforced")

	t.Log("a drained node's claims are missing from their service, and keep their addresses")
	_, err := s.berth.PutNode(t.Context(), api.Node{Name: "edge-3", Address: netip.MustParseAddr("10.0.0.3"), PublicAddress: netip.MustParseAddr("2001:db8::3")})
	must(t, err)
	s.drain("edge-3")
	s.open("#/services/arena")
	s.shows("3 of 5 published")
	s.await(row("arena-5"), "node edge-3 is draining")
	s.photographEveryWay("service")
	s.open("#/claims/arena-4")
	s.shows("not published", "10.0.0.3:7101", "[2001:db8::3]:7101", "Meant to be open to 10.1.0.0/24", "not enforced")
	s.photographEveryWay("claim")

	t.Log("an agent stops")
	s.open("#/claims?node=edge-1")
	agent.Kill()
	s.await(row("arena-1"), "unknown")
	s.await(row("arena-1"), "silent")
}

func TestSourcesWithoutAFirewallAreNotEnforced(t *testing.T) {
	s := smallSite(t, 1)
	s.startAgent(1, "--firewall=false")
	s.await(row("tools"), "the firewall of node edge-1 is off")
	s.await(row("tools"), "not enforced on 1 of 1 nodes")
	s.photographEveryWay("ranges")
	s.open("#/nodes/edge-1")
	s.shows("Meant to be open to 10.1.0.0/24", "not enforced")
	s.lacks("Open to")
}

func TestGrantsAndBansSayWhoWhyAndUntilWhen(t *testing.T) {
	s := smallSite(t, 1)
	s.put(arena(1, 1))
	s.open("#/explain?node=edge-1&port=7100&from=198.51.100.7")
	s.shows("berth allow arena-1:", "--from 198.51.100.7")
	grant, err := s.berth.PutGrant(t.Context(), api.Grant{Name: "home", Claim: "arena-1", From: []api.Source{"198.51.100.7"}, For: api.Duration(time.Hour), Reason: "a crash"})
	must(t, err)
	_, err = s.berth.PutBan(t.Context(), api.Ban{Name: "flood", From: []api.Source{"203.0.113.0/24"}, Range: "game", Reason: "floods"})
	must(t, err)
	for _, view := range []string{"#/grants", "#/claims/arena-1"} {
		s.open(view)
		for _, want := range []string{"198.51.100.7", fmt.Sprint(grant.Expires.Local().Year()), "admin", "a crash"} {
			s.await(row("home"), want)
		}
	}
	s.open("#/bans")
	for _, want := range []string{"203.0.113.0/24", "game", "no end", "admin", "floods"} {
		s.await(row("flood"), want)
	}
}

func TestOnlyTheRangeThatIsHeldBackIsNotEnforced(t *testing.T) {
	s := smallSite(t, 1)
	s.host.Listen("tcp", ":7150")
	s.startAgent(1)
	s.open("#/nodes/edge-1")
	s.await(`document.querySelector("[data-key=tools] .about")?.innerText`, `holds back 7150 of range "tools"`)
	s.await(`document.querySelector("[data-key=game] .about")?.innerText`, "held. Open to anyone")
}

// keepAlive stands in for the agents of the first nodes, except some, until the
// test ends. They send heartbeats, and confirm nothing.
func (s *site) keepAlive(nodes int, except ...int) {
	var names []string
	for i := 1; i <= nodes; i++ {
		if slices.Contains(except, i) {
			continue
		}
		n, err := s.berth.Node(s.t.Context(), fmt.Sprint("edge-", i))
		must(s.t, err)
		_, err = s.berth.Join(s.t.Context(), api.Join{Node: n, Agent: api.AgentIdentity{ID: n.Name}})
		must(s.t, err)
		names = append(names, n.Name)
	}
	ctx, at := s.t.Context(), s.position()
	at.Revision = 0 // the servers have lost nothing, and the kernel has nothing yet
	go func() {
		for ticks := time.Tick(time.Second); ctx.Err() == nil; <-ticks {
			for _, name := range names {
				_, _ = s.berth.Heartbeat(ctx, name, api.Heartbeat{Agent: name, AgentStatus: api.AgentStatus{Firewall: true}, Position: at}) // the page shows a lost one
			}
		}
	}()
}

// position returns that of a watch's first snapshot.
func (s *site) position() api.Position {
	var view api.View
	ctx, stop := context.WithCancel(s.t.Context())
	defer stop()
	_ = s.berth.Watch(ctx, client.WatchOptions{}, func(e api.Event) error { // it ends with ctx
		view.Apply(e)
		stop()
		return nil
	})
	return view.Position()
}

func TestNodesInTroubleComeFirst(t *testing.T) {
	s := smallSite(t, 200)
	s.keepAlive(200, 99, 150)
	s.drain("edge-77")
	s.shows("3 of 200 nodes in trouble", "2 unguarded", "1 draining", "198 yet to confirm")
	s.open("#/nodes")
	s.await(firstColumn, "[edge-150 edge-99 edge-77 edge-1 edge-10 ")
	s.await(row("edge-99"), "node edge-99 has no agent")
	s.photographEveryWay("nodes")
	s.follow("a[rel=next]")
	s.shows("First page", "3 of 200 nodes in trouble")
	s.lacks("edge-150")
	s.follow(`.summary [data-key=unguarded]`)
	s.await(firstColumn, "[edge-150 edge-99]")
	s.follow(`.summary [data-key=trouble]`)
	s.await(firstColumn, "[edge-150 edge-99 edge-77]")
	s.open("#/nodes/edge-1")
	s.shows("not confirmed yet")
	s.lacks("Open to")
}

func TestPortsLeadToTheirHoldersAndToAnExplanation(t *testing.T) {
	s := smallSite(t, 2)
	s.startAgent(1)
	hold := func(name, node string, by api.Manager, p api.Port) {
		s.put(api.Claim{Name: name, Node: node, ManagedBy: by, Ports: []api.Port{p}})
	}
	hold("stream", "edge-1", "", api.Port{HostPort: 7105})
	hold("voice", "edge-1", "", api.Port{HostPort: 7104, Count: 3, Protocol: api.UDP})
	hold("elsewhere", "edge-2", "", api.Port{HostPort: 7105})
	hold("first", "edge-1", "nomad", api.Port{HostPort: 7110})
	hold("second", "edge-1", "nomad", api.Port{HostPort: 7110})
	hold("outsider", "edge-1", "", api.Port{HostPort: 9999})

	t.Log("a search for a number finds its holders")
	s.do(chromedp.KeyEvent("/" + kb.Backspace + "7105"))
	s.await(firstColumn, "[elsewhere stream voice]")

	t.Log("a square leads to all its holders")
	for port, holders := range map[int]string{7105: "[stream voice]", 7110: "[first second]"} {
		s.open("#/nodes/edge-1")
		s.follow(fmt.Sprintf(`.port[data-key="%d"]`, port))
		s.await(firstColumn, holders)
	}
	s.open("#/nodes/edge-1")
	s.shows("In no range")
	s.photographEveryWay("map")
	s.follow(`.outside .port`)
	s.await("document.title", "outsider")

	t.Log("the form is reached from a node, a claim and a port, and gives the servers' answer")
	for _, c := range []struct {
		view, firstField, typed, from, verdict string
	}{
		{"nodes/edge-1", "port", "7105\t\t", "10.1.0.7", "gets in"},
		{"claims/stream", "from", "", "203.0.113.9", "is dropped"},
		{"ports/7105?node=edge-1", "from", "", "fd01::7", "gets in"},
	} {
		s.open("#/" + c.view)
		s.follow(`#content a[href^="#/explain"]`)
		s.await("document.activeElement.name", c.firstField)
		s.do(chromedp.KeyEvent(c.typed + c.from + kb.Enter))
		s.shows(c.verdict, "Open to")
		e, err := s.berth.Explain(t.Context(), api.Question{Node: "edge-1", Port: 7105, Protocol: api.TCP, From: netip.MustParseAddr(c.from)})
		must(t, err)
		s.shows(e.Why)
	}
	s.photographEveryWay("explain")
	s.do(chromedp.KeyEvent("x" + kb.Enter))
	s.shows("is not an IP address")
	s.lacks("gets in")
}

func TestARedrawLeavesTheVisitorAlone(t *testing.T) {
	s := smallSite(t, 3)
	wide := api.Range{Name: "wide", Ports: api.Spans{{First: 8000, Last: 8009}}}
	for i := range 12 {
		wide.Allow = append(wide.Allow, api.Source(fmt.Sprintf("10.2.%d.0/24", i)))
	}
	_, err := s.berth.PutRange(t.Context(), wide)
	must(t, err)
	s.follow("summary")
	s.shows("10.2.11.0/24")
	s.eval(`getSelection().selectAllChildren(document.querySelector("details .badge"))`)
	_, err = s.berth.PutRange(t.Context(), api.Range{Name: "above", Ports: api.Spans{{First: 9000, Last: 9000}}})
	must(t, err)
	s.put(api.Claim{Name: "c", Node: "edge-1", Ports: []api.Port{{Range: "wide"}}})
	s.shows("above", "1 of 30")
	if got := s.eval(`[document.querySelector("details").open, getSelection(), document.activeElement.tagName]`); got != "true,10.2.8.0/24,SUMMARY" {
		t.Errorf("after a redraw, the open state, the selection and the focus are %s", got)
	}

	t.Log("also in a row that moves")
	s.keepAlive(3)
	s.open("#/nodes")
	s.shows("none in trouble")
	s.eval(`getSelection().selectAllChildren(document.querySelector("tbody tr:last-child [data-label=Address]"))`)
	s.drain("edge-3")
	s.await(firstColumn, "[edge-3 edge-1 edge-2]")
	if got := s.eval(`getSelection().toString().trim()`); got != "10.0.0.3" {
		t.Errorf("after the row has moved, the selection is %q", got)
	}
}

func TestStaleDataShowsItsAgeAndGoesWithTheToken(t *testing.T) {
	s := smallSite(t, 1)
	s.shows("7000-7099")
	s.server.Signal(syscall.SIGSTOP)
	s.await(`/This is \d+ s old/.test(document.body.innerText)`, "true")
	s.shows("7000-7099")
	s.photographEveryWay("stale")
	left := s.eval(`(document.querySelector("#sign-out").click(), document.querySelector("#content").textContent + sessionStorage.length)`)
	if left != "0" {
		t.Errorf("right after signing out, the content and the count of stored tokens are %q", left)
	}
	s.shows("Sign in")
	s.server.Signal(syscall.SIGCONT)
	s.signIn(adminSecret)
	s.shows("7000-7099")
	s.lacks("out of date")
}

func TestAServerWithIncompleteDataSaysSo(t *testing.T) {
	s := newSite(t)
	s.signIn(adminSecret)
	s.shows("The data is incomplete", "define its ranges with berth apply")
	s.open("#/services")
	s.shows("cannot be shown until the data is complete")
	s.lacks("does not answer")
	s.photographEveryWay("unconfigured")
	s.addRanges(api.Span{First: 7000, Last: 7099}, api.Span{First: 7100, Last: 7299}, 1)
	s.shows("No claim names a service")
	s.lacks("incomplete:")

	t.Log("a restored server waits for its nodes")
	s.put(arena(1, 1))
	s.restore()
	s.shows("The data is incomplete", "edge-1", "cannot be shown until the data is complete")
	s.open("#/nodes")
	s.shows("1 recovering")
}

func TestASourceThatCannotBeRefreshedSaysSo(t *testing.T) {
	s := smallSite(t, 1)
	for _, source := range []api.NamedSource{{Name: "cdn", URL: "http://127.0.0.1:1/ips"}, {Name: "vpn", Interface: "wg0"}} {
		_, err := s.berth.PutSource(t.Context(), source)
		must(t, err)
	}
	s.open("#/sources")
	s.await(row("vpn"), "interface wg0")
	s.await(row("cdn"), "never: it has nobody")
	s.await(row("cdn"), "connection refused")
}
