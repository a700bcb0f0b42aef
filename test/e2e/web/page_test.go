//go:build e2e && linux

package web_test

import (
	"context"
	"errors"
	"fmt"
	"math"
	"net"
	"net/netip"
	"strconv"
	"testing"
	"time"

	"github.com/chromedp/cdproto/emulation"
	"github.com/chromedp/chromedp"
	"github.com/chromedp/chromedp/kb"
	corev3 "github.com/envoyproxy/go-control-plane/envoy/config/core/v3"
	discoveryv3 "github.com/envoyproxy/go-control-plane/envoy/service/discovery/v3"
	"github.com/envoyproxy/go-control-plane/pkg/resource/v3"
	"golang.org/x/sync/errgroup"
	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/metadata"

	"github.com/berth/berth/api"
	"github.com/berth/berth/internal/testkit/lab"
)

const markup = `<img src=x onerror="document.title='ran'">`

func (s *site) addRanges(game, tools api.Span, nodes int) {
	_, err := s.berth.Apply(s.t.Context(), api.Apply{Ranges: []api.Range{
		{Name: "game", Ports: api.Spans{game}, Allow: []api.Source{api.AnySource}, Cooldown: new(api.Duration(time.Hour))},
		{Name: "tools", Ports: api.Spans{tools}, Allow: []api.Source{"10.1.0.0/24", "fd01::/64"}, Cooldown: new(api.Duration(time.Hour))},
	}})
	must(s.t, err)
	for i := 1; i <= nodes; i++ {
		_, err := s.berth.PutNode(s.t.Context(), api.Node{Name: fmt.Sprint("edge-", i), Address: netip.AddrFrom4([4]byte{10, 0, 0, byte(i)}), Labels: api.Labels{"pool": "edge"}})
		must(s.t, err)
	}
}

func arena(i, node int) api.Claim {
	return api.Claim{Name: fmt.Sprint("arena-", i), Node: fmt.Sprint("edge-", node), Service: "arena", Labels: api.Labels{"note": markup}, Ports: []api.Port{
		{Name: "game", Range: "game", Protocol: api.UDP}, {Name: "status", Range: "tools", Aliases: []string{"metrics"}}, {Name: "admin", Range: "tools"},
	}}
}

func (s *site) put(c api.Claim) {
	_, err := s.berth.PutClaim(s.t.Context(), c)
	must(s.t, err)
}

// openStreams subscribes to xDS as n proxies would.
func (s *site) openStreams(n int) (hangUp func()) {
	conn, err := grpc.NewClient("passthrough:///127.0.0.1:4781", grpc.WithTransportCredentials(insecure.NewCredentials()),
		grpc.WithContextDialer(func(ctx context.Context, address string) (net.Conn, error) { return s.host.Dial(ctx, "tcp", address) }))
	must(s.t, err)
	ctx := metadata.AppendToOutgoingContext(s.t.Context(), "authorization", "Bearer "+adminSecret)
	for i := range n {
		stream, err := discoveryv3.NewAggregatedDiscoveryServiceClient(conn).StreamAggregatedResources(ctx)
		must(s.t, err)
		must(s.t, stream.Send(&discoveryv3.DiscoveryRequest{Node: &corev3.Node{Id: fmt.Sprint("proxy-", i)}, TypeUrl: resource.ClusterType}))
	}
	return func() { must(s.t, conn.Close()) }
}

func (s *site) prefer(scheme string) {
	_, err := chromedp.Call(s.browser, emulation.SetEmulatedMedia, emulation.SetEmulatedMediaParams{Features: []*emulation.MediaFeature{{Name: "prefers-color-scheme", Value: scheme}}})
	must(s.t, err)
}

func TestThePage(t *testing.T) {
	s := newSite(t)
	s.addRanges(api.Span{First: 7000, Last: 7099}, api.Span{First: 7100, Last: 7299}, 2)
	for i := 1; i <= 60; i++ {
		s.put(arena(i, 1))
	}
	for _, i := range []int{3, 17, 18, 19, 40, 41} {
		must(t, s.berth.Release(t.Context(), fmt.Sprint("arena-", i), ""))
	}
	s.startAgent(1)
	waited, err := s.berth.Wait(t.Context(), api.Wait{Node: "edge-1", For: api.Duration(lab.Patience)})
	must(t, errors.Join(err, waited.Err()))
	s.host.Listen("tcp", ":7280")
	reader, err := s.berth.CreateToken(t.Context(), api.Token{Name: "dashboard", Role: api.RoleReader})
	must(t, err)

	t.Log("it needs a token")
	s.signIn("wrong")
	s.shows("unknown or has been revoked")
	s.signIn(reader.Secret)
	s.shows("7000-7099", "anyone", "fd01::/64", "54 of 200", "108 of 200 on edge-1")
	s.photograph("ranges")

	t.Log("it follows changes by itself")
	s.put(arena(61, 2))
	s.shows("55 of 200")
	s.open("#/nodes")
	s.shows("no agent")
	_, err = s.berth.Drain(t.Context(), "edge-2", true)
	must(t, err)
	s.shows("draining")
	s.open("#/servers")
	s.shows("xDS streams", "127.0.0.1:4780")
	hangUp := s.openStreams(3)
	s.await(`"streams: " + document.querySelector("tbody td:last-child").innerText.trim()`, "streams: 3")
	hangUp()
	s.await(`"streams: " + document.querySelector("tbody td:last-child").innerText.trim()`, "streams: 0")

	t.Log("the keyboard leads from a port to its holder, and survives a redraw")
	s.open("#/nodes/edge-1")
	s.shows("54 of 100 held", "enforced")
	s.await(`document.querySelector('.port[data-key="7280"]').title`, "another program listens")
	s.do(chromedp.EmulateViewport(1200, 660))
	s.photograph("node")
	s.do(chromedp.KeyEvent(kb.Tab + kb.Tab + kb.Tab + kb.Tab + kb.ArrowRight + kb.ArrowRight))
	s.shows("7002: TCP free; UDP cooling after arena-3")
	s.put(arena(62, 1))
	s.shows("55 of 100 held")
	s.do(chromedp.KeyEvent(kb.ArrowRight + kb.Enter))
	s.await("document.title", "arena-4")

	t.Log("users' text stays text")
	s.shows("7003/udp", "note="+markup)
	if n := s.eval(`document.querySelectorAll("main img").length`); n != "0" {
		t.Errorf("a label made %s elements", n)
	}

	t.Log("lists page and search")
	s.open("#/claims")
	s.shows("Next page")
	s.do(chromedp.Click(chromedp.CSS(`a[rel=next]`)))
	s.await(`document.querySelectorAll("tbody tr").length + " rows"`, "6 rows")
	s.do(chromedp.KeyEvent("/" + kb.Backspace + "EDGE-2")) // the driver types the slash even though the page has taken it
	s.await(`document.querySelector("tbody")?.rows.length + " " + document.querySelector("td")?.innerText`, "1 arena-61")
	s.open("#/services?search=are")
	s.shows("55 of 56 published")
	s.open("#/services/arena")
	s.shows("10.0.0.1:7100", "metrics")

	t.Log("it has a dark look, and fits a phone")
	background := `getComputedStyle(document.body).backgroundColor`
	s.prefer("light")
	light := s.eval(background)
	if s.prefer("dark"); s.eval(background) == light {
		t.Errorf("the background is %s in both schemes", light)
	}
	s.do(chromedp.EmulateViewport(360, 740, chromedp.EmulateMobile))
	for view, text := range map[string]string{"ranges": "Fullest node", "nodes/edge-1": "held.", "claims": "Next page", "claims/arena-4": markup} {
		s.open("#/" + view)
		s.await(`document.querySelector("#content").innerHTML.replaceAll("&lt;", "<").replaceAll("&gt;", ">")`, text)
		if width := s.eval("document.documentElement.scrollWidth"); width != "360" {
			t.Errorf("%s is %s pixels wide", view, width)
		}
		s.photograph("phone-" + strconv.Itoa(len(view)))
	}

	t.Log("it loads nothing from elsewhere, and ends with its token")
	if foreign := s.eval(`performance.getEntriesByType("resource").map((r) => r.name).filter((url) => !url.startsWith(location.origin))`); foreign != "" {
		t.Errorf("loaded %s", foreign)
	}
	must(t, s.berth.RevokeToken(t.Context(), "dashboard"))
	s.shows("Sign in")
	if left := s.eval(`document.querySelector("#content").textContent`); left != "" {
		t.Errorf("after the revocation the page still holds %q", left)
	}
	s.signIn(adminSecret)
	s.shows("Sign out")
	s.server.Kill()
	s.shows("may be out of date")
}

// BenchmarkTargetWebPage times, in the browser, a change from the list of
// nodes to each other view, with 100,000 claims on 100 nodes and as many bans, and with 1,000.
// It reports the slowest view's median, and its ratio to the small cluster's.
// Then it times the summaries with 10,000 nodes.
func BenchmarkTargetWebPage(b *testing.B) {
	for b.Loop() {
		s := newSite(b)
		s.addRanges(api.Span{First: 7000, Last: 8023}, api.Span{First: 9000, Last: 11047}, 100)
		s.signIn(adminSecret)
		s.shows("Sign out")
		small := s.slowestViewWith(0, 1000)
		large := s.slowestViewWith(1000, 100000)
		b.ReportMetric(large, "ms/view")
		b.ReportMetric(large/small, "x-1000-claims")
		s.addNodes(100, 10000)
		b.ReportMetric(s.slowestOf("ranges", "nodes?only=trouble"), "ms/view-10000-nodes")
	}
}

func (s *site) addNodes(have, want int) {
	var group errgroup.Group
	group.SetLimit(64)
	for i := have + 1; i <= want; i++ {
		group.Go(func() error {
			_, err := s.berth.PutNode(s.t.Context(), api.Node{Name: fmt.Sprint("edge-", i), Address: netip.AddrFrom4([4]byte{10, 0, byte(i >> 8), byte(i)})})
			return err
		})
	}
	must(s.t, group.Wait())
}

func (s *site) slowestViewWith(have, want int) (milliseconds float64) {
	var group errgroup.Group
	group.SetLimit(64)
	for i := have; i < want; i++ {
		group.Go(func() error {
			c := arena(i, 1+i%100)
			c.Service = fmt.Sprint("arena-", i%1000)
			_, err := s.berth.PutClaim(s.t.Context(), c)
			return err
		})
		group.Go(func() error {
			from := netip.AddrFrom4([4]byte{100, 64 + byte(i>>16), byte(i >> 8), byte(i)}).String()
			_, err := s.berth.PutBan(s.t.Context(), api.Ban{Name: from, From: []api.Source{api.Source(from)}})
			return err
		})
	}
	must(s.t, group.Wait())
	s.grant("home", "arena-1", "100.64.0.0/24")
	return s.slowestOf(
		"ranges", "nodes?only=trouble", "nodes/edge-1", "claims", "claims/arena-1", "claims?search=nothing-has-this", "claims?search=7005", "claims?search=60000",
		"ports/7005?node=edge-1", "explain?node=edge-1&port=7005&from=10.1.0.7", "services", "services/arena-1", "services?only=trouble",
		"grants", "bans", "bans?search=nothing-has-this", "bans?search=100.64.0.7", "sources", "servers",
		"history", "history?node=edge-1&port=7005", "history?port=7005", "history?source=100.64.0.7",
	)
}

func (s *site) slowestOf(views ...string) (milliseconds float64) {
	times := map[string]float64{}
	for _, view := range views {
		median, err := chromedp.Run(s.browser, chromedp.Evaluate[float64](fmt.Sprintf(`(async () => {
			const visit = (hash) => new Promise((drawn) => {
				const content = document.querySelector("#content");
				const observer = new MutationObserver(() => {
					if (!content.hasChildNodes()) return; // the last view has gone, and this one has not come
					observer.disconnect();
					document.body.offsetHeight;
					drawn();
				});
				observer.observe(content, { childList: true });
				location.hash = hash;
			});
			const times = [];
			for (let i = 0; i < 7; i++) {
				await visit("#/nodes");
				const began = performance.now();
				await visit(%q);
				times.push(performance.now() - began);
			}
			return times.sort((a, b) => a - b)[3];
		})()`, "#/"+view), chromedp.EvalAwaitPromise))
		must(s.t, err)
		times[view] = math.Round(median)
		milliseconds = max(milliseconds, median)
	}
	s.t.Log("milliseconds:", times)
	return milliseconds
}
