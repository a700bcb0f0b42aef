package server_test

import (
	"context"
	"net/http"
	"net/http/httptest"
	"net/netip"
	"strings"
	"testing"

	"github.com/berth/berth/api"
	"github.com/berth/berth/client"
	"github.com/berth/berth/internal/control/store"
	"github.com/berth/berth/internal/testkit/servertest"
)

// hosts returns count addresses of 100.64.0.0/10, from the first'th on, and one IPv6 network.
func hosts(first, count int) api.NetworkSet {
	list := []netip.Prefix{netip.MustParsePrefix("2001:db8::/48")}
	for i := first; i < first+count; i++ {
		list = append(list, netip.PrefixFrom(netip.AddrFrom4([4]byte{100, byte(64 + i>>16), byte(i >> 8), byte(i)}), 32))
	}
	return api.NewNetworkSet(list...)
}

func succeeds[T any](v T, err error) func(*testing.T) T {
	return func(t *testing.T) T {
		t.Helper()
		if err != nil {
			t.Fatal(err)
		}
		return v
	}
}

func refusedWith(t *testing.T, err error, text string) {
	t.Helper()
	if err == nil || !strings.Contains(err.Error(), text) {
		t.Fatalf("got %v, want a refusal with %q", err, text)
	}
}

// follow returns the events of a watch with Access, after its snapshot has been applied to the view.
func follow(t *testing.T, berth *client.Client, view *api.View) <-chan api.Event {
	events := make(chan api.Event, 1000)
	ctx, cancel := context.WithCancel(t.Context())
	t.Cleanup(cancel)
	go func() {
		_ = berth.Watch(ctx, client.WatchOptions{WatchFilter: api.WatchFilter{Access: true}}, func(e api.Event) error {
			if e.Type != api.EventPing {
				events <- e
			}
			return nil
		})
	}()
	view.Apply(<-events)
	return events
}

func entryCount(entries []api.Entries) (n int) {
	for _, e := range entries {
		n += len(e.Networks)
	}
	return n
}

func TestALongSourceChangesInSmallStepsAndAddsFirst(t *testing.T) {
	s := servertest.Start(t)
	other := servertest.StartWith(t, servertest.Options{Store: s.Store})
	succeeds(s.Client.PutSource(t.Context(), api.NamedSource{Name: "list", Networks: hosts(0, 20000)}))(t)
	var view api.View
	events := follow(t, other.Client, &view)
	if !view.Sources["list"].Networks.Equal(hosts(0, 20000)) {
		t.Fatal("the snapshot lacks networks")
	}
	next, added := hosts(15000, 20000), 0
	succeeds(s.Client.PutSource(t.Context(), api.NamedSource{Name: "list", Networks: next}))(t)
	for done := false; !done; done = view.Sources["list"].Status.Error == "" {
		e := <-events
		view.Apply(e)
		added += entryCount(e.Entries)
		if removed := entryCount(e.Removed.Entries); entryCount(e.Entries)+removed > 8000 || removed > 0 && added < 15000 {
			t.Fatalf("a step adds %d and removes %d, with %d added so far", entryCount(e.Entries), removed, added)
		}
	}
	if got := view.Sources["list"]; !got.Networks.Equal(next) || got.Status.Size != next.Len() {
		t.Fatalf("the watch ends with %d networks and %+v", got.Networks.Len(), got.Status)
	}
	for range 2 { // the repeat stores nothing
		succeeds(s.Client.PutSource(t.Context(), api.NamedSource{Name: "list", Networks: hosts(15001, 20000)}))(t)
	}
	if e := <-events; entryCount(e.Entries) != 1 || entryCount(e.Removed.Entries) != 1 {
		t.Fatalf("one changed network gives %+v", e)
	}
	succeeds(0, s.Client.RemoveSource(t.Context(), "list"))(t)
	if e := <-events; len(e.Removed.Sources) != 1 || len(e.Removed.Entries) != 0 {
		t.Fatalf("the removal gives %d sources and %d entries", len(e.Removed.Sources), len(e.Removed.Entries))
	}
}

func TestSourcesComeBackFromABackup(t *testing.T) {
	s := servertest.Start(t)
	succeeds(s.Client.PutSource(t.Context(), api.NamedSource{Name: "list", Networks: hosts(0, 3000)}))(t)
	var file strings.Builder
	succeeds(0, succeeds(s.Registry.Backup(t.Context()))(t).Encode(&file))(t)
	fresh := servertest.OpenStore(t)
	used := servertest.StartWith(t, servertest.Options{Store: fresh})
	succeeds(used.Client.PutSource(t.Context(), api.NamedSource{Name: "list", Networks: hosts(5000, 3000)}))(t)
	used.Stop()
	succeeds(0, fresh.Restore(t.Context(), succeeds(store.ReadBackup(strings.NewReader(file.String())))(t), true, func(int) {}))(t)
	restored := servertest.StartWith(t, servertest.Options{Store: fresh})
	if got := succeeds(restored.Client.Source(t.Context(), "list"))(t); !got.Networks.Equal(hosts(0, 3000)) {
		t.Fatalf("the restored source has %d networks", got.Networks.Len())
	}
}

func TestSourcesInUseStay(t *testing.T) {
	s, ctx := servertest.Start(t), t.Context()
	admin := api.Range{Name: "admin", Ports: api.Spans{{First: 81, Last: 81}}, Allow: []api.Source{"vpn"}}
	_, err := s.Client.PutRange(ctx, admin)
	refusedWith(t, err, `source "vpn", which is not defined`)
	_, err = s.Client.PutBan(ctx, api.Ban{Name: "b", Source: "feed"})
	refusedWith(t, err, `source "feed", which is not defined`)

	both := api.Apply{Ranges: []api.Range{admin}, Sources: []api.NamedSource{{Name: "vpn", Interface: "wg0"}, {Name: "feed", Networks: hosts(0, 1)}}}
	if got := succeeds(s.Client.Apply(client.DryRun(ctx), both))(t); len(got.Sources) != 2 || len(succeeds(s.Client.Sources(ctx))(t)) != 0 {
		t.Fatalf("the dry run says %+v, or stored something", got)
	}
	succeeds(s.Client.Apply(ctx, both))(t)
	succeeds(s.Client.PutBan(ctx, api.Ban{Name: "b", Source: "feed"}))(t)
	refusedWith(t, s.Client.RemoveSource(ctx, "vpn"), "range admin uses it")
	refusedWith(t, s.Client.RemoveSource(ctx, "feed"), "ban b uses it")

	pruning := api.Apply{Ranges: both.Ranges, Sources: []api.NamedSource{{Name: "vpn", Interface: "wg1"}}, Prune: true}
	_, err = s.Client.Apply(ctx, pruning)
	refusedWith(t, err, "ban b uses it")
	succeeds(0, s.Client.RemoveBan(ctx, "b"))(t)
	if got := succeeds(s.Client.Apply(ctx, pruning))(t).Effects; len(got) != 2 || got[0].Text != "opens range admin (81) to interface wg1" || got[1].Text != "closes range admin (81) to interface wg0" {
		t.Fatalf("the effects are %+v", got)
	}
	if left := succeeds(s.Client.Sources(ctx))(t); len(left) != 1 {
		t.Fatalf("pruning left %+v", left)
	}

	s.AddNode(t, "n1", "10.0.0.5")
	succeeds(s.Client.Apply(ctx, api.Apply{Ranges: []api.Range{{Name: "admin", Ports: admin.Ports, Allow: []api.Source{"any"}}}}))(t)
	succeeds(s.Client.PutClaim(ctx, api.Claim{Name: "c", Node: "n1", Ports: []api.Port{{Range: "admin", Allow: []api.Source{"vpn"}}}}))(t)
	refusedWith(t, s.Client.RemoveSource(ctx, "vpn"), "claim c uses it")
}

func TestOnlyAdminsSeeTheKeyInAURL(t *testing.T) {
	s, secrets := cluster(t)
	site := httptest.NewServer(http.NotFoundHandler())
	defer site.Close()
	succeeds(s.Client.PutSource(t.Context(), api.NamedSource{Name: "feed", URL: "http://me:key@" + site.Listener.Addr().String() + "/ips?key=1"}))(t)
	reader := s.ClientFor(t, secrets["reader"])
	var view api.View
	follow(t, s.Client, &view)
	for _, seen := range []api.NamedSource{succeeds(reader.Sources(t.Context()))(t)[0], succeeds(reader.Source(t.Context(), "feed"))(t), view.Sources["feed"]} {
		if seen.URL != site.URL+"/ips" {
			t.Errorf("got the URL %s", seen.URL)
		}
	}
}

func TestAnOldAgentIsUnguardedWhereASourceIsNamed(t *testing.T) {
	s, _ := cluster(t)
	succeeds(s.Client.PutSource(t.Context(), api.NamedSource{Name: "vpn", Interface: "wg0"}))(t)
	s.AddRange(t, "admin", "81", "vpn")
	for protocol, want := range map[int]bool{0: true, api.SourcesProtocol: false} {
		s.Heartbeat(t, "n1", api.Heartbeat{AgentStatus: api.AgentStatus{Firewall: true, Protocol: protocol}})
		if e := s.Registry.Enforcement("n1", "admin"); (e.Cause == api.CauseOldAgent) != want {
			t.Errorf("protocol %d gives %+v", protocol, e)
		}
		if e := s.Registry.Enforcement("n1", "default"); e.Cause == api.CauseOldAgent {
			t.Errorf("protocol %d gives %+v for a range without names", protocol, e)
		}
	}
}
