//go:build e2e && linux

package web_test

import (
	"fmt"
	"strings"
	"syscall"
	"testing"

	"github.com/berth/berth/api"
	"github.com/berth/berth/internal/testkit/lab"
)

func TestASearchFindsOnlyWhatWasAsked(t *testing.T) {
	s := smallSite(t, 2)
	s.put(api.Claim{Name: "stream", Node: "edge-1", Ports: []api.Port{{HostPort: 7105}, {Name: "game", HostPort: 7005}}})
	s.put(api.Claim{Name: "voice", Node: "edge-1", Ports: []api.Port{{HostPort: 7105, Protocol: api.UDP}}})
	s.put(api.Claim{Name: "elsewhere", Node: "edge-2", Ports: []api.Port{{HostPort: 7105}}})
	for _, c := range [][3]string{
		{"claims", "7105/udp", "[voice]"}, {"claims?range=game", "7105", "[]"}, {"claims?range=tools", "7105/tcp", "[elsewhere stream]"},
		{"claims", "edge-2:7105", "[elsewhere]"}, {"servers", "10.0.0.1:7105/tcp", "[stream]"},
	} {
		s.visit(c[0])
		s.search(c[1])
		s.await(`document.querySelector(".holders") && `+firstColumn, c[2])
	}
	t.Log("a name is found in the other lists too")
	s.open("#/ranges?search=voi")
	s.follow(`#content a[href="#/claims/voice"]`)
	s.await("document.title", "voice")
}

func TestServicesInTroubleComeFirst(t *testing.T) {
	s := smallSite(t, 2)
	for i := range 120 {
		node := "edge-1"
		if i%50 == 19 {
			node = "edge-2"
		}
		s.put(api.Claim{Name: fmt.Sprint("c", i), Service: fmt.Sprintf("s%03d", i), Node: node, Ports: []api.Port{{Range: "tools"}}})
	}
	s.put(api.Claim{Name: "starting", Service: "s100", Node: "edge-1", Ready: new(false), Ports: []api.Port{{Range: "tools"}}})
	s.drain("edge-2")
	s.open("#/services")
	s.await(firstColumn, "[s019 s069 s119 s100 s000 ")
	s.shows("4 of 120 services in trouble")
	s.photographEveryWay("services")
	s.follow(`.summary [data-key=down]`)
	s.await(firstColumn, "[s019 s069 s119]")

	t.Log("a service that has lost everything stays")
	must(t, s.berth.Release(t.Context(), "c7", ""))
	s.open("#/services")
	s.await(firstColumn, "[s019 s069 s119 s007 s100 ")
	s.await(row("s007"), "lost all its claims")
}

func TestTheMapCountsAsTheRangesDo(t *testing.T) {
	s := smallSite(t, 1)
	for _, r := range []api.Range{
		{Name: "blocks", Ports: api.Spans{{First: 8000, Last: 8039}}, BlockSize: 10},
		{Name: "voice", Ports: api.Spans{{First: 8100, Last: 8109}}, Protocol: api.UDP},
		{Name: "rest", Ports: api.OtherPorts(), ManagedBy: api.ManagedByDocker},
	} {
		_, err := s.berth.PutRange(t.Context(), r)
		must(t, err)
	}
	_, err := s.berth.Reserve(t.Context(), api.Reservation{Name: "lobby", HostPort: 7007})
	must(t, err)
	s.put(api.Claim{Name: "wide", Node: "edge-1", Ports: []api.Port{{Range: "blocks", Count: 3}, {Name: "tcp", HostPort: 8100}}})
	s.put(api.Claim{Name: "box.edge-1", Node: "edge-1", ManagedBy: api.ManagedByDocker, Ports: []api.Port{{HostPort: 5432}}})
	counts := map[string]string{"game": "1 of 100", "blocks": "10 of 40", "voice": "0 of 10"}
	for name, count := range counts {
		s.await(row(name), count)
	}
	s.open("#/nodes/edge-1")
	for name, count := range counts {
		s.await(fmt.Sprintf(`document.querySelector("[data-key=%s] .about")?.innerText`, name), count)
	}
	for square, text := range map[string]string{"[data-key=game] [data-key='7007']": "reserved for lobby", "[data-key=blocks] [data-key='8009']": "rest of a block", "[data-key=voice] [data-key='8100']": "8100: free", ".outside [data-key='8100']": "wide", "[data-key=rest] [data-key='5432']": "box"} {
		s.await(fmt.Sprintf(`document.querySelector(%q)?.title`, square), text)
	}
	s.photographEveryWay("reserved")

	t.Log("the squares have numbers, and a search leaves those that match")
	const squares = `"[" + [...document.querySelectorAll(".ports .port")].map((it) => it.innerText).join(" ") + "]"`
	s.search("wid")
	s.await(squares, "[8000 8001 8002 8100]")
	s.search("7250")
	s.await(squares, "[7250]")
}

func TestLoadingAndErrorsSpeakOfThePage(t *testing.T) {
	s := smallSite(t, 1)
	s.shows("7000-7099")
	s.server.Signal(syscall.SIGSTOP)
	s.open("#/nodes")
	s.shows("Loading")
	s.server.Signal(syscall.SIGCONT)
	s.shows("edge-1")
	s.await(`document.body.innerText.includes("Loading")`, "false")
	for view, text := range map[string]string{"claims/nope": `There is no claim "nope"`, "explain?node=nope&port=1&from=10.0.0.9": "No node has the name", "explain?node=edge-1&port=1&from=x": `From: "x" is not an IP address`} {
		s.open("#/" + view)
		s.await(`document.querySelector("#notice").innerText`, text)
		s.lacks("list them with")
	}
	s.follow("#sign-out")
	s.signIn("wrong")
	s.shows("unknown or has been revoked")
	s.lacks("--token-file")
}

func TestASearchForAnAddressTellsAllThatIsKnown(t *testing.T) {
	s := smallSite(t, 1)
	s.put(arena(1, 1))
	s.grant("home", "arena-1", "198.51.100.7")
	s.ban("flood", "game", "198.51.100.8")
	s.open("#/claims?search=198.51.100.0/24")
	s.await(firstColumn, "[flood home]")
	s.open("#/claims?search=7101")
	s.shows("Holders of")
	s.lacks("Nothing matches")
}

func TestThePageTellsOfBansThatOnlyANodeKeeps(t *testing.T) {
	s := smallSite(t, 1)
	node, err := s.berth.Node(t.Context(), "edge-1")
	must(t, err)
	_, err = s.berth.Join(t.Context(), api.Join{Node: node, Agent: api.AgentIdentity{ID: "agent"}})
	must(t, err)
	_, err = s.berth.Heartbeat(t.Context(), "edge-1", api.Heartbeat{Agent: "agent", AgentStatus: api.AgentStatus{Firewall: true, Protocol: api.ProtocolVersion, KeptBans: "flood"}})
	must(t, err)
	const caveat = "node edge-1 also enforces bans that the servers have lost: flood"
	s.open("#/claims?search=198.51.100.7")
	s.shows(caveat, "None that the servers know")
	s.await(row("game"), "not known")
	s.open("#/bans")
	s.shows("There are no bans", caveat)

	t.Log("so do the commands")
	s.put(arena(1, 1))
	for _, command := range []string{"bans", "allow arena-1:admin --from 198.51.100.7 --for 1h"} {
		s.host.Start(lab.Build(t, "./cmd/berth"), append(strings.Fields(command), "--token-file", s.tokenFile)...).Await("warning: " + caveat)
	}
}
