package server_test

import (
	"encoding/json"
	"fmt"
	"net/http"
	"reflect"
	"slices"
	"strings"
	"testing"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/berth/berth/api"
	"github.com/berth/berth/client"
	"github.com/berth/berth/internal/control/registry"
	"github.com/berth/berth/internal/control/store"
	"github.com/berth/berth/internal/testkit/lab"
	"github.com/berth/berth/internal/testkit/servertest"
)

func historyOf(t *testing.T, berth *client.Client, f api.HistoryFilter) api.HistoryPage {
	t.Helper()
	page, err := berth.History(t.Context(), f)
	must(t, err)
	return page
}

// expectHistory compares lines of the form "NAME WHERE by OWNER: END".
func expectHistory(t *testing.T, berth *client.Client, f api.HistoryFilter, want ...string) {
	t.Helper()
	var got []string
	for _, e := range historyOf(t, berth, f).Items {
		got = append(got, strings.TrimSpace(fmt.Sprintf("%s %s by %s: %s %s", e.Name, e.Where(), e.By, e.How, e.EndedBy)))
	}
	if !reflect.DeepEqual(got, want) {
		t.Errorf("%+v: got\n%s\nwant\n%s", f, strings.Join(got, "\n"), strings.Join(want, "\n"))
	}
}

// awaitSweep waits until no claim, grant or ban that has ended is stored outside the history.
func awaitSweep(t *testing.T, s *servertest.Server, grantsAndBans int) {
	lab.Eventually(t, "the sweep", func() error {
		b, err := s.Store.Backup(t.Context())
		if err == nil && (b.Count("released") > 0 || b.Count("grants")+b.Count("bans") != grantsAndBans) {
			err = fmt.Errorf("%d releases, %d grants and %d bans are stored", b.Count("released"), b.Count("grants"), b.Count("bans"))
		}
		return err
	})
}

func toolsRange(allow ...api.Source) api.Range {
	return api.Range{Name: "tools", Ports: api.Spans{{First: 7100, Last: 7999}}, Allow: allow, Cooldown: new(api.Duration(0)), Grantable: hour}
}

func hold(t *testing.T, berth *client.Client, name, node string, p api.Port) {
	t.Helper()
	p.Name = "debug"
	_, err := berth.PutClaim(t.Context(), api.Claim{Name: name, Node: node, Ports: []api.Port{p}})
	must(t, err)
}

func TestHistoryTellsWhoHeldAPortOnEveryServer(t *testing.T) {
	s, secrets := cluster(t)
	tenant := s.ClientFor(t, secrets["workload"])
	_, err := s.Client.PutRange(t.Context(), toolsRange())
	must(t, err)
	hold(t, s.Client, "before", "n1", api.Port{HostPort: 7105})
	must(t, s.Client.Release(t.Context(), "before", ""))
	hold(t, tenant, "across", "n1", api.Port{HostPort: 7104, Count: 3})
	night := api.HistoryFilter{Node: "n1", Port: 7105, Since: time.Now().Format(time.RFC3339Nano)}
	must(t, tenant.Release(t.Context(), "across", ""))
	hold(t, s.Client, "live", "n1", api.Port{HostPort: 7105})
	hold(t, s.Client, "neighbour", "n1", api.Port{HostPort: 7106})
	hold(t, s.Client, "far", "n2", api.Port{HostPort: 7105})
	want := []string{"live n1 7105/tcp by admin:", "across n1 7104-7106/tcp by workload: released workload", "tools 7100-7999 by admin:"}
	expectHistory(t, s.Client, night, want...)
	expectHistory(t, tenant, api.HistoryFilter{}, want[1])
	expectHistory(t, s.ClientFor(t, secrets["access"]), api.HistoryFilter{})
	expectHistory(t, s.ClientFor(t, secrets["node"]), api.HistoryFilter{Port: 7105, Since: night.Since}, want[:2]...)

	t.Log("two servers archive each claim once, and one that starts later agrees")
	second := servertest.StartWith(t, servertest.Options{AdminSecret: adminSecret, Store: s.Store})
	for i := range 40 {
		hold(t, second.Client, fmt.Sprint("brief-", i), "n2", api.Port{Range: "tools"})
		must(t, s.Client.Release(t.Context(), fmt.Sprint("brief-", i), ""))
	}
	awaitSweep(t, s, 0)
	all := historyOf(t, s.Client, api.HistoryFilter{})
	s.Stop()
	later := servertest.StartWith(t, servertest.Options{AdminSecret: adminSecret, Store: s.Store})
	if got := historyOf(t, later.Client, api.HistoryFilter{}); len(all.Items) != 47 || !reflect.DeepEqual(got, all) {
		t.Errorf("one server has %d entries, and a later one %d; want the same 47", len(all.Items), len(got.Items))
	}

	t.Log("pages add up")
	var paged []api.HistoryEntry
	for page := (api.HistoryPage{}); len(paged) == 0 || page.Next != ""; paged = append(paged, page.Items...) {
		body := send(t, later, "GET /v1/history?node=&port=&source=&since=&limit=5&after="+page.Next, "Authorization", "Bearer "+adminSecret).body
		page = api.HistoryPage{}
		if must(t, json.Unmarshal([]byte(body), &page)); len(page.Items) == 0 {
			t.Fatal(body)
		}
	}
	if !reflect.DeepEqual(paged, all.Items) {
		t.Errorf("the pages have %d entries, which are not the %d of one page", len(paged), len(all.Items))
	}

	t.Log("a backup has the history")
	backup, err := later.Store.Backup(t.Context())
	must(t, err)
	fresh := servertest.OpenStore(t)
	must(t, fresh.Restore(t.Context(), backup, false, func(int) {}))
	expectHistory(t, servertest.StartWith(t, servertest.Options{Store: fresh}).Client, night, want...)

	for query, field := range map[string]string{"since=yesterday": "since", "since=-1h": "since", "since=2999-01-01T00:00:00Z": "since", "port=0": "port", "source=office": "source", "node=a%20b": "node", "after=x": "after"} {
		send(t, later, "GET /v1/history?"+query, "Authorization", "Bearer "+adminSecret).expect(t, query, http.StatusUnprocessableEntity, `"`+field+`"`)
	}
}

func TestHistoryTellsWhatAnAddressCouldReachAndWhoAllowedIt(t *testing.T) {
	s, secrets := cluster(t)
	dev := s.ClientFor(t, secrets["access"])
	for _, allow := range []api.Source{"198.51.100.0/24", "10.1.0.0/24"} {
		_, err := s.Client.PutRange(t.Context(), toolsRange(allow))
		must(t, err)
	}
	hold(t, s.Client, "arena-1", "n1", api.Port{HostPort: 7105})
	grant := func(berth *client.Client, name string, from api.Source, lasts api.Duration) {
		_, err := berth.PutGrant(t.Context(), api.Grant{Name: name, Claim: "arena-1", From: []api.Source{from}, For: lasts})
		must(t, err)
	}
	grant(dev, "brief", "198.51.100.7", api.Duration(time.Second))
	grant(dev, "twice", "198.51.100.7", hour)
	grant(dev, "twice", "198.51.100.7", hour)
	must(t, s.Client.RemoveGrant(t.Context(), "twice"))
	grant(s.Client, "orphan", "198.51.100.0/25", hour)
	grant(s.Client, "other", "192.0.2.1", hour)
	long := api.Ban{Name: "long", Range: "default"}
	for i := range api.MaxSources {
		long.From = append(long.From, api.Source(fmt.Sprintf("198.51.%d.%d", 85+i/256, i%256)))
	}
	for _, b := range []api.Ban{long, {Name: "stays", From: []api.Source{"198.51.100.7"}}, {Name: "other", From: []api.Source{"192.0.2.1"}}} {
		_, err := s.Client.PutBan(t.Context(), b)
		must(t, err)
	}
	must(t, s.Client.RemoveBan(t.Context(), "long"))
	awaitSweep(t, s, 4)
	must(t, s.Client.Release(t.Context(), "arena-1", ""))
	grants := []string{
		"orphan n1 7105/tcp of arena-1 by admin: its claim ended", "twice n1 7105/tcp of arena-1 by access: removed admin",
		"twice n1 7105/tcp of arena-1 by access: replaced access", "brief n1 7105/tcp of arena-1 by access: its time ran out",
	}
	for range 2 {
		expectHistory(t, s.Client, api.HistoryFilter{Source: "198.51.100.7"},
			append(append([]string{"stays all ranges by admin:", "long range default by admin: removed admin"}, grants...), "tools 7100-7999 by admin: replaced admin")...)
		expectHistory(t, dev, api.HistoryFilter{Port: 7105}, grants[1:]...)
		awaitSweep(t, s, 2)
	}
	if e := historyOf(t, s.Client, api.HistoryFilter{Source: "198.51.100.7"}).Items[1]; e.Whom() != "shuts out 198.51.100.7, 198.51.85.1, 198.51.85.2, 198.51.85.3; 4092 further sources" {
		t.Errorf("a long ban %s", e.Whom())
	}
}

func TestATenantsFloodPushesOutOnlyItsOwnHistory(t *testing.T) {
	const quota = 16 << 20 // of which one owner's claims get 128 KiB
	data, err := store.Open(t.Context(), store.Embedded{Dir: t.TempDir(), Quota: quota})
	must(t, err)
	t.Cleanup(data.Close)
	s := servertest.StartWith(t, servertest.Options{AdminSecret: adminSecret, Store: data})
	s.AddNode(t, "n1", "10.0.0.1")
	_, err = s.Client.PutRange(t.Context(), toolsRange())
	must(t, err)
	quiet, loud := s.ClientFor(t, s.Token(t, api.Token{Name: "quiet", Role: api.RoleWorkload})), s.ClientFor(t, s.Token(t, api.Token{Name: "loud", Role: api.RoleWorkload}))
	hold(t, quiet, "early", "n1", api.Port{HostPort: 7105})
	must(t, quiet.Release(t.Context(), "early", ""))
	const flood = 1500
	var group errgroup.Group
	group.SetLimit(32)
	for i := range flood {
		group.Go(func() error {
			c, err := loud.PutClaim(t.Context(), api.Claim{Name: fmt.Sprintf("%0200d", i), Node: "n1", Ports: []api.Port{{Range: "tools"}}})
			if err != nil {
				return err
			}
			return loud.Release(t.Context(), c.Name, c.UID)
		})
	}
	must(t, group.Wait())
	awaitSweep(t, s, 0)
	lab.Eventually(t, "the flood to be trimmed", func() error {
		if page := historyOf(t, loud, api.HistoryFilter{}); len(page.Items) < 100 || len(page.Items) > flood/3 || !strings.Contains(page.Incomplete, "lack of room") {
			return fmt.Errorf("it has %d entries, and says %q", len(page.Items), page.Incomplete)
		}
		return nil
	})
	if page := historyOf(t, quiet, api.HistoryFilter{}); len(page.Items) != 1 || page.Incomplete != "" {
		t.Errorf("the other tenant has %+v", page)
	}
}

func TestHistoryIsKeptForItsTime(t *testing.T) {
	s := servertest.StartWith(t, servertest.Options{Registry: registry.Config{History: 2 * time.Second}})
	s.AddNode(t, "n1", "10.0.0.1")
	hold(t, s.Client, "gone", "n1", api.Port{HostPort: 7105})
	must(t, s.Client.Release(t.Context(), "gone", ""))
	hold(t, s.Client, "live", "n1", api.Port{HostPort: 7105})
	awaitSweep(t, s, 0)
	lab.Eventually(t, "the entry to leave the store", func() error {
		b, err := s.Store.Backup(t.Context())
		if err == nil && b.Count("past") > 1 { // one record notes the cuts
			err = fmt.Errorf("%d records are stored", b.Count("past"))
		}
		return err
	})
	if page := historyOf(t, s.Client, api.HistoryFilter{}); len(page.Items) != 1 || page.Items[0].Name != "live" || !strings.Contains(page.Incomplete, "within 2s") {
		t.Errorf("the history is %+v", page)
	}
}

func TestAGrantForAServiceIsFoundWhereItHadClaims(t *testing.T) {
	s, secrets := cluster(t)
	_, err := s.Client.PutRange(t.Context(), toolsRange())
	must(t, err)
	serve := func(berth *client.Client, name string, port api.HostPort) {
		_, err := berth.PutClaim(t.Context(), api.Claim{Name: name, Node: "n1", Service: "arena", Ports: []api.Port{{Name: "debug", HostPort: port}, {Name: "game", HostPort: port + 100}}})
		must(t, err)
	}
	serve(s.Client, "first", 7105)
	_, err = s.ClientFor(t, secrets["access"]).PutGrant(t.Context(), api.Grant{Name: "fleet", Service: "arena", Port: "debug", From: []api.Source{"198.51.100.7"}, For: hour / 2, KeepOpen: hour / 2})
	must(t, err)
	serve(s.Client, "next", 7106)
	serve(s.ClientFor(t, secrets["workload"]), "anothers", 7107)
	must(t, s.Client.Release(t.Context(), "first", ""))
	must(t, s.Client.RevokeTokenAndGrants(t.Context(), "access"))
	awaitSweep(t, s, 0)
	expectHistory(t, s.Client, api.HistoryFilter{Source: "198.51.100.7"}, "fleet service arena:debug in tools: n1 7106/tcp of next; n1 7105/tcp of first by access: removed admin")
	for port, want := range map[api.HostPort]bool{7105: true, 7106: true, 7107: false, 7205: false} {
		found := false
		for _, e := range historyOf(t, s.Client, api.HistoryFilter{Node: "n1", Port: port, Since: "7d"}).Items {
			found = found || e.Name == "fleet"
		}
		if found != want {
			t.Errorf("the grant is listed at port %d: %v", port, found)
		}
	}
}

func TestAGrantForAServiceIsFoundOnlyInItsRanges(t *testing.T) {
	s, dev := grantable(t)
	g := serviceGrant()
	g.Port = ""
	_, err := dev.PutGrant(t.Context(), g)
	must(t, err)
	claim, err := s.Client.Claim(t.Context(), "arena-1")
	must(t, err)
	check := func() {
		t.Helper()
		for _, p := range claim.Ports {
			items := historyOf(t, s.Client, api.HistoryFilter{Node: "n1", Port: p.HostPort, Source: "198.51.100.7"}).Items
			if found := slices.ContainsFunc(items, func(e api.HistoryEntry) bool { return e.Name == "fleet" }); found != (p.Range == "tools") {
				t.Errorf("the grant is listed in range %s: %v", p.Range, found)
			}
		}
	}
	check()
	t.Log("nor does that change with the claim's end, or when its range gets other numbers")
	must(t, s.Client.Release(t.Context(), "arena-1", ""))
	must(t, s.Client.Release(t.Context(), "lobby-1", ""))
	_, err = s.Client.Apply(t.Context(), api.Apply{Remove: []string{"vault"}, Ranges: []api.Range{{Name: "tools", Ports: api.Spans{{First: 7200, Last: 7299}}}}})
	must(t, err)
	check()
}

func TestATenantSeesTheGrantsOnItsClaimsAndNothingOfOthers(t *testing.T) {
	s, secrets := cluster(t)
	tenant := s.ClientFor(t, secrets["workload"])
	_, err := s.Client.PutRange(t.Context(), toolsRange())
	must(t, err)
	for i, berth := range []*client.Client{tenant, s.Client} {
		name := []string{"mine", "theirs"}[i]
		_, err := berth.PutClaim(t.Context(), api.Claim{Name: name, Node: "n1", Service: "arena", Ports: []api.Port{{Name: name, HostPort: api.HostPort(7105 + i)}}})
		must(t, err)
	}
	for _, g := range []api.Grant{{Name: "a", Claim: "mine"}, {Name: "b", Claim: "theirs"}, {Name: "c", Service: "arena"}, {Name: "d", Service: "arena", Port: "theirs"}} {
		g.From, g.For = []api.Source{"198.51.100.7"}, hour
		_, err := s.Client.PutGrant(t.Context(), g)
		must(t, err)
	}
	must(t, s.Client.RemoveGrant(t.Context(), "a"))
	from := api.HistoryFilter{Source: "198.51.100.7"}
	expectHistory(t, tenant, from, "c service arena: n1 7105/tcp of mine by admin:", "a n1 7105/tcp of mine by admin: removed admin")
	for _, e := range historyOf(t, tenant, from).Items {
		if len(e.Grant.Tenants) > 0 {
			t.Errorf("grant %s names the tenants %v", e.Name, e.Grant.Tenants)
		}
	}
	expectHistory(t, tenant, api.HistoryFilter{Port: 7106})
}
