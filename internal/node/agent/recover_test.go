//go:build linux || darwin

package agent

import (
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/berth/berth/api"
	"github.com/berth/berth/internal/control/registry"
	"github.com/berth/berth/internal/control/store"
	"github.com/berth/berth/internal/node/firewall"
	"github.com/berth/berth/internal/testkit/lab"
	"github.com/berth/berth/internal/testkit/servertest"
)

// replace stops a server, and starts another at its address on the given
// store, or on an empty one.
func replace(t *testing.T, s *servertest.Server, data registry.Store) *servertest.Server {
	s.Stop()
	if data == nil {
		data = servertest.OpenStore(t)
	}
	return servertest.StartWith(t, servertest.Options{Store: data, Listen: strings.TrimPrefix(s.URL, "http://")})
}

func restored(t *testing.T, backup *store.Backup) *store.Store {
	data := servertest.OpenStore(t)
	check(t, data.Restore(t.Context(), backup, true, func(int) {}))
	return data
}

func claimNames(t *testing.T, s *servertest.Server) (names []string) {
	for _, c := range must(s.Client.Claims(t.Context(), api.ClaimFilter{}))(t) {
		names = append(names, c.Name)
	}
	return names
}

func keeps(name string) func(api.Node) bool {
	return func(n api.Node) bool {
		return n.Status.Recovering && len(n.Status.KeptRanges) == 1 && n.Status.KeptRanges[0].Name == name && n.Status.Agent
	}
}

// awaitConfirmation waits until the agent has seen all that is stored, whatever else is wrong with its node.
func awaitConfirmation(t *testing.T, s *servertest.Server) {
	awaitNode(t, s, "a confirmation", func(n api.Node) bool {
		return !slices.ContainsFunc(n.Status.Enforcement.Conditions, func(c api.Condition) bool { return c.Cause == api.CauseUnconfirmed })
	})
}

func recovered(n api.Node) bool { return !n.Status.Recovering && n.Status.LastReport != "" }

func TestAnEmptyServerLoosensNothing(t *testing.T) {
	t.Parallel()
	ends := map[string]func(*testing.T, *servertest.Server) firewall.Reason{
		"the range is defined again": func(t *testing.T, s *servertest.Server) firewall.Reason {
			s.AddRange(t, "default", "17000-17099", "10.1.0.0/24")
			return firewall.ReasonSource
		},
		"its numbers get another name": func(t *testing.T, s *servertest.Server) firewall.Reason {
			s.AddRange(t, "renamed", "17000-17199", "10.1.0.0/24")
			return firewall.ReasonSource
		},
		"an admin gives it up": func(t *testing.T, s *servertest.Server) firewall.Reason {
			must(s.Client.RecoverNode(t.Context(), "n1", true))(t)
			return firewall.ReasonUnguarded
		},
	}
	for name, end := range ends {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			s, cfg := cluster(t)
			r := start(t, cfg).awaitReady()
			live := fixed(t, s, "live", 17000)
			r.decides(17000, firewall.ReasonClaimed)

			s = replace(t, s, nil)
			awaitNode(t, s, "the report", keeps("default"))
			if err := s.Registry.Incomplete(); err == nil {
				t.Error("proxies are answered while the cluster is recovering")
			}
			r.until("the live port never to have closed", func() bool { return len(r.closed) == 0 })
			r.stop()
			r = start(t, cfg).awaitReady()
			r.decides(17000, firewall.ReasonClaimed)
			r.decides(17001, firewall.ReasonUnclaimed)

			r.decides(17000, end(t, s))
			awaitNode(t, s, "the fence to be lifted", recovered)
			if c := must(s.Client.Claim(t.Context(), "live"))(t); c.UID != live.UID {
				t.Errorf("the claim came back as %+v", c)
			}
			check(t, s.Registry.Incomplete())
		})
	}
}

func TestAnOlderDefinitionDoesNotWidenARange(t *testing.T) {
	t.Parallel()
	s, cfg := cluster(t)
	r := start(t, cfg).awaitReady()
	fixed(t, s, "live", 17000)
	backup := must(s.Registry.Backup(t.Context()))(t)
	s.AddRange(t, "default", "17000-17099", "10.1.0.0/24")
	r.decides(17000, firewall.ReasonSource)

	s = replace(t, s, restored(t, backup))
	awaitNode(t, s, "the report", keeps("default"))
	r.logs("stay guarded as they were")
	r.decides(17000, firewall.ReasonSource)

	// The file that was in force at the backup is as loose as the backup.
	s.AddRange(t, "default", "17000-17099", "0.0.0.0/0")
	awaitConfirmation(t, s)
	r.decides(17000, firewall.ReasonSource)
	must(s.Client.RecoverNode(t.Context(), "n1", true))(t)
	r.decides(17000, firewall.ReasonClaimed)
}

func TestARestoreTakesNoLabelAndSoNoRangeFromANode(t *testing.T) {
	t.Parallel()
	db := api.Range{Name: "db", Ports: api.Spans{{First: 17400, Last: 17409}}, Nodes: api.Labels{"db": "yes"}}
	for name, inBackup := range map[string]bool{"the backup has the range": true, "it is applied again": false} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			s, cfg := cluster(t)
			r := start(t, cfg).awaitReady()
			if inBackup {
				must(s.Client.PutRange(t.Context(), db))(t)
			}
			backup := must(s.Registry.Backup(t.Context()))(t)
			must(s.Client.PutRange(t.Context(), db))(t)
			must(s.Client.PutNode(t.Context(), api.Node{Name: "n1", Address: cfg.Address, Labels: db.Nodes}))(t)
			fixed(t, s, "live", 17400)
			r.decides(17400, firewall.ReasonSource)

			s = replace(t, s, restored(t, backup))
			if !inBackup {
				awaitNode(t, s, "the report", keeps("db"))
				must(s.Client.PutRange(t.Context(), db))(t)
			}
			awaitNode(t, s, "the recovery", recovered)
			if n := must(s.Client.Node(t.Context(), "n1"))(t); !maps.Equal(n.Labels, db.Nodes) {
				t.Fatalf("the labels are %v", n.Labels)
			}
			r.decides(17400, firewall.ReasonSource)
		})
	}
}

func TestAReportBringsBackNothingThatHasEnded(t *testing.T) {
	t.Parallel()
	s, cfg := cluster(t)
	must(s.Client.PutRange(t.Context(), api.Range{Name: "default", Ports: api.Spans{{First: 17000, Last: 17099}}, Allow: []api.Source{"any"}, Cooldown: new(api.Duration)}))(t)
	r := start(t, cfg).awaitReady()
	fixed(t, s, "ended-after-the-restore", 17000)
	backup := must(s.Registry.Backup(t.Context()))(t)
	lost := fixed(t, s, "ended-while-lost", 17001)
	fixed(t, s, "live", 17002)
	r.decides(17002, firewall.ReasonClaimed)
	r.stop()

	s = replace(t, s, restored(t, backup))
	check(t, s.Client.Release(t.Context(), "ended-after-the-restore", ""))
	check(t, s.Client.Release(t.Context(), lost.Name, lost.UID))
	r = start(t, cfg)
	awaitNode(t, s, "the report", recovered)
	if names := claimNames(t, s); !slices.Equal(names, []string{"live"}) {
		t.Errorf("the claims are %v", names)
	}

	// An agent that was down before the backup knows less than the backup.
	r.decides(17001, firewall.ReasonUnclaimed)
	r.stop()
	check(t, s.Client.Release(t.Context(), "live", ""))
	var later *store.Backup
	lab.Eventually(t, "the release to be forgotten", func() error {
		later = must(s.Registry.Backup(t.Context()))(t)
		if left := later.Count("released"); left > 1 {
			return fmt.Errorf("%d releases are left", left)
		}
		return nil
	})
	s = replace(t, s, restored(t, later))
	start(t, cfg).awaitReady().decides(17002, firewall.ReasonUnclaimed)
	if names := claimNames(t, s); len(names) > 0 {
		t.Errorf("%v came back", names)
	}
}

func TestBulkyClaimsStayOnDiskAndComeBackInPages(t *testing.T) {
	t.Parallel()
	s, cfg := cluster(t)
	r := start(t, cfg).awaitReady()
	const count = 2 * pageBytes / 60000
	labels := func(i int) api.Labels { return api.Labels{"note": fmt.Sprint(i, strings.Repeat("x", 60000))} }
	for i := range count {
		must(s.Client.PutClaim(t.Context(), api.Claim{Name: fmt.Sprint("c", i), Node: "n1", Labels: labels(i), Ports: []api.Port{{Policy: api.PolicyNone, TargetPort: 80}}}))(t)
	}
	fixed(t, s, "last", 17000)
	r.decides(17000, firewall.ReasonClaimed)
	r.stop()
	if size := must(os.Stat(filepath.Join(cfg.DataDir, stateFile)))(t).Size(); size > count*1000 {
		t.Errorf("the state, which is all in memory, takes %d bytes", size)
	}

	s = replace(t, s, nil)
	start(t, cfg)
	awaitNode(t, s, "the report", keeps("default"))
	for i := range count {
		if c := must(s.Client.Claim(t.Context(), fmt.Sprint("c", i)))(t); !maps.Equal(c.Labels, labels(i)) || c.Ports[0].TargetPort != 80 {
			t.Fatalf("claim %s came back without its labels or its port", c.Name)
		}
	}
}

func TestAfterForgetAnAgentFollowsAnotherCluster(t *testing.T) {
	t.Setenv("BERTH_RUN_DIR", t.TempDir())
	s, cfg := cluster(t)
	r := start(t, cfg).awaitReady()
	fixed(t, s, "old", 17000)
	r.decides(17000, firewall.ReasonClaimed)
	r.stop()
	check(t, Forget("n1", cfg.DataDir))

	s = replace(t, s, nil)
	start(t, cfg).awaitReady().decides(17000, firewall.ReasonUnguarded)
	if n := must(s.Client.Node(t.Context(), "n1"))(t); n.Status.Recovering || len(claimNames(t, s)) > 0 {
		t.Errorf("the new cluster has %+v and claims %v", n, claimNames(t, s))
	}
}

func TestDataFromBeforeAnEarlierLossIsKnownAsOlder(t *testing.T) {
	t.Parallel()
	s, cfg := cluster(t)
	r := start(t, cfg).awaitReady()
	fixed(t, s, "ended", 17000)
	r.decides(17000, firewall.ReasonClaimed)
	first := s.Store.(*store.Store)

	s = replace(t, s, nil)
	s.AddRange(t, "default", "17000-17099", "10.1.0.0/24")
	awaitNode(t, s, "the first report", func(n api.Node) bool { return recovered(n) && n.Status.Agent })
	check(t, s.Client.Release(t.Context(), "ended", ""))
	r.until("the port to be closed", func() bool { return slices.Contains(r.closed, 17000) })

	s = replace(t, s, first)
	awaitNode(t, s, "the second report", keeps("default"))
	if names := claimNames(t, s); slices.Contains(names, "ended") {
		t.Errorf("the claims are %v", names)
	}
}

func TestARangeThatWasRenamedAfterTheBackupGetsItsNameBack(t *testing.T) {
	t.Parallel()
	s, cfg := cluster(t)
	r := start(t, cfg).awaitReady()
	backup := must(s.Registry.Backup(t.Context()))(t)
	file := api.Apply{Ranges: []api.Range{{Name: "play", Ports: api.Spans{{First: 17000, Last: 17099}}, Allow: []api.Source{"any"}}}, Prune: true}
	must(s.Client.Apply(t.Context(), file))(t)
	fixed(t, s, "live", 17000)
	r.decides(17000, firewall.ReasonClaimed)

	s = replace(t, s, restored(t, backup))
	awaitNode(t, s, "the report", keeps("play"))
	// A ban from the servers' range would not hold in the kept one.
	waited := must(s.Client.Wait(t.Context(), api.Wait{Ranges: []string{"default"}, For: api.Duration(time.Minute), UntilSettled: true}))(t)
	for _, cause := range []api.Cause{must(s.Client.Claim(t.Context(), "live"))(t).Status.Cause, s.Registry.Enforcement("n1").Cause} {
		if cause != api.CauseKept || waited.Err() == nil {
			t.Errorf("the cause is %q, and the wait gave %+v", cause, waited)
		}
	}
	must(s.Client.Apply(t.Context(), file))(t)
	awaitNode(t, s, "the recovery", recovered)
	r.until("the live port never to have closed", func() bool { return len(r.closed) == 0 })
}

func TestAKeptRangeIsNotShrunkOrRemovedFromUnderAClaim(t *testing.T) {
	t.Parallel()
	s, cfg := cluster(t)
	r := start(t, cfg).awaitReady()
	fixed(t, s, "live", 17050)
	backup := must(s.Registry.Backup(t.Context()))(t)
	s.AddRange(t, "default", "17000-17099", "10.1.0.0/24")
	r.decides(17050, firewall.ReasonSource)

	s = replace(t, s, restored(t, backup))
	awaitNode(t, s, "the report", keeps("default"))
	for _, next := range []api.Range{
		{Name: "default", Ports: api.Spans{{First: 17000, Last: 17009}}},
		{Name: "elsewhere", Ports: api.Spans{{First: 17000, Last: 17099}}, Nodes: api.Labels{"pool": "edge"}},
	} {
		if _, err := s.Client.Apply(t.Context(), api.Apply{Ranges: []api.Range{next}, Prune: true}); api.CodeOf(err) != api.CodeRangeInUse {
			t.Errorf("applying only range %s gave %v", next.Name, err)
		}
	}
}

func TestALostRangeThatComesBackSmallerOpensNoLivePort(t *testing.T) {
	t.Parallel()
	s, cfg := cluster(t)
	r := start(t, cfg).awaitReady()
	s.AddRange(t, "default", "17000-17099", "10.1.0.0/24")
	fixed(t, s, "live", 17050)
	r.decides(17050, firewall.ReasonSource)

	s = replace(t, s, nil)
	awaitNode(t, s, "the report", keeps("default"))
	s.AddRange(t, "default", "17000-17009", "10.1.0.0/24")
	awaitConfirmation(t, s)
	if n := must(s.Client.Node(t.Context(), "n1"))(t); !keeps("default")(n) {
		t.Fatalf("the node gave up the range in which a claim holds 17050: %+v", n.Status)
	}
	r.decides(17050, firewall.ReasonSource)

	s.AddRange(t, "rest", "17010-17099")
	awaitNode(t, s, "the recovery", recovered)
}
